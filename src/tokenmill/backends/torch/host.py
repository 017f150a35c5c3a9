"""Reads a tensor that a caller's own PyTorch code holds."""

import inspect

import ml_dtypes
import torch

from tokenmill.checkpoints.checkpoint import FloatArray
from tokenmill.errors import CheckpointError


def is_named_parameters(pairs: object) -> bool:
    """Whether it is PyTorch's own generator, which changes nothing that it has yielded."""
    return inspect.isgenerator(pairs) and pairs.gi_code is torch.nn.Module.named_parameters.__code__


def to_host(name: str, tensor: object, copies: bool) -> FloatArray | None:
    """None unless it is a tensor."""
    if not isinstance(tensor, torch.Tensor):
        return None
    try:
        on_host = tensor.detach().to("cpu", copy=copies)
        if on_host.dtype == torch.bfloat16:
            values: FloatArray = on_host.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        else:
            values = on_host.numpy()
    except (RuntimeError, TypeError) as error:
        raise CheckpointError(
            f"the tensor {name!r} cannot be read ({error}). It must be dense, hold floats of at "
            "least 16 bits, and be gathered if it is sharded"
        ) from error
    return values
