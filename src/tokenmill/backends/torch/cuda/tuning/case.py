"""Cases: a launch and the reference op that it must agree with, on the same random inputs.

An op declares how to make its cases. A step of the model then shows which ops it calls, and with
which weights and settings, so the cases have the specializations that serving uses.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from tokenmill.backends.torch.cuda.tuning.fp8_cases import FP8_TOLERANCE, exact_in_fp8, has_fp8
from tokenmill.backends.torch.kernels import Kernels
from tokenmill.backends.torch.weights.loading import Matrix
from tokenmill.backends.torch.weights.lookup import LookupMatrix
from tokenmill.config.sections import StepLimits
from tokenmill.errors import KernelError, TokenmillError

SHARED_ROWS = 32

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Matrix = TypeVar("_Matrix", Matrix, LookupMatrix)

Results = Tensor | Sequence[Tensor | None]
_Rows = TypeVar("_Rows", bound=Results)


class Case(NamedTuple):
    """Its two sides write to no tensor that the other reads."""

    launch: Callable[[], Results]
    """Reads nothing on the host, so that a graph can capture it, and may run many times."""
    reference: Callable[[], Results]
    tolerance: float | None = None
    """As a share of a number's size, which `Judge` defines. By default, it follows the dtype."""
    label: str = ""
    """What sets it apart from the op's other cases, such as "decoding"."""
    shared_rows: int = 1
    """This many leading rows of its first result are the same computation in all the op's cases."""
    read: Callable[[Sequence[Tensor]], Mapping[str, Tensor]] | None = None
    """Names the results of either side, and decodes any that are not plain numbers."""
    is_captured: bool = True
    """Whether serving may launch it from a graph."""


@dataclass
class Trial:
    """The size of the cases to make, and their random numbers."""

    rows: int
    place: torch.device
    limits: StepLimits
    is_full: bool = False
    """Whether steps have no padding and all contexts are long, as under a steady load."""
    seed: int = 0
    _draws: int = field(default=0, init=False)

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Standard normal. The nth draw begins with the same `SHARED_ROWS` for any `rows`."""
        self._draws += 1
        generator = torch.Generator(self.place).manual_seed(self.seed << 8 | self._draws)
        numbers = torch.empty(max(shape[0], SHARED_ROWS), *shape[1:], device=self.place)
        for part in (numbers[:SHARED_ROWS], numbers[SHARED_ROWS:]):
            part.normal_(generator=generator)
        return numbers[: shape[0]].to(dtype)

    def like(self, x: Tensor, deviation: float = 1.0) -> Tensor:
        return (self.random(self.rows, *x.shape[1:]) * deviation).to(x.dtype)

    def again(self) -> "Trial":
        """From its first draw on, for another case."""
        return replace(self)


class Reference(Kernels):
    """It decodes a large matrix in slices, as an output head would take gigabytes at once."""

    def product(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return _in_slices(super().product, x, matrix, bias)

    def lookup_product(self, x: Tensor, matrix: LookupMatrix, bias: Tensor | None = None) -> Tensor:
        return _in_slices(super().lookup_product, x, matrix, bias)


def _in_slices(
    multiply: Callable[[Tensor, _Matrix, Tensor | None], Tensor],
    x: Tensor,
    matrix: _Matrix,
    bias: Tensor | None,
) -> Tensor:
    slices = torch.arange(len(matrix.values), device=x.device).chunk(-(-len(matrix.values) // 8192))
    parts = [multiply(x, matrix.rows(at), None if bias is None else bias[at]) for at in slices]
    return torch.cat(parts, dim=1)


class Call(NamedTuple):
    """One call of an op by a model."""

    name: str
    arguments: Mapping[str, object]
    cases: Callable[[Trial], Iterable[Case]]


class _Notes(NamedTuple):
    calls: list[Call]
    wait: Callable[[], None]


_notes: ContextVar[_Notes | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def noting_calls(wait: Callable[[], None]) -> Iterator[list[Call]]:
    """Of the ops that have cases, in this thread, outside compiled code. Inner ones come first.

    `wait` waits for the device after each, or else a later op would be blamed for its crash.
    """
    notes = _Notes([], wait)
    token = _notes.set(notes)
    try:
        yield notes.calls
    finally:
        _notes.reset(token)


def checked(
    cases: Callable[Concatenate[Trial, _P], Iterable[Case]],
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Give an op its cases. `cases` takes a trial, then the arguments of a model's call."""

    def decorate(op: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(op)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if torch.compiler.is_compiling() or (notes := _notes.get()) is None:
                return op(*args, **kwargs)
            try:
                result = op(*args, **kwargs)
                notes.wait()
            except (torch.OutOfMemoryError, TokenmillError):
                raise
            except Exception as error:  # Triton and CUDA have errors of many types.
                fault = f"{type(error).__name__}: {error}"
                raise KernelError(f"the kernel `{op.__name__}` does not run: {fault}") from error
            given = inspect.signature(op).bind(*args, **kwargs).arguments
            noted = Call(op.__name__, given, lambda trial: cases(trial, *args, **kwargs))
            notes.calls.append(noted)
            return result

        return call

    return decorate


def rowwise(
    *inputs: str,
) -> Callable[[Callable[_P, _Rows]], Callable[_P, _Rows]]:
    """`checked`, for a method whose reference is the one of that name in `Kernels`.

    `inputs` names the arguments that have a row for each token. The others stay as they were.
    """

    def decorate(op: Callable[_P, _Rows]) -> Callable[_P, _Rows]:
        def cases(trial: Trial, /, *args: _P.args, **kwargs: _P.kwargs) -> Iterator[Case]:
            ours, theirs = (inspect.signature(op).bind(*args, **kwargs) for _ in range(2))
            in_fp8 = has_fp8(list(ours.arguments.values()))
            for name in inputs:
                if (given := ours.arguments.get(name)) is not None:
                    rows = trial.like(given)
                    ours.arguments[name] = exact_in_fp8(rows) if in_fp8 else rows
                    theirs.arguments[name] = ours.arguments[name].clone()
            reference = getattr(Reference(), op.__name__)
            yield Case(
                lambda: op(*ours.args, **ours.kwargs),
                lambda: reference(*theirs.args[1:], **theirs.kwargs),
                FP8_TOLERANCE if in_fp8 else None,
                shared_rows=SHARED_ROWS,
            )

        return checked(cases)(op)

    return decorate
