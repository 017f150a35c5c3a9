"""Models and runners with several programs, whose inputs and outputs have names.

`Model` and `Runner` know one forward pass, from token ids or hidden states to one tensor. A device
plug-in needs no more than those two: this module translates in both directions. Public.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, runtime_checkable

import numpy as np

from tokenmill.backends.backend import Runner
from tokenmill.backends.batch import (
    DRAFT_ROWS,
    DRAFT_STATES,
    HIDDEN_STATES,
    USES_LONG_ROPE,
    Array,
    Axis,
    Floats,
    ForwardBatch,
    Input,
    Ints,
    Outputs,
    Penalties,
    SamplerOutput,
    SamplingBatch,
    Shape,
)
from tokenmill.backends.ops import CacheSpec, Model, Program, T
from tokenmill.config.choices import LogprobsMode
from tokenmill.errors import ConfigError

TEXT = "text"
"""The program that the scheduler's steps run."""
DRAFT = "draft"
"""The program of a draft head."""
CROSS = "cross"
"""The program that caches the keys and values of cross-attention."""


@dataclass(frozen=True)
class Programs(Generic[T]):
    """A `Model` whose programs share its weights and its caches, and the backend's threads."""

    caches: Sequence[CacheSpec]
    programs: Mapping[str, Program[T]]

    @property
    def input_width(self) -> int:
        inputs = self.programs[TEXT].inputs
        return next((given.width for given in inputs if given.name == HIDDEN_STATES), 0)

    def forward(self, batch: ForwardBatch[T], hidden: T | None) -> T:
        text = self.programs[TEXT]
        outputs = text.forward(_move_long_rope(_with_hidden(batch, hidden), text.inputs))
        return next(iter(outputs.values()))


class _OnlyProgram(Generic[T]):
    def __init__(self, model: Model[T]) -> None:
        width = model.input_width
        self.inputs = [Input(HIDDEN_STATES, "token", width)] if width else []
        # It may give logit rows instead, but there are never more of those than tokens.
        self.outputs: Mapping[str, Axis] = {HIDDEN_STATES: "token"}
        self._model = model

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        hidden = batch.arrays[HIDDEN_STATES] if self.inputs else None
        return {
            HIDDEN_STATES: self._model.forward(_move_long_rope(batch, [USES_LONG_ROPE]), hidden)
        }


def programs_of(model: Model[T]) -> Mapping[str, Program[T]]:
    return model.programs if isinstance(model, Programs) else {TEXT: _OnlyProgram(model)}


class Launch(Protocol):
    def __call__(
        self, program: str, batch: ForwardBatch[Array], sampling: SamplingBatch | None = None
    ) -> Callable[[], Outputs]: ...


class ProgramRunner(ABC):
    """The base of a `Runner` that can run every program."""

    @abstractmethod
    def launch(
        self, program: str, batch: ForwardBatch[Array], sampling: SamplingBatch | None = None
    ) -> Callable[[], Outputs]:
        """Start a program, and sampling from its first output. The result waits for them to end.

        The arrays may change once this returns. The outputs leave out `DRAFT_STATES`.
        """

    def run(
        self, batch: ForwardBatch[Ints], draws: SamplingBatch, hidden: Floats | None = None
    ) -> Callable[[], SamplerOutput]:
        wait = self.launch(TEXT, _with_hidden(batch, hidden), draws)
        return lambda: sampled(wait())

    def forward(self, batch: ForwardBatch[Ints], hidden: Floats | None = None) -> Floats:
        return next(iter(self.launch(TEXT, _with_hidden(batch, hidden))().tensors.values()))


class Sample(Protocol):
    def __call__(
        self, sampling: SamplingBatch, penalties: Penalties | None = None
    ) -> Callable[[], Outputs]: ...


@runtime_checkable
class SplitRunner(Protocol):
    """A `ProgramRunner` that can sample apart from the forward pass, and keeps `Penalties`."""

    def launch_forward(self, program: str, batch: ForwardBatch[Array]) -> Sample:
        """The first half of `launch`. Call the result once, before anything else is launched."""


def launcher(runner: Runner) -> Launch:
    """`ProgramRunner.launch` for any runner. A plain one can run only the text program."""
    return runner.launch if isinstance(runner, ProgramRunner) else functools.partial(_run, runner)


def mode_for(program: str, mode: LogprobsMode) -> LogprobsMode:
    """Drafts are graded by their raw logprobs, whatever requests get."""
    return mode if program == TEXT else "raw_logprobs"


def sampled(outputs: Outputs) -> SamplerOutput:
    assert outputs.sampled is not None
    return outputs.sampled


def pending_tokens(run: Callable[[], Outputs], overlaps: bool) -> Callable[[int], int]:
    """From a row that `run` samples to the id that stands for its token in the next batch."""
    return lambda row: ~row if overlaps else int(sampled(run()).token_ids[row])


def draft_rows(batch: ForwardBatch[Array]) -> tuple[str, Ints]:
    """The program whose `DRAFT_STATES` a draft head's batch takes, and the rows."""
    rows = np.asarray(batch.arrays[DRAFT_ROWS], np.int32)
    return (DRAFT, ~rows) if rows.min(initial=0) < 0 else (TEXT, rows)


def check_inputs(
    batch: ForwardBatch[Array], inputs: Sequence[Input]
) -> tuple[ForwardBatch[Array], Shape]:
    """For `launch`: the batch as a program with these inputs reads it, and its shape."""
    batch = _move_long_rope(batch, inputs)
    inputs = [Input(DRAFT_ROWS, i.axis) if i.name == DRAFT_STATES else i for i in inputs]
    if missing := [given.name for given in inputs if given.name not in batch.arrays]:
        raise ValueError(f"the batch lacks {', '.join(missing)}")
    shape = Shape.of(batch, inputs)
    for given in inputs:
        rows = shape.along(given.axis)
        needed = (rows, given.width) if given.width else (rows,)
        if batch.arrays[given.name].shape != needed:
            raise ValueError(f"{given.name} must have the shape {needed}")
    return batch, shape


def _run(
    runner: Runner, program: str, batch: ForwardBatch[Array], sampling: SamplingBatch | None = None
) -> Callable[[], Outputs]:
    if program != TEXT:
        raise ConfigError(f"this device's plug-in cannot run the model's {program} program")
    arrays = dict(_move_long_rope(batch, ()).arrays)
    given = arrays.pop(HIDDEN_STATES, None)
    hidden = None if given is None else np.asarray(given, np.float32)
    ints = ForwardBatch(**{name: np.asarray(array, np.int32) for name, array in arrays.items()})
    if sampling is None:
        outputs = Outputs({HIDDEN_STATES: runner.forward(ints, hidden)})
        return lambda: outputs
    wait = runner.run(ints, sampling, hidden)
    return lambda: Outputs({}, wait())


def _with_hidden(batch: ForwardBatch[T], hidden: T | None) -> ForwardBatch[T]:
    return batch if hidden is None else ForwardBatch(**{**batch.arrays, HIDDEN_STATES: hidden})


def _move_long_rope(batch: ForwardBatch[T], inputs: Sequence[Input]) -> ForwardBatch[T]:
    """`Model` and `Runner` have no named inputs, so they carry this one in `token_types`."""
    name, is_declared = USES_LONG_ROPE.name, USES_LONG_ROPE in inputs
    if is_declared == (name in batch.arrays):
        return batch
    arrays = dict(batch.arrays)
    if is_declared:
        arrays[name] = batch.token_types
    else:
        arrays["token_types"] = arrays.pop(name)
    return ForwardBatch(**arrays)
