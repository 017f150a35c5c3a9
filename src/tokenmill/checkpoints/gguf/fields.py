"""Takes the fields out of GGML's blocks, which come as [blocks, bytes].

numpy is slow on the short runs of bytes inside a block. So each field is first gathered into an
array of its own, one whole run per element, and the bit work is done on those long arrays.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]

_SLICE_WEIGHTS = 1 << 18


def block_slices(count: int, weights: int) -> Iterator[slice]:
    """Of `count` blocks, so few at a time that the intermediate arrays stay in the L2 cache."""
    size = _SLICE_WEIGHTS // weights
    return (slice(start, start + size) for start in range(0, count, size))


def runs(array: Bytes, start: int, size: int) -> NDArray[np.void]:
    return array[:, start : start + size].view(np.dtype((np.void, size)))


def field(blocks: Bytes, start: int, size: int) -> Bytes:
    return runs(blocks, start, size).copy().view(np.uint8)


def half(blocks: Bytes, start: int) -> Floats:
    return field(blocks, start, 2).view(np.float16).astype(np.float32)


def bits(data: Bytes, first: int, count: int, to: int = 0) -> Bytes:
    """Moves `count` bits of each byte from position `first` to position `to`; clears the rest."""
    words = data.view(np.uint32)
    if first != to:
        words = words >> np.uint32(first - to) if first > to else words << np.uint32(to - first)
    return (words & np.uint32(0x01010101 * ((1 << count) - 1 << to))).view(np.uint8)


def spread_bits(
    packed: Bytes, width: int, run: int, out: Bytes | None = None, to: int = 0
) -> Bytes:
    """Each run of bytes holds that many codes in its lowest `width` bits, the next codes above
    those, and so on. Gives each code a byte, at position `to`."""
    if out is None:
        out = np.empty((len(packed), packed.shape[1] * 8 // width), np.uint8)
    sources, targets = packed.reshape(-1, run), out.reshape(-1, run * 8 // width)
    for index in range(8 // width):
        runs(targets, index * run, run)[:] = runs(bits(sources, index * width, width, to), 0, run)
    return out
