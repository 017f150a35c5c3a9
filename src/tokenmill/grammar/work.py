"""A bound on the work of rewriting one schema, which its logic and its patterns share.

Work is counted, not timed, and nothing is remembered from one schema to the next. So whether a
schema is refused does not depend on the machine or on earlier requests.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from tokenmill.grammar.constraint import ConstraintError

MAX_STEPS = 600_000
"""A step is some microseconds."""

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(eq=False)
class _Work:
    steps: int = 0


_CURRENT = ContextVar[_Work]("work")


@contextlib.contextmanager
def bounded_work() -> Iterator[None]:
    """The other functions here may be used only within this block."""
    token = _CURRENT.set(_Work())
    try:
        yield
    finally:
        _CURRENT.reset(token)


def spend(steps: int = 1) -> None:
    work = _CURRENT.get()
    work.steps += steps
    if work.steps > MAX_STEPS:
        raise ConstraintError("the schema is too large, or has too many combinations")


def remembered(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Caches a function's results until the block ends."""
    caches = WeakKeyDictionary[_Work, dict[Hashable, _T]]()

    @functools.wraps(function)
    def cached(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        cache, key = caches.setdefault(_CURRENT.get(), {}), (args, *kwargs.items())
        if key not in cache:
            cache[key] = function(*args, **kwargs)
        return cache[key]

    return cached
