"""Cases: a launch and the reference op that it must agree with, on the same random inputs.

An op declares how to make its cases. A step of the model then shows which ops it calls, and with
which weights and settings, so the cases have the specializations that serving uses.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from tokenmill.backends.torch.kernels import Kernels

_P = ParamSpec("_P")
_R = TypeVar("_R")

Results = Tensor | Sequence[Tensor | None]
_Rows = TypeVar("_Rows", bound=Results)


class Case(NamedTuple):
    """Its two sides write to no tensor that the other reads."""

    launch: Callable[[], Results]
    """Reads nothing on the host, so that a graph can capture it, and may run many times."""
    reference: Callable[[], Results]
    tolerance: float | None = None
    """As a share of the largest number in a row. By default, a few roundings of the dtype."""
    label: str = ""
    """What sets it apart from the op's other cases, such as "decoding"."""


class Trial:
    """The size of the cases to make, and their random numbers.

    A case's first row is the same computation for any `rows`, so that its bits can be compared.
    """

    def __init__(self, rows: int, place: torch.device, is_timed: bool = False) -> None:
        self.rows = rows
        self.place = place
        self.is_timed = is_timed
        """Contexts should then be as long as in serving, and otherwise as short as will do."""
        self._draws = 0

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Standard normal. The first row of the nth draw is the same in every trial."""
        self._draws += 1
        generator = torch.Generator(self.place).manual_seed(self._draws)
        numbers = torch.empty(shape, device=self.place)
        for part in (numbers[:1], numbers[1:]):
            part.normal_(generator=generator)
        return numbers.to(dtype)

    def like(self, x: Tensor) -> Tensor:
        return self.random(self.rows, *x.shape[1:], dtype=x.dtype)


class Call(NamedTuple):
    """One call of an op by a model."""

    name: str
    arguments: Mapping[str, object]
    cases: Callable[[Trial], Iterable[Case]]


_calls: ContextVar[list[Call] | None] = ContextVar("calls", default=None)


@contextlib.contextmanager
def noting_calls() -> Iterator[list[Call]]:
    """Of the ops that have cases, in this thread, outside compiled code."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def checked(
    cases: Callable[Concatenate[Trial, _P], Iterable[Case]],
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Give an op its cases. `cases` takes a trial, then the arguments of a model's call."""

    def decorate(op: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(op)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if not torch.compiler.is_compiling() and (calls := _calls.get()) is not None:
                given = inspect.signature(op).bind(*args, **kwargs).arguments
                calls.append(Call(op.__name__, given, lambda trial: cases(trial, *args, **kwargs)))
            return op(*args, **kwargs)

        return call

    return decorate


def rowwise(
    *inputs: str, tolerance: float | None = None
) -> Callable[[Callable[_P, _Rows]], Callable[_P, _Rows]]:
    """`checked`, for a method whose reference is the one of that name in `Kernels`.

    `inputs` names the arguments that have a row for each token. The others stay as they were.
    """

    def decorate(op: Callable[_P, _Rows]) -> Callable[_P, _Rows]:
        def cases(trial: Trial, /, *args: _P.args, **kwargs: _P.kwargs) -> Iterator[Case]:
            ours, theirs = (inspect.signature(op).bind(*args, **kwargs) for _ in range(2))
            for name in inputs:
                if (given := ours.arguments.get(name)) is not None:
                    ours.arguments[name] = trial.like(given)
                    theirs.arguments[name] = ours.arguments[name].clone()
            reference = getattr(Kernels(), op.__name__)
            yield Case(
                lambda: op(*ours.args, **ours.kwargs),
                lambda: reference(*theirs.args[1:], **theirs.kwargs),
                tolerance,
            )

        return checked(cases)(op)

    return decorate
