"""Replays a model's programs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import (
    DRAFT_STATES,
    Array,
    Floats,
    ForwardBatch,
    Input,
    Outputs,
    SamplerOutput,
    SamplingBatch,
)
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import EmbeddingSlots, ProjectionSlots
from tokenmill.backends.cpu.cache import Cache, read_blocks, write_blocks
from tokenmill.backends.cpu.memory import Arena, discard
from tokenmill.backends.cpu.trace import Buffer
from tokenmill.backends.programs import ProgramRunner, check_inputs, draft_rows, mode_for
from tokenmill.backends.weights import WeightTable
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.choices import LogprobsMode, MemoryPart
from tokenmill.errors import EngineStoppedError
from tokenmill.messages.adapter import Adapter


@dataclass(frozen=True)
class TapedProgram:
    tape: _native.Tape
    """Keeps the weights, the buffers and the threads alive."""
    inputs: Sequence[Input]
    float_inputs: Mapping[str, Buffer]
    outputs: Sequence[tuple[str, Buffer]]
    embedding_deltas: Sequence[tuple[Buffer, EmbeddingSlots]]
    buffers: Sequence[Floats]
    """The memory of every value. No step reads what an earlier step left there."""


@dataclass(frozen=True)
class Recording:
    programs: Mapping[str, TapedProgram]
    caches: Sequence[Cache]
    slots: Sequence[ProjectionSlots | EmbeddingSlots]
    states: Floats
    weights: WeightTable[NDArray[np.generic]]
    arena: Arena


class CpuRunner(ProgramRunner):
    def __init__(self, recording: Recording, logprobs_mode: LogprobsMode) -> None:
        self._recording: Recording | None = recording
        self._logprobs_mode = logprobs_mode

    def launch(
        self, program: str, batch: ForwardBatch[Array], sampling: SamplingBatch | None = None
    ) -> Callable[[], Outputs]:
        taped = self._open().programs[program]
        batch, shape = check_inputs(batch, taped.inputs)
        for name, buffer in taped.float_inputs.items():
            rows = buffer.rows(shape.along(buffer.axis))
            rows[:] = self._draft_states(batch) if name == DRAFT_STATES else batch.arrays[name]
        for buffer, slots in taped.embedding_deltas:
            slots.write(buffer.rows(shape.tokens), batch)
        wanted, sampled = taped.outputs, None
        if sampling is None:
            taped.tape.forward(batch, shape)
        else:
            wanted, sampled = wanted[1:], SamplerOutput.blank(sampling)
            mode, logits = mode_for(program, self._logprobs_mode), taped.outputs[0][1]
            taped.tape.forward_and_sample(
                batch, shape, logits, sampling, sampled, "processed" in mode, "logits" in mode
            )
        tensors = {
            name: buffer.rows(shape.along(buffer.axis)).copy()
            for name, buffer in wanted
            if name != DRAFT_STATES
        }
        outputs = Outputs(tensors, sampled)
        return lambda: outputs

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        for slots in self._open().slots:
            slots.load(slot, adapter)

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._open().caches:
            cache[:, target] = cache[:, source]

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return read_blocks(self._open().caches, blocks)

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        write_blocks(self._open().caches, blocks, data)

    def read_state(self, slot: int, start: int, stop: int) -> NDArray[np.uint8]:
        return np.array(self._open().states[slot].view(np.uint8)[start:stop], np.uint8)

    def write_state(self, slot: int, start: int, data: NDArray[np.uint8]) -> None:
        self._open().states[slot].view(np.uint8)[start : start + len(data)] = data

    def check_weights(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._open().weights.check(tensors)

    def update_weights(
        self, tensors: Mapping[str, StoredTensor], are_borrowed: bool, has_files: bool = True
    ) -> None:
        self._open().weights.update(tensors, are_borrowed, has_files)

    def release(self, part: MemoryPart, keeps_weights: bool) -> None:
        recording = self._open()
        if part == "kv_cache":
            buffers = (rows for taped in recording.programs.values() for rows in taped.buffers)
            for cache in recording.caches:
                discard(cache)
            for rows in (recording.states, *buffers):
                discard(rows)
        elif not keeps_weights:
            recording.weights.forget()
            for segment in recording.arena.segments:
                discard(segment)

    def restore(self, part: MemoryPart) -> None:
        """Pages come back as they are touched."""

    def close(self) -> None:
        self._recording = None

    def _draft_states(self, batch: ForwardBatch[Array]) -> Floats:
        program, rows = draft_rows(batch)
        buffer = dict(self._open().programs[program].outputs)[DRAFT_STATES]
        return buffer.memory[rows, : buffer.width]

    def _open(self) -> Recording:
        if self._recording is None:
            raise EngineStoppedError("the engine is closed")
        return self._recording
