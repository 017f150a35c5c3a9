"""Replays a recorded model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Drawn, Draws, Floats, ForwardBatch, Ints
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import ProjectionSlots
from tokenmill.backends.cpu.cache import Cache, read_blocks, write_blocks
from tokenmill.backends.cpu.program import Buffer
from tokenmill.errors import EngineStoppedError
from tokenmill.messages.adapter import Adapter


@dataclass(frozen=True)
class Recording:
    tape: _native.Tape
    """Keeps the weights, the buffers and the threads alive."""
    hidden: Buffer | None
    output: Buffer
    caches: Sequence[Cache]
    slots: Sequence[ProjectionSlots]


class CpuRunner:
    def __init__(self, recording: Recording) -> None:
        self._recording: Recording | None = recording

    def run(
        self, batch: ForwardBatch[Ints], draws: Draws, hidden: Floats | None = None
    ) -> Callable[[], Drawn]:
        recording = self._fed(batch, hidden)
        drawn = Drawn.blank(draws)
        recording.tape.run(batch, recording.output, draws, drawn)
        return lambda: drawn

    def forward(self, batch: ForwardBatch[Ints], hidden: Floats | None = None) -> Floats:
        recording = self._fed(batch, hidden)
        recording.tape.forward(batch)
        output = recording.output
        return output.rows(len(batch.token_ids if output.per_token else batch.logit_rows)).copy()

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

    def close(self) -> None:
        self._recording = None

    def _open(self) -> Recording:
        if self._recording is None:
            raise EngineStoppedError("the engine is closed")
        return self._recording

    def _fed(self, batch: ForwardBatch[Ints], hidden: Floats | None) -> Recording:
        recording = self._open()
        if recording.hidden is not None:
            rows = recording.hidden.rows(len(batch.token_ids))
            if hidden is None or hidden.shape != rows.shape:
                raise ValueError(f"this stage needs hidden states of shape {rows.shape}")
            rows[:] = hidden
        return recording
