"""GGML's block types, and how the evenly spaced ones become a `QuantizedMatrix`, exactly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import ml_dtypes
import numpy as np

from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    QuantizedFormat,
    QuantizedMatrix,
    WeightFormat,
    float_format,
)
from tokenmill.checkpoints.gguf.coded_blocks import CODED_TYPES, CodedType
from tokenmill.checkpoints.gguf.fields import (
    Bytes,
    Floats,
    bits,
    block_slices,
    field,
    half,
    runs,
    spread_bits,
)

Unpack: TypeAlias = Callable[[Bytes, Bytes, QuantizedFormat], tuple[Floats, Floats | None]]
"""Takes [blocks, bytes] and fills [blocks, codes]. Returns scales and offsets by group."""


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
    """Whether it is a compressed type that `decode` turns into floats, and that is not `coded`."""
    coded: CodedType | None = None


def _q8_0(blocks: Bytes, codes: Bytes, _: QuantizedFormat) -> tuple[Floats, None]:
    """A scale and 32 signed bytes."""
    runs(codes, 0, 32)[:] = runs(blocks, 2, 32)
    codes ^= 0x80
    return half(blocks, 0), None


def _q4_q5(blocks: Bytes, codes: Bytes, format: QuantizedFormat) -> tuple[Floats, Floats | None]:
    """A scale, perhaps an offset, perhaps 32 fifth bits, and 32 nibbles."""
    nibbles = blocks.shape[1] - 16
    spread_bits(field(blocks, nibbles, 16), 4, 16, codes)
    if format.bits == 5:
        fifth = np.unpackbits(field(blocks, nibbles - 4, 4), bitorder="little")
        codes |= (fifth.view(np.uint32) << 4).view(np.uint8).reshape(codes.shape)
    return half(blocks, 0), half(blocks, 2) if format.has_offsets else None


def _q4_q5_k(blocks: Bytes, codes: Bytes, format: QuantizedFormat) -> tuple[Floats, Floats]:
    """Two factors, 8 scales and 8 minimums of 6 bits, perhaps 256 fifth bits, and 256 nibbles."""
    spread_bits(field(blocks, blocks.shape[1] - 128, 128), 4, 32, codes)
    if format.bits == 5:
        codes |= spread_bits(field(blocks, 16, 32), 1, 32, to=4)
    # The first four values have a byte each, whose top bits complete the nibbles of the others.
    nibbles = field(blocks, 12, 4)
    scales, minimums = (
        np.hstack([bits(own, 0, 6), bits(nibbles, 4 * side, 4) | bits(own, 6, 2, to=4)])
        for side, own in enumerate((field(blocks, 4, 4), field(blocks, 8, 4)))
    )
    return np.multiply(half(blocks, 0), scales), np.multiply(-half(blocks, 2), minimums)


def _q6_k(blocks: Bytes, codes: Bytes, _: QuantizedFormat) -> tuple[Floats, None]:
    """256 nibbles, 256 pairs of high bits, 16 signed scales and their factor."""
    spread_bits(field(blocks, 0, 128), 4, 64, codes)
    codes |= spread_bits(field(blocks, 128, 64), 2, 32, to=4)
    return np.multiply(half(blocks, 208), field(blocks, 192, 16).view(np.int8)), None


def _integers(
    name: str, weights: int, nbytes: int, format: QuantizedFormat, unpack: Unpack
) -> BlockType:
    def decode(data: Bytes) -> QuantizedMatrix:
        blocks = data.reshape(-1, nbytes)
        codes = np.empty((len(blocks), weights), np.uint8)
        scales = np.empty((len(blocks), weights // format.group_size), np.float32)
        offsets = np.empty_like(scales) if format.has_offsets else None
        for part in block_slices(len(blocks), weights):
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


def _coded(kind: CodedType) -> BlockType:
    def decode(data: Bytes) -> Floats:
        return kind.decode(data).dequantize()

    name = kind.format.name.upper()
    return BlockType(name, kind.weights, kind.nbytes, decode, "float32", coded=kind)


_TYPES = {
    **{code: _coded(kind) for code, kind in CODED_TYPES.items()},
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
