"""A trainer's tensors as NumPy arrays in the host's memory, without a copy where that is safe."""

import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from tokenmill.checkpoints.checkpoint import FloatArray, float_format
from tokenmill.errors import CheckpointError

NamedTensors: TypeAlias = Iterable[tuple[str, object]] | Mapping[str, object]
"""Each tensor is NumPy's or PyTorch's."""


def host_arrays(weights: NamedTensors, *, copies: bool) -> dict[str, FloatArray]:
    """What a generator yields is copied, since it may reuse a buffer or unmerge an adapter next."""
    pairs: object = weights.items() if isinstance(weights, Mapping) else weights
    if not isinstance(pairs, Iterable):
        raise _not_pairs(weights)
    copies = copies or not _stay_as_they_are(pairs)
    arrays: dict[str, FloatArray] = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise _not_pairs(pair)
        name, tensor = pair
        if name in arrays:
            raise CheckpointError(f"the tensor {name!r} comes twice in one update")
        arrays[name] = _host_array(name, tensor, copies)
    return arrays


def _stay_as_they_are(pairs: object) -> bool:
    if "torch" not in sys.modules or isinstance(pairs, Collection):
        return isinstance(pairs, Collection)
    from tokenmill.backends.torch.host import is_named_parameters

    return is_named_parameters(pairs)


def _host_array(name: str, tensor: object, copies: bool) -> FloatArray:
    values = tensor
    if "torch" in sys.modules and not isinstance(tensor, np.ndarray):
        from tokenmill.backends.torch.host import to_host

        values, copies = to_host(name, tensor, copies), False
    if not isinstance(values, np.ndarray):
        raise CheckpointError(
            f"{name!r} must be a NumPy array or a PyTorch tensor, not a {type(tensor).__name__}"
        )
    if values.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
        raise CheckpointError(f"the tensor {name!r} must hold floats, not {values.dtype.name}")
    return values.astype(float_format(values.dtype), order="C", copy=copies)


def _not_pairs(found: object) -> CheckpointError:
    return CheckpointError(
        "weights must be a checkpoint's path or name, or (name, tensor) pairs such as "
        f"model.named_parameters(); got {reprlib.repr(found)}"
    )
