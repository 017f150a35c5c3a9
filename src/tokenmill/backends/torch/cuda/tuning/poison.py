"""Makes it show when a kernel leaves part of a result unwritten, or reads it too early."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_T = TypeVar("_T")
_ALLOCATORS = torch.empty, torch.empty_like, Tensor.new_empty


def with_poisoned_memory(launch: Callable[[], _T]) -> _T:
    """The floats that `launch` allocates begin as NaN.

    Otherwise PyTorch would hand it the memory of the launch before, which had the same inputs and
    so left the right results there.
    """
    with _Poisoning():
        return launch()


class _Poisoning(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if function in _ALLOCATORS and isinstance(result, Tensor) and result.is_floating_point():
            result.fill_(torch.nan)
        return result
