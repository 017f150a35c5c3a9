"""A recorded forward pass, and the plan of buffers that turns it into a native tape."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.batch import Floats
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.memory import reserve
from tokenmill.config.sections import StepLimits


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor while a model is recorded."""

    width: int
    per_token: bool = True
    """False once only the rows with logits are left."""


class Buffer(_native.Buffer):
    def __init__(self, memory: Floats, value: Value) -> None:
        super().__init__(memory, value.width, value.per_token)
        self.memory = memory
        self.width = value.width
        self.per_token = value.per_token

    def rows(self, count: int) -> Floats:
        return self.memory[:count, : self.width]


Buffers = Mapping[Value, Buffer]
Emit = Callable[[_native.Tape, Buffers], None]


@dataclass(frozen=True)
class Instruction:
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    emit: Emit


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)

    def record(
        self, inputs: Sequence[Value], outputs: Sequence[Value], emit: Emit = lambda tape, at: None
    ) -> None:
        self.instructions.append(Instruction(inputs, outputs, emit))

    def emit(self, tape: _native.Tape, limits: StepLimits) -> Buffers:
        buffers = {value: Buffer(memory, value) for value, memory in self._plan(limits).items()}
        for instruction in self.instructions:
            instruction.emit(tape, buffers)
        return buffers

    def _plan(self, limits: StepLimits) -> dict[Value, Floats]:
        """Give each value memory, which a later value of its shape reuses after its last reader."""
        last_reader = {
            value: instruction for instruction in self.instructions for value in instruction.inputs
        }
        memory: dict[Value, Floats] = {}
        free: defaultdict[tuple[int, bool], list[Floats]] = defaultdict(list)
        for instruction in self.instructions:
            for value in instruction.outputs:
                spare = free[value.width, value.per_token]
                memory[value] = spare.pop() if spare else _allocate(value, limits)
            for value in dict.fromkeys(instruction.inputs):
                if last_reader[value] is instruction:
                    free[value.width, value.per_token].append(memory[value])
        return memory


def _allocate(value: Value, limits: StepLimits) -> Floats:
    rows = limits.max_num_batched_tokens if value.per_token else limits.max_logit_rows
    # An odd number of cache lines keeps a column of rows from falling into one cache set.
    stride = (-(-value.width // _native.ROW_ALIGNMENT) | 1) * _native.ROW_ALIGNMENT
    return reserve(4 * rows * stride).view(np.float32).reshape(rows, stride)
