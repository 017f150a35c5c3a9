"""Lets a KV connector, which knows only blocks, move recurrent state too."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.backend import Runner, StateSlots


class BlocksAndStates:
    """A worker's blocks, followed by its state slots, each cut into `blocks_per_state` blocks.

    A stage may have only one of the two. Zeros then stand for the other.
    """

    def __init__(
        self,
        runner: Runner,
        num_blocks: int,
        block_bytes: int,
        state_bytes: int,
        blocks_per_state: int,
    ) -> None:
        self._runner, self._num_blocks, self._has_blocks = runner, num_blocks, block_bytes > 0
        self._states = runner if isinstance(runner, StateSlots) and state_bytes else None
        self._state_bytes, self._blocks_per_state = state_bytes, blocks_per_state
        self.block_bytes = block_bytes or max(1, -(-state_bytes // blocks_per_state))

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        data = np.zeros((len(blocks), self.block_bytes), np.uint8)
        if rows := self._paged(blocks):
            data[rows] = self._runner.read_blocks([blocks[row] for row in rows])
        if self._states:
            for row, slot, start, stop in self._parts(blocks):
                data[row, : stop - start] = self._states.read_state(slot, start, stop)
        return data

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        if rows := self._paged(blocks):
            self._runner.write_blocks([blocks[row] for row in rows], data[rows])
        if self._states:
            for row, slot, start, stop in self._parts(blocks):
                self._states.write_state(slot, start, data[row, : stop - start])

    def _paged(self, blocks: Sequence[int]) -> list[int]:
        rows = (row for row, block in enumerate(blocks) if block < self._num_blocks)
        return list(rows) if self._has_blocks else []

    def _parts(self, blocks: Sequence[int]) -> list[tuple[int, int, int, int]]:
        """For each block that is part of a state: its row, its slot, and its range of bytes."""
        parts = []
        for row, block in enumerate(blocks):
            slot, index = divmod(block - self._num_blocks, self._blocks_per_state)
            start = index * self.block_bytes
            if slot >= 0 and start < self._state_bytes:
                parts.append((row, slot, start, min(start + self.block_bytes, self._state_bytes)))
        return parts
