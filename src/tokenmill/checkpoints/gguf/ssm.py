"""What llama.cpp's converter does to the tensors of every recurrent layer, in reverse."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Reader, StoredTensor
from tokenmill.checkpoints.gguf.architecture import GgufSettings


def names(module: str) -> Mapping[str, str]:
    """For `GgufArchitecture.block`: the tensors that Gated DeltaNet and Mamba-2 both have."""
    own = {"ssm_conv1d": "conv1d", "ssm_a": "A_log", "ssm_dt.bias": "dt_bias"}
    own |= {"ssm_norm": "norm", "ssm_out": "out_proj"}
    return {role: f"{module}.{name}" for role, name in own.items()}


def conv_weight(tensor: StoredTensor, settings: GgufSettings) -> StoredTensor:
    """From [channels, taps] to the shape of a depthwise `Conv1d`."""
    channels, taps = tensor.shape
    return views.reshaped(tensor, channels, 1, taps)


def flattened(tensor: StoredTensor, settings: GgufSettings) -> StoredTensor:
    return views.reshaped(tensor, math.prod(tensor.shape))


def log_rate(tensor: StoredTensor, settings: GgufSettings) -> StoredTensor:
    """From `-exp(A_log)` to `A_log`."""
    vector = flattened(tensor, settings)

    def read() -> NDArray[np.float32]:
        rates = -vector.read_float32()
        if (rates < 0).any():
            raise settings.error(f"its ssm_a for {tensor.name} has a positive number")
        logs: NDArray[np.float32] = np.log(rates.clip(np.finfo(np.float32).tiny))
        return logs

    return replace(vector, read=Reader(read, lambda: "float32"))
