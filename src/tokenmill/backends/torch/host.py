"""Reads a tensor that a caller's own PyTorch code holds."""

from typing import NamedTuple

import ml_dtypes
import torch

from tokenmill.checkpoints.checkpoint import FloatArray
from tokenmill.errors import CheckpointError


class HostValues(NamedTuple):
    values: FloatArray
    is_lasting: bool
    """Whether they are a module's parameter or a copy, and so no buffer that is used again."""


def to_host(name: str, tensor: object) -> HostValues | None:
    """None unless it is a tensor. One in the host's memory is not copied."""
    if not isinstance(tensor, torch.Tensor):
        return None
    try:
        on_host = tensor.detach().cpu()
        if on_host.dtype == torch.bfloat16:
            values = on_host.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        else:
            values = on_host.numpy()
    except (RuntimeError, TypeError) as error:
        raise CheckpointError(
            f"the tensor {name!r} cannot be read ({error}). It must be dense, hold floats of at "
            "least 16 bits, and be gathered if it is sharded"
        ) from error
    return HostValues(values, isinstance(tensor, torch.nn.Parameter) or not tensor.is_cpu)
