"""GGML's block types, unpacked with no rounding: the common integer ones to `QuantizedMatrix`,
and the rest to floats.

numpy is slow on the short runs of bytes inside a block. So each field is first gathered into an
array of its own, one whole run per element, and the bit work is done on those long arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    QuantizedFormat,
    QuantizedMatrix,
    WeightFormat,
    float_format,
)

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Unpack: TypeAlias = Callable[[Bytes, Bytes, QuantizedFormat], tuple[Floats, Floats | None]]
"""Takes [blocks, bytes] and fills [blocks, codes]. Returns scales and offsets by group."""

_SLICE_WEIGHTS = 1 << 18
"""Weights unpacked at a time, so that the intermediate arrays stay in the L2 cache."""


@dataclass(frozen=True)
class BlockType:
    name: str
    weights: int
    nbytes: int
    decode: Callable[[Bytes], FloatArray | QuantizedMatrix]
    """Takes [rows, bytes] and returns [rows, weights]."""
    format: WeightFormat
    """Of what `decode` returns."""
    expands: bool = False
    """Whether it is a compressed type that `decode` turns into floats."""


def _runs(array: Bytes, start: int, size: int) -> NDArray[np.void]:
    return array[:, start : start + size].view(np.dtype((np.void, size)))


def _field(blocks: Bytes, start: int, size: int) -> Bytes:
    return _runs(blocks, start, size).copy().view(np.uint8)


def _half(blocks: Bytes, start: int) -> Floats:
    return _field(blocks, start, 2).view(np.float16).astype(np.float32)


def _bits(data: Bytes, first: int, count: int, to: int = 0) -> Bytes:
    """Moves `count` bits of each byte from position `first` to position `to`; clears the rest."""
    words = data.view(np.uint32)
    if first != to:
        words = words >> np.uint32(first - to) if first > to else words << np.uint32(to - first)
    return (words & np.uint32(0x01010101 * ((1 << count) - 1 << to))).view(np.uint8)


def _spread_nibbles(packed: Bytes, codes: Bytes, run: int) -> None:
    """Each run of bytes holds that many codes in its low nibbles and the next in its high ones."""
    packed, codes = packed.reshape(-1, run), codes.reshape(-1, 2 * run)
    for half in (0, 1):
        _runs(codes, half * run, run)[:] = _runs(_bits(packed, 4 * half, 4), 0, run)


def _add_high_bits(packed: Bytes, codes: Bytes, count: int) -> None:
    """32 bytes hold `count` more bits for each of 8 / `count` runs of 32 codes."""
    packed = packed.reshape(-1, 32)
    high = np.empty((len(packed), 256 // count), np.uint8)
    for run in range(8 // count):
        _runs(high, 32 * run, 32)[:] = _runs(_bits(packed, run * count, count, to=4), 0, 32)
    codes |= high.reshape(codes.shape)


def _q8_0(blocks: Bytes, codes: Bytes, _: QuantizedFormat) -> tuple[Floats, None]:
    """A scale and 32 signed bytes."""
    _runs(codes, 0, 32)[:] = _runs(blocks, 2, 32)
    codes ^= 0x80
    return _half(blocks, 0), None


def _q4_q5(blocks: Bytes, codes: Bytes, format: QuantizedFormat) -> tuple[Floats, Floats | None]:
    """A scale, perhaps an offset, perhaps 32 fifth bits, and 32 nibbles."""
    nibbles = blocks.shape[1] - 16
    _spread_nibbles(_field(blocks, nibbles, 16), codes, 16)
    if format.bits == 5:
        fifth = np.unpackbits(_field(blocks, nibbles - 4, 4), bitorder="little")
        codes |= (fifth.view(np.uint32) << 4).view(np.uint8).reshape(codes.shape)
    return _half(blocks, 0), _half(blocks, 2) if format.has_offsets else None


def _q4_q5_k(blocks: Bytes, codes: Bytes, format: QuantizedFormat) -> tuple[Floats, Floats]:
    """Two factors, 8 scales and 8 minimums of 6 bits, perhaps 256 fifth bits, and 256 nibbles."""
    _spread_nibbles(_field(blocks, blocks.shape[1] - 128, 128), codes, 32)
    if format.bits == 5:
        _add_high_bits(_field(blocks, 16, 32), codes, 1)
    # The first four values have a byte each, whose top bits complete the nibbles of the others.
    nibbles = _field(blocks, 12, 4)
    scales, minimums = (
        np.hstack([_bits(own, 0, 6), _bits(nibbles, 4 * half, 4) | _bits(own, 6, 2, to=4)])
        for half, own in enumerate((_field(blocks, 4, 4), _field(blocks, 8, 4)))
    )
    return np.multiply(_half(blocks, 0), scales), np.multiply(-_half(blocks, 2), minimums)


def _q6_k(blocks: Bytes, codes: Bytes, _: QuantizedFormat) -> tuple[Floats, None]:
    """256 nibbles, 256 pairs of high bits, 16 signed scales and their factor."""
    _spread_nibbles(_field(blocks, 0, 128), codes, 64)
    _add_high_bits(_field(blocks, 128, 64), codes, 2)
    return np.multiply(_half(blocks, 208), _field(blocks, 192, 16).view(np.int8)), None


def _integers(
    name: str, weights: int, nbytes: int, format: QuantizedFormat, unpack: Unpack
) -> BlockType:
    def decode(data: Bytes) -> QuantizedMatrix:
        blocks = data.reshape(-1, nbytes)
        codes = np.empty((len(blocks), weights), np.uint8)
        scales = np.empty((len(blocks), weights // format.group_size), np.float32)
        offsets = np.empty_like(scales) if format.has_offsets else None
        for start in range(0, len(blocks), _SLICE_WEIGHTS // weights):
            part = slice(start, start + _SLICE_WEIGHTS // weights)
            scales[part], part_offsets = unpack(blocks[part], codes[part], format)
            if offsets is not None:
                offsets[part] = part_offsets
        rows = len(data)
        offsets = None if offsets is None else offsets.reshape(rows, -1)
        codes, scales = codes.reshape(rows, -1), scales.reshape(rows, -1)
        return QuantizedMatrix(format.bits, codes, scales, offsets)

    return BlockType(name, weights, nbytes, decode, format)


def _floats(name: str, dtype: np.dtype[np.generic]) -> BlockType:
    return BlockType(name, 1, dtype.itemsize, lambda data: data.view(dtype), float_format(dtype))


_TYPES = {
    0: _floats("F32", np.dtype(np.float32)),
    1: _floats("F16", np.dtype(np.float16)),
    30: _floats("BF16", np.dtype(ml_dtypes.bfloat16)),
    2: _integers("Q4_0", 32, 18, QuantizedFormat(4, 32), _q4_q5),
    3: _integers("Q4_1", 32, 20, QuantizedFormat(4, 32, has_offsets=True), _q4_q5),
    6: _integers("Q5_0", 32, 22, QuantizedFormat(5, 32), _q4_q5),
    7: _integers("Q5_1", 32, 24, QuantizedFormat(5, 32, has_offsets=True), _q4_q5),
    8: _integers("Q8_0", 32, 34, QuantizedFormat(8, 32), _q8_0),
    12: _integers("Q4_K", 256, 144, QuantizedFormat(4, 32, has_offsets=True), _q4_q5_k),
    13: _integers("Q5_K", 256, 176, QuantizedFormat(5, 32, has_offsets=True), _q4_q5_k),
    14: _integers("Q6_K", 256, 210, QuantizedFormat(6, 16), _q6_k),
}


def block_type(code: int) -> BlockType | None:
    """The type with this number in GGML, or None if nothing here can decode it."""
    if code in _TYPES:
        return _TYPES[code]
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(code)
        weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros(nbytes, np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    decode = partial(gguf.dequantize, qtype=kind)
    return BlockType(kind.name, weights, nbytes, decode, "float32", expands=True)
