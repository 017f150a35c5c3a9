"""The memory of the paged caches and of the recurrent state."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Floats
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.memory import padded, reserve
from tokenmill.backends.ops import CacheSpec
from tokenmill.config.sections import BLOCK_SIZE

assert _native.BLOCK_SIZE == BLOCK_SIZE

Cache = NDArray[np.uint16]
"""[KV heads, blocks, one head's keys, values and scales as opaque pairs of bytes]"""


def block_bytes(specs: Sequence[CacheSpec], cache_format: _native.CacheFormat) -> int:
    return sum(s.num_kv_heads * _native.block_bytes(cache_format, s.head_dim) for s in specs)


def scale_bytes(specs: Sequence[CacheSpec], cache_format: _native.CacheFormat) -> int:
    """The part of `block_bytes` that does not grow with a head's size."""
    return sum(spec.num_kv_heads for spec in specs) * _native.block_bytes(cache_format, 0)


def reserve_cache(spec: CacheSpec, cache_format: _native.CacheFormat, num_blocks: int) -> Cache:
    memory = reserve(num_blocks * block_bytes([spec], cache_format))
    return memory.view(np.uint16).reshape(spec.num_kv_heads, num_blocks, -1)


def read_blocks(caches: Sequence[Cache], blocks: Sequence[int]) -> NDArray[np.uint8]:
    data = np.empty((len(blocks), sum(cache[:, 0].nbytes for cache in caches)), np.uint8)
    for cache, share in zip(caches, _shares(caches, data), strict=True):
        share[:] = cache.take(blocks, axis=1)
    return data


def write_blocks(caches: Sequence[Cache], blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
    shape = len(blocks), sum(cache[:, 0].nbytes for cache in caches)
    if data.shape != shape:
        raise ValueError(f"these blocks need data of shape {shape}, not {data.shape}")
    for cache, share in zip(caches, _shares(caches, data), strict=True):
        cache[:, list(blocks)] = share


def _shares(caches: Sequence[Cache], data: NDArray[np.uint8]) -> list[Cache]:
    """Views of each cache's part of some blocks, with the cache's order of axes."""
    starts = itertools.accumulate((cache[:, 0].size for cache in caches), initial=0)
    numbers = data.view(np.uint16)
    return [
        numbers[:, start : start + cache[:, 0].size]
        .reshape(len(data), *cache[:, 0].shape)
        .swapaxes(0, 1)
        for cache, start in zip(caches, starts, strict=False)
    ]


class States:
    """The slots of recurrent state. A slot holds every layer's part, one after another."""

    def __init__(self) -> None:
        self.width = 0
        self.slots: Floats = np.zeros((0, 0), np.float32)
        """[slots, `width`], once allocated."""

    def reserve(self, count: int) -> int:
        """Room for this many numbers in each slot. Returns its offset, a whole cache line."""
        offset = self.width
        self.width += padded(count)
        return offset

    def allocate(self, num_slots: int) -> None:
        memory = reserve(4 * num_slots * self.width, huge_pages=True)
        self.slots = memory.view(np.float32).reshape(num_slots, self.width)
