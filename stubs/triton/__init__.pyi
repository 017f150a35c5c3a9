from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec, Protocol, TypeVar, overload

from torch import Tensor

__version__: str

_P = ParamSpec("_P")
_R = TypeVar("_R")

class _Launch(Protocol):
    def __call__(
        self, *args: Tensor | float | None, **constants: float | tuple[int, ...] | None
    ) -> object: ...

class JITFunction(Generic[_P, _R]):
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...
    def __getitem__(self, grid: tuple[int, ...]) -> _Launch: ...

class _Decorator(Protocol):
    def __call__(self, fn: Callable[_P, _R], /) -> JITFunction[_P, _R]: ...

@overload
def jit(fn: Callable[_P, _R], /) -> JITFunction[_P, _R]: ...
@overload
def jit(*, do_not_specialize: Sequence[str]) -> _Decorator: ...
