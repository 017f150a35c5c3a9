"""The GGML block types that become a `CodedMatrix`, with no rounding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.coded import (
    DOUBLED_E2M1,
    CodedFormat,
    CodedMatrix,
    Scales,
    powers_of_two,
)
from tokenmill.checkpoints.gguf.fields import (
    Bytes,
    Floats,
    block_slices,
    field,
    half,
    spread_bits,
)

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Part(NamedTuple):
    """The scales or the offsets of some blocks."""

    values: NDArray[np.generic]
    factors: Floats | None = None


_Multiples: TypeAlias = tuple[NDArray[np.int16], Floats]
"""The integer scales of some blocks, and each block's factor."""
_Unpack: TypeAlias = Callable[[Bytes], tuple[Bytes, list[_Part]]]
"""Takes [blocks, bytes]. Returns the codes, and the scales and then any offsets."""


@dataclass(frozen=True)
class CodedType:
    format: CodedFormat
    weights: int
    nbytes: int
    unpack: _Unpack

    def decode(self, data: Bytes) -> CodedMatrix:
        """Takes [rows, bytes]."""
        blocks, rows = data.reshape(-1, self.nbytes), len(data)
        codes, pieces = np.empty((len(blocks), self.weights), np.uint8), []
        for some in block_slices(len(blocks), self.weights):
            own, parts = self.unpack(blocks[some])
            codes[some] = own.reshape(-1, self.weights)
            pieces.append(parts)

        def joined(parts: tuple[_Part, ...]) -> Scales:
            values = np.concatenate([part.values for part in parts]).astype(np.float32)
            if factors := [part.factors for part in parts if part.factors is not None]:
                by_row = np.concatenate(factors, dtype=np.float64).reshape(rows, -1)
                return Scales(values.reshape(rows, -1), by_row)
            ones = np.ones((rows, 1)) if self.format.scaling == "row_factor" else None
            return Scales(values.reshape(rows, -1), ones)

        scales = map(joined, zip(*pieces, strict=True))
        return CodedMatrix(self.format, codes.reshape(rows, -1), *scales)


def _split(numbers: Bytes | NDArray[np.uint16], width: int, count: int) -> NDArray[np.int16]:
    """Each number's lowest `count` fields of `width` bits, one after another."""
    fields = (numbers[..., None] >> width * np.arange(count, dtype=np.uint8)) & (1 << width) - 1
    return fields.astype(np.int16).reshape(len(numbers), -1)


def _mxfp4(blocks: Bytes) -> tuple[Bytes, list[_Part]]:
    """An exponent and 32 nibbles."""
    return spread_bits(field(blocks, 1, 16), 4, 16), [_Part(powers_of_two(blocks[:, :1], 128))]


def _nvfp4(blocks: Bytes) -> tuple[Bytes, list[_Part]]:
    """Four unsigned E4M3 scales, whose NaN counts as zero, and 64 nibbles."""
    exponents, fractions = np.divmod(np.arange(256) % 128, 8)
    halved = (fractions + 8 * (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - 11)
    halved[0x7F] = 0
    return spread_bits(field(blocks, 4, 32), 4, 8), [_Part(halved[blocks[:, :4]])]


def _iq4_nl(blocks: Bytes) -> tuple[Bytes, list[_Part]]:
    """A scale and 32 nibbles."""
    return spread_bits(field(blocks, 2, 16), 4, 16), [_Part(half(blocks, 0))]


def _iq4_xs(blocks: Bytes) -> tuple[Bytes, list[_Part]]:
    """A factor, the high and the low bits of 8 scales, and 256 nibbles."""
    scales = _split(blocks[:, 2:4], 2, 4) << 4 | _split(blocks[:, 4:8], 4, 2)
    return spread_bits(field(blocks, 8, 128), 4, 16), [_Part(scales - 32, half(blocks, 0))]


def _q3_k(blocks: Bytes) -> tuple[Bytes, list[_Part]]:
    """256 third bits, 256 pairs of bits, the low and the high bits of 16 scales, and a factor."""
    codes = spread_bits(field(blocks, 32, 64), 2, 32) | spread_bits(field(blocks, 0, 32), 1, 32) * 4
    scales = spread_bits(field(blocks, 96, 8), 4, 8) | spread_bits(field(blocks, 104, 4), 2, 4) * 16
    return codes, [_Part(scales.view(np.int8) - 32, half(blocks, 108))]


def _q2_k(blocks: Bytes) -> tuple[Bytes, list[_Part]]:
    """16 scales and minimums of 4 bits, 256 pairs of bits, and the factors of both."""
    both = field(blocks, 0, 16)
    parts = [_Part(both & 15, half(blocks, 80)), _Part(both >> 4, -half(blocks, 82))]
    return spread_bits(field(blocks, 16, 64), 2, 32), parts


def _top_nibbles(start: int, stride: int, blocks: Bytes) -> _Multiples:
    return 2 * _split(blocks[:, start::stride], 4, 2)[:, 1::2] + 1, half(blocks, 0)


def _last_nibbles(count: int, blocks: Bytes) -> _Multiples:
    return 2 * _split(blocks[:, -count // 2 :], 4, 2) + 1, half(blocks, 0)


def _iq1_s(blocks: Bytes) -> _Multiples:
    """Each group ends in a byte with its scale in bits 4 to 6."""
    return 2 * (_split(blocks[:, 35::2], 4, 2)[:, 1::2] & 7) + 1, half(blocks, 0)


def _iq1_m(blocks: Bytes) -> _Multiples:
    """Each of four words has four scales, under a nibble of the factor."""
    words = field(blocks, 48, 8).view(np.uint16)
    factor = ((words >> 12) << np.arange(0, 16, 4)).sum(axis=1, keepdims=True).astype(np.uint16)
    return 2 * _split(words, 3, 4) + 1, factor.view(np.float16).astype(np.float32)


def _ternary(blocks: Bytes) -> _Multiples:
    return np.ones((len(blocks), 16), np.int16), half(blocks, blocks.shape[1] - 2)


def _multiples(
    name: str, levels: tuple[int, ...], group_size: int, has_offsets: bool = False
) -> CodedFormat:
    padded = levels if len(levels) == 4 else levels + (0,) * (16 - len(levels))
    return CodedFormat(name, padded, group_size, "multiples", 256, has_offsets)


def _by_library(
    name: str,
    nbytes: int,
    levels: tuple[int, ...],
    group: int,
    scales: Callable[[Bytes], _Multiples],
    divisor: int = 1,
) -> CodedType:
    """A type that packs several weights into each index of a large codebook, which the `gguf`
    package has. Each weight that it decodes is still a level, times a scale, over `divisor`."""
    code_of = np.zeros(256, np.uint8)
    code_of[list(levels)] = range(len(levels))

    def unpack(blocks: Bytes) -> tuple[Bytes, list[_Part]]:
        import gguf

        multiples, factors = scales(blocks)
        factors /= divisor
        steps = (multiples * factors)[..., None]
        weights = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name.upper()])
        found = np.rint(weights.reshape(len(blocks), -1, group) / np.where(steps, steps, 1))
        return code_of[found.astype(np.int8)], [_Part(multiples, factors)]

    return CodedType(_multiples(name, levels, group), 256, nbytes, unpack)


def _signed(*sizes: int) -> tuple[int, ...]:
    return *sizes, *(-size for size in sizes)


_IQ1, _IQ2, _IQ3 = _signed(1, 7, 9), _signed(8, 25, 43), _signed(4, 12, 20, 28, 36, 44, 52, 62)

CODED_TYPES: Mapping[int, CodedType] = {
    39: CodedType(CodedFormat("mxfp4", DOUBLED_E2M1, 32, "powers"), 32, 17, _mxfp4),
    40: CodedType(CodedFormat("nvfp4", DOUBLED_E2M1, 16, "row_factor"), 64, 36, _nvfp4),
    20: CodedType(CodedFormat("iq4_nl", _IQ4, 32), 32, 18, _iq4_nl),
    23: CodedType(_multiples("iq4_xs", _IQ4, 32), 256, 136, _iq4_xs),
    11: CodedType(_multiples("q3_k", tuple(range(-4, 4)), 16), 256, 110, _q3_k),
    10: CodedType(_multiples("q2_k", (0, 1, 2, 3), 16, has_offsets=True), 256, 84, _q2_k),
    21: _by_library("iq3_s", 110, _signed(*range(1, 16, 2)), 32, partial(_last_nibbles, 8)),
    18: _by_library("iq3_xxs", 98, _IQ3, 32, partial(_top_nibbles, 69, 4), 4),
    22: _by_library("iq2_s", 82, _IQ2, 16, partial(_last_nibbles, 16), 8),
    17: _by_library("iq2_xs", 74, _IQ2, 16, partial(_last_nibbles, 16), 8),
    16: _by_library("iq2_xxs", 66, _IQ2, 32, partial(_top_nibbles, 9, 8), 8),
    29: _by_library("iq1_m", 56, _IQ1, 16, _iq1_m, 8),
    19: _by_library("iq1_s", 50, _IQ1, 32, _iq1_s, 8),
    35: _by_library("tq2_0", 66, (-1, 0, 1, 2), 16, _ternary),
    34: _by_library("tq1_0", 54, (-1, 0, 1, 2), 16, _ternary),
}
"""By GGML's number."""
