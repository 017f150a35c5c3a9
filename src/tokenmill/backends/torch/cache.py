"""The paged KV cache and the recurrent state on a device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.ops import CacheSpec
from tokenmill.config.sections import BLOCK_SIZE


def block_bytes(specs: Sequence[CacheSpec], dtype: torch.dtype) -> int:
    numbers = sum(2 * BLOCK_SIZE * spec.num_kv_heads * spec.head_dim for spec in specs)
    return numbers * dtype.itemsize


class PagedCache:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.pools: list[Tensor] = []
        """For each `CacheSpec`, [keys and values, blocks, BLOCK_SIZE, KV heads, head_dim]."""

    def allocate(self, specs: Sequence[CacheSpec], num_blocks: int, dtype: torch.dtype) -> None:
        """Replace any earlier pools. They are not cleared, so host pages stay untouched."""
        self.pools.clear()
        for spec in specs:
            shape = (2, num_blocks, BLOCK_SIZE, spec.num_kv_heads, spec.head_dim)
            self.pools.append(torch.empty(shape, dtype=dtype, device=self._device))

    def copy_block(self, source: int, target: int) -> None:
        for pool in self.pools:
            pool[:, target] = pool[:, source]

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        chosen = self._indices(blocks)
        rows = torch.cat([pool[:, chosen].transpose(0, 1).flatten(1) for pool in self.pools], dim=1)
        data: NDArray[np.uint8] = rows.view(torch.uint8).cpu().numpy()
        return data

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        if not blocks:
            return
        chosen = self._indices(blocks)
        rows = torch.tensor(data, device=self._device).view(self.pools[0].dtype)
        widths = [pool[:, 0].numel() for pool in self.pools]
        for pool, part in zip(self.pools, torch.split(rows, widths, dim=1), strict=True):
            pool[:, chosen] = part.reshape(len(blocks), 2, *pool.shape[2:]).transpose(0, 1)

    def _indices(self, blocks: Sequence[int]) -> Tensor:
        return torch.tensor(blocks, dtype=torch.long, device=self._device)


class States:
    """The slots of recurrent state. A slot holds every layer's part, one after another."""

    def __init__(self, device: torch.device) -> None:
        self.width = 0
        self.slots = torch.empty(0, 0, dtype=torch.float32, device=device)
        """[slots, `width`] in float32, once allocated."""

    def reserve(self, count: int) -> int:
        """Room for this many numbers in each slot. Returns its offset, aligned to 64 bytes."""
        offset = self.width
        self.width += count + -count % 16
        return offset

    def allocate(self, num_slots: int) -> None:
        """Replace any earlier slots. They are not cleared."""
        self.slots = self.slots.new_empty((0, 0))
        self.slots = self.slots.new_empty((num_slots, self.width))

    def read(self, slot: int, start: int, stop: int) -> NDArray[np.uint8]:
        data: NDArray[np.uint8] = self.slots[slot].view(torch.uint8)[start:stop].cpu().numpy()
        return data.copy()

    def write(self, slot: int, start: int, data: NDArray[np.uint8]) -> None:
        self.slots[slot].view(torch.uint8)[start : start + len(data)] = torch.tensor(data)
