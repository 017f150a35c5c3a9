"""GPTQ and AWQ. Both keep `scales` as [groups, rows] and pack `qzeros` along the rows."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.quantized.layer import GroupedIntegers, Layer, unpack
from tokenmill.checkpoints.safetensors import Entry

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of eight neighbouring rows is in a word."""


def gptq_weight(layer: Layer, group_sizes: Collection[int], zero_bias: int) -> StoredTensor:
    """`qweight` is [columns, rows], packed along the columns. Stored zeros lack `zero_bias`."""
    scales = layer.part("scales", None, None)
    count, rows = scales.shape
    zeros = layer.part("qzeros", count, None, dtype="I32")
    packed = layer.part("qweight", None, rows, dtype="I32")
    # The shapes give the width, which a checkpoint may choose layer by layer.
    bits, spare = divmod(zeros.shape[1] * 32, rows)
    if spare or bits not in (2, 3, 4, 8) or packed.shape[0] * 32 % bits:
        raise layer.error("is not packed in 2, 3, 4 or 8 bits")
    columns = packed.shape[0] * 32 // bits
    size = columns if "g_idx" in layer.parts else layer.group_size(columns, count, group_sizes)

    def zero_points(part: slice) -> NDArray[np.float32]:
        points = (unpack(zeros.read(), bits)[:, part].astype(np.int32) + zero_bias) % (1 << bits)
        return points.T.astype(np.float32)

    matrix = GroupedIntegers(
        bits,
        codes=lambda part: unpack(packed.read().T[part], bits),
        scales=lambda part: layer.floats(scales, part).T,
        zeros=zero_points,
        groups=lambda: layer.groups("g_idx", columns, count, size),
    )
    return layer.weight(rows, columns, matrix.read, matrix.format)


def awq_weight(layer: Layer, group_sizes: Collection[int]) -> StoredTensor:
    """`qweight` is [columns, rows], packed along the rows."""
    scales = layer.part("scales", None, None)
    count, rows = scales.shape
    if rows % 8:
        raise layer.error(f"cannot pack {rows} rows")
    zeros = layer.part("qzeros", count, rows // 8, dtype="I32")
    packed = layer.part("qweight", None, rows // 8, dtype="I32")
    columns = packed.shape[0]
    groups = np.arange(columns) // layer.group_size(columns, count, group_sizes)

    def codes(entry: Entry, part: slice) -> NDArray[np.uint8]:
        words = entry.read()[:, part.start // 8 : -(-part.stop // 8)]
        return _awq_rows(words)[part.start % 8 :][: part.stop - part.start]

    matrix = GroupedIntegers(
        bits=4,
        codes=lambda part: codes(packed, part),
        scales=lambda part: layer.floats(scales, part).T,
        zeros=lambda part: codes(zeros, part).astype(np.float32),
        groups=lambda: groups,
    )
    return layer.weight(rows, columns, matrix.read, matrix.format)


def _awq_rows(words: NDArray[np.generic]) -> NDArray[np.uint8]:
    """From [n, rows / 8] words to [rows, n] codes. Transposing first moves an eighth as many."""
    by_row = np.ascontiguousarray(words.T).view(np.uint32)
    codes = np.empty((len(by_row), 8, len(words)), np.uint8)
    for row, nibble in enumerate(_AWQ_NIBBLES):
        codes[:, row] = (by_row >> 4 * nibble) & 15
    return codes.reshape(-1, len(words))
