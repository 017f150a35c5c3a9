"""Functions that a compiler sees as one call, without looking inside.

Only these may branch on a count or on data. Their eager calls skip PyTorch's dispatcher.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")

SPLITS = torch.Tag.cudagraph_unsafe
"""An op with this tag stays out of compiled pieces and their CUDA graphs."""


def opaque(
    name: str, *, mutates: tuple[str, ...], splits: bool = False
) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Register a function that writes into its caller's tensors as the op `tokenmill::<name>`.

    One that takes the spans or the block tables, or reads from the device, needs `splits`.
    """

    def decorate(function: Callable[_P, None]) -> Callable[_P, None]:
        tags = [SPLITS] if splits else []
        op = torch.library.custom_op(
            f"tokenmill::{name}", function, mutates_args=mutates, tags=tags
        )
        return _when_traced(op, function)

    return decorate


def splitting(
    name: str, *, result: Callable[[Tensor, Tensor], Tensor]
) -> Callable[[Callable[_P, Tensor]], Callable[_P, Tensor]]:
    """The same for a function that splits the graph and returns a new tensor.

    `result` allocates one like it, given the first two arguments.
    """

    def decorate(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
        op = torch.library.custom_op(f"tokenmill::{name}", function, mutates_args=(), tags=[SPLITS])
        op.register_fake(lambda first, second, *_: result(first, second))
        return _when_traced(op, function)

    return decorate


def _when_traced(op: Callable[_P, _R], function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (op if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call
