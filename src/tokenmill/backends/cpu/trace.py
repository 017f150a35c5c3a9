"""A traced forward pass, and the plan of buffers that turns it into a native tape."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.batch import Axis, Floats, Shape
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.memory import reserve


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor while a program is traced."""

    width: int
    axis: Axis
    name: str = ""
    """In the batch, if it is one of the program's inputs."""

    def like(self, width: int | None = None) -> "Value":
        return Value(self.width if width is None else width, self.axis)

    def as_input(self) -> _native.Input:
        """For one of the batch's integer arrays, which the tape reads by name in each step."""
        return _native.Input(self.name, _native.Axis[self.axis.upper()])


class Buffer(_native.Buffer):
    def __init__(self, memory: Floats, value: Value) -> None:
        super().__init__(memory, value.width, _native.Axis[value.axis.upper()])
        self.memory = memory
        self.width = value.width
        self.axis = value.axis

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
class Trace:
    instructions: list[Instruction] = field(default_factory=list)

    def record(
        self, inputs: Sequence[Value], outputs: Sequence[Value], emit: Emit = lambda tape, at: None
    ) -> None:
        """`inputs` are the floats that it reads. Integers come from the batch, and need no room."""
        self.instructions.append(Instruction(inputs, outputs, emit))

    def given(self, value: Value) -> None:
        """The host writes this value before the tape runs, so it has memory from the start."""
        self.instructions.insert(0, Instruction([], [value], lambda tape, at: None))

    def emit(self, tape: _native.Tape, largest: Shape) -> Buffers:
        """Move the instructions to `tape`, which leaves the trace empty for the next program."""
        buffers = {value: Buffer(memory, value) for value, memory in self._plan(largest).items()}
        instructions, self.instructions = self.instructions, []
        for instruction in instructions:
            instruction.emit(tape, buffers)
        return buffers

    def _plan(self, largest: Shape) -> dict[Value, Floats]:
        """Give each value memory, which a later value of its shape reuses after its last reader.

        An output that nothing reads, such as the sum before a BERT block's norm, is free at once.
        """
        last_reader = {
            value: instruction for instruction in self.instructions for value in instruction.inputs
        }
        memory: dict[Value, Floats] = {}
        free: defaultdict[tuple[int, Axis], list[Floats]] = defaultdict(list)
        for instruction in self.instructions:
            for value in instruction.outputs:
                spare = free[value.width, value.axis]
                memory[value] = spare.pop() if spare else _allocate(value, largest)
            # An instruction without inputs may stand for the host, which writes before all others.
            written = instruction.outputs if instruction.inputs else ()
            for value in dict.fromkeys((*instruction.inputs, *written)):
                if last_reader.get(value, instruction) is instruction:
                    free[value.width, value.axis].append(memory[value])
        return memory


def _allocate(value: Value, largest: Shape) -> Floats:
    rows = largest.along(value.axis)
    # An odd number of cache lines keeps a column of rows from falling into one cache set.
    stride = (-(-value.width // _native.ROW_ALIGNMENT) | 1) * _native.ROW_ALIGNMENT
    return reserve(4 * rows * stride).view(np.float32).reshape(rows, stride)
