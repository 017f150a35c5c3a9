"""Bounds on the work of rewriting a schema, and all the schemas of a request.

Work is counted, not timed, and a cached result costs what it first took. So whether a schema is
refused does not depend on the machine or on earlier requests.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from tokenmill.grammar.constraint import ConstraintError

MAX_STEPS = 600_000
"""A step is some microseconds."""

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(eq=False)
class Work:
    max_steps: int
    steps: int = 0
    limits: dict[Hashable, int] = field(default_factory=dict)
    """Of a request: the steps that each of its schemas was allowed."""


_CURRENT = ContextVar[Work]("work")
_REQUEST = ContextVar[Work]("request")


def bounded_request(max_steps: int) -> contextlib.AbstractContextManager[Work]:
    """Each schema in the block may take `max_steps`, until together they took twice as many."""
    return _counting(_REQUEST, max_steps)


def charged(key: Hashable, rewrite: Callable[[int], tuple[_T, int]]) -> _T:
    """`rewrite` gets its limit and tells the steps that it took. A request pays once for a key."""
    request = _REQUEST.get(Work(MAX_STEPS))
    if key in request.limits:
        return rewrite(request.limits[key])[0]
    request.limits[key] = request.max_steps if request.steps < 2 * request.max_steps else 0
    result, steps = rewrite(request.limits[key])
    request.steps += steps
    return result


def bounded_work(max_steps: int = MAX_STEPS) -> contextlib.AbstractContextManager[Work]:
    """For one schema. `spend` and `remembered` may be used only within this block."""
    return _counting(_CURRENT, max_steps)


@contextlib.contextmanager
def _counting(variable: ContextVar[Work], max_steps: int) -> Iterator[Work]:
    token = variable.set(work := Work(max_steps))
    try:
        yield work
    finally:
        variable.reset(token)


def spend(steps: int = 1) -> None:
    work = _CURRENT.get()
    work.steps += steps
    if work.steps > work.max_steps:
        raise ConstraintError(
            "it is too large, or has too many combinations; raise max_schema_steps"
        )


def remembered(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Caches a function's results until the block ends."""
    caches = WeakKeyDictionary[Work, dict[Hashable, _T]]()

    @functools.wraps(function)
    def cached(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        cache, key = caches.setdefault(_CURRENT.get(), {}), (args, *kwargs.items())
        if key not in cache:
            cache[key] = function(*args, **kwargs)
        return cache[key]

    return cached
