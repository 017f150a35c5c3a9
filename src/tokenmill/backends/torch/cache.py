"""The paged KV cache and the recurrent state on a device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.ops import CacheSpec
from tokenmill.config.sections import BLOCK_SIZE

LARGEST_CODE, SCALE_BYTES = 127, 4


def block_bytes(specs: Sequence[CacheSpec], dtype: torch.dtype) -> int:
    numbers = BLOCK_SIZE * sum(spec.width for spec in specs)
    return numbers * dtype.itemsize + scale_bytes(specs, dtype)


def scale_bytes(specs: Sequence[CacheSpec], dtype: torch.dtype) -> int:
    return 2 * BLOCK_SIZE * sum(spec.num_kv_heads for spec in specs) * _scale_bytes(dtype)


def _scale_bytes(dtype: torch.dtype) -> int:
    return SCALE_BYTES if dtype == torch.int8 else 0


def head_dim_of(pool: Tensor) -> int:
    return pool.shape[4] - _scale_bytes(pool.dtype)


def hadamard_size(head_dim: int) -> int:
    """The largest power of two that divides a head."""
    return head_dim & -head_dim


def write_slots(pool: Tensor, slots: Tensor, rows: Tensor, latent_dim: int = 0) -> None:
    """`rows` is [keys and values, slots, KV heads, head_dim].

    With `latent_dim`, that many of a token's numbers are a latent, and the rest a rotary key.
    """
    blocks, within = slots // BLOCK_SIZE, slots % BLOCK_SIZE
    if pool.dtype != torch.int8:
        pool[:, blocks, within] = rows.to(pool.dtype)
        return
    keys, values = rows.float()
    whole = torch.cat([keys if latent_dim else _hadamard(keys), values], dim=-1)
    parts = whole.tensor_split([latent_dim or keys.shape[-1]], dim=-1)
    steps = [part.abs().amax(dim=-1, keepdim=True) / LARGEST_CODE for part in parts]
    scaled = torch.cat([p / s.clamp(min=1e-30) for p, s in zip(parts, steps, strict=True)], dim=-1)
    codes, scales = _codes_and_scales(pool)
    codes[:, blocks, within] = torch.stack((scaled + 0.5).floor().chunk(2, dim=-1)).to(pool.dtype)
    scales[:, blocks, within] = torch.stack(steps)


def read_slots(pool: Tensor, slots: Tensor, latent_dim: int = 0) -> Tensor:
    """What `write_slots` left of its `rows`."""
    blocks, within = slots // BLOCK_SIZE, slots % BLOCK_SIZE
    if pool.dtype != torch.int8:
        return pool[:, blocks, within]
    codes, scales = (each[:, blocks, within] for each in _codes_and_scales(pool))
    parts = torch.cat(codes.unbind(), dim=-1).tensor_split([latent_dim or codes.shape[-1]], dim=-1)
    keys, values = torch.cat([parts[0] * scales[0], parts[1] * scales[1]], dim=-1).chunk(2, dim=-1)
    return torch.stack([keys if latent_dim else _hadamard(keys), values])


def _codes_and_scales(pool: Tensor) -> tuple[Tensor, Tensor]:
    """Views with the axes of a pool of floats. The last axis of the scales has one entry."""
    pages = pool.view(*pool.shape[:2], pool.shape[3], -1)
    codes, scales = pages.tensor_split([BLOCK_SIZE * head_dim_of(pool)], dim=-1)
    shape = *pages.shape[:3], BLOCK_SIZE, -1
    return codes.view(shape).transpose(2, 3), scales.view(torch.float32).view(shape).transpose(2, 3)


def _hadamard(heads: Tensor) -> Tensor:
    """Orthonormal, and its own inverse."""
    size = hadamard_size(heads.shape[-1])
    for stage in range(size.bit_length() - 1):
        a, b = torch.unflatten(heads, -1, (-1, 2, 1 << stage)).unbind(-2)
        heads = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return heads * math.sqrt(1 / size)


class PagedCache:
    """A pool of `torch.int8` holds codes, with a float32 scale for each token and head.

    Its last axis is longer by a scale's bytes, but within a block only the size is as the axes say:
    each head has the codes of all its tokens, and then their scales. Keys first pass through a
    Hadamard transform, so that a few large dimensions do not take up the range of the codes. A
    latent passes through none, and has the keys' scale; its rotary key has the values'.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.pools: list[Tensor] = []
        """For each `CacheSpec`, [keys and values, blocks, BLOCK_SIZE, KV heads, head_dim]."""

    def allocate(self, specs: Sequence[CacheSpec], num_blocks: int, dtype: torch.dtype) -> None:
        """Replace any earlier pools. They are not cleared, so host pages stay untouched."""
        self.pools.clear()
        for spec in specs:
            width = spec.head_dim + _scale_bytes(dtype)
            shape = (2, num_blocks, BLOCK_SIZE, spec.num_kv_heads, width)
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
