"""compressed-tensors and FP8: weights as [rows, columns], with scales over a grid of blocks."""

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.coded import CodedFormat, CodedMatrix, Scales
from tokenmill.checkpoints.quantized.fp4 import fp4_weight
from tokenmill.checkpoints.quantized.layer import GroupedIntegers, Layer, stacked, unpack
from tokenmill.checkpoints.safetensors import DTYPES


def _levels(dtype: str) -> tuple[float, ...]:
    floats = np.arange(256, dtype=np.uint8).view(DTYPES[dtype]).astype(np.float32)
    return tuple(np.where(np.isfinite(floats), floats, 0).tolist())


_FP8 = {
    "F8_E4M3": ("e4m3", _levels("F8_E4M3"), 0x7F),
    "F8_E5M2": ("e5m2", _levels("F8_E5M2"), 0x7C),
}
"""Each type's name and levels, and its first code that is not a finite number."""


class _Grid:
    """A layer's scales: one, or one for each row, group or block."""

    def __init__(self, layer: Layer, rows: int, columns: int, group_sizes: Collection[int]) -> None:
        self._layer = layer
        # Despite its name, `weight_scale_inv` multiplies as well.
        inverse = "weight_scale_inv" in layer.parts
        self._scales = layer.part("weight_scale_inv" if inverse else "weight_scale")
        shape = self._scales.shape
        if len(shape) == 4 and shape[1::2] == (1, 1):  # ModelOpt's blocks, ready to broadcast.
            shape = shape[::2]
        if len(shape) > 2:
            raise layer.error(f"cannot have scales of shape {shape}")
        self.shape = (*shape, 1, 1)[:2]
        self._row_blocks = np.arange(rows) // layer.group_size(rows, self.shape[0], group_sizes)
        self._columns = columns
        self._group_size = layer.group_size(columns, self.shape[1], group_sizes)

    def by_row(self, values: NDArray[np.generic], part: slice) -> NDArray[np.float32]:
        return values.reshape(self.shape)[self._row_blocks[part]].astype(np.float32)

    def scales(self, part: slice) -> NDArray[np.float32]:
        if self._scales.shape == (len(self._row_blocks), self.shape[1]):
            return self._layer.floats(self._scales.rows(part))
        return self.by_row(self._layer.floats(self._scales), part)

    def transposed(self) -> tuple[Callable[[slice], NDArray[np.float32]], NDArray[np.int64]]:
        """The `scales` and the `groups` of the transposed matrix."""

        def scales(part: slice) -> NDArray[np.float32]:
            return self._layer.floats(self._scales).reshape(self.shape).T[self.groups()[part]]

        return scales, self._row_blocks

    def groups(self) -> NDArray[np.int64]:
        return self._layer.groups("weight_g_idx", self._columns, self.shape[1], self._group_size)

    def weight(self, bits: int, codes: Callable[[slice], NDArray[np.uint8]]) -> StoredTensor:
        """`codes` reads the unsigned codes of some rows."""
        matrix = GroupedIntegers(
            bits, codes, self.scales, lambda part: self.zeros(bits, part), self.groups
        )
        return self._layer.weight(len(self._row_blocks), self._columns, matrix.read, matrix.format)

    def zeros(self, bits: int, part: slice) -> NDArray[np.float32]:
        """Zero points on the scale of unsigned codes."""
        middle = np.float32(1 << bits - 1)
        entry = self._layer.parts.get("weight_zero_point")
        if entry is None:
            return self.by_row(np.broadcast_to(middle, self.shape), part)
        if entry.dtype == "I8" and entry.nbytes == math.prod(self.shape):
            return self.by_row(entry.read(), part) + middle
        words = -(-self.shape[0] * bits // 32)
        entry = self._layer.part("weight_zero_point", words, self.shape[1], dtype="I32")
        return self.by_row(unpack(entry.read().T, bits)[:, : self.shape[0]].T, part)


def packed_weight(
    layer: Layer, group_sizes: Collection[int], widths: Collection[int]
) -> StoredTensor:
    """`weight_packed` holds unsigned codes, and `weight_shape` how many are real."""
    if layer.part("weight_packed").dtype == "U8":
        return fp4_weight(layer, "weight_packed")
    rows, columns = map(int, layer.part("weight_shape", 2).read().astype(np.int64))
    packed = layer.part("weight_packed", rows, None, dtype="I32")
    fitting = [bits for bits in widths if -(-columns * bits // 32) == packed.shape[1]]
    if len(fitting) != 1:
        raise layer.error(f"has {packed.shape[1]} words for {columns} columns")
    bits, grid = fitting[0], _Grid(layer, rows, columns, group_sizes)
    return grid.weight(bits, lambda part: unpack(packed.rows(part).read(), bits)[:, :columns])


def byte_weight(layer: Layer, group_sizes: Collection[int], rounds_inputs: bool) -> StoredTensor:
    """`weight` holds signed bytes or 8-bit floats. See `CodedFormat.rounds_inputs`."""
    if len(layer.part("weight").shape) == 3:
        return _byte_stack(
            layer, partial(byte_weight, group_sizes=group_sizes, rounds_inputs=rounds_inputs)
        )
    weight = layer.part("weight", None, None)
    rows, columns = weight.shape
    grid = _Grid(layer, rows, columns, group_sizes)
    if weight.dtype == "I8":
        return grid.weight(8, lambda part: weight.rows(part).read().view(np.uint8) ^ np.uint8(0x80))
    return _fp8_weight(layer, grid, rounds_inputs)


def _fp8_weight(layer: Layer, grid: _Grid, rounds_inputs: bool) -> StoredTensor:
    weight = layer.part("weight")
    if weight.dtype not in _FP8:
        raise layer.error(f"cannot have weight of type {weight.dtype}")
    (rows, columns), matrix = weight.shape, partial(_fp8_matrix, layer, rounds_inputs)

    def transpose() -> StoredTensor:
        return matrix(columns, lambda part: weight.read().T[part].copy(), *grid.transposed())

    return matrix(
        rows, lambda part: weight.rows(part).read(), grid.scales, grid.groups(), transpose
    )


def _fp8_matrix(
    layer: Layer,
    rounds_inputs: bool,
    rows: int,
    floats: Callable[[slice], NDArray[np.generic]],
    scales: Callable[[slice], NDArray[np.float32]],
    groups: NDArray[np.int64],
    transpose: Callable[[], StoredTensor] | None = None,
) -> StoredTensor:
    """`floats` and `scales` read some of the rows, and `groups` has each column's."""
    name, levels, first_invalid = _FP8[layer.part("weight").dtype]
    # Groups of unequal size are cut to a size that divides them all.
    size = math.gcd(len(groups), *(np.flatnonzero(np.diff(groups)) + 1).tolist())
    format = CodedFormat(name, levels, size, rounds_inputs=rounds_inputs)
    columns = groups[::size].copy()

    def read(part: slice) -> CodedMatrix:
        codes = floats(part).view(np.uint8)
        if max(codes.view(np.int8).max(), int(codes.max()) - 0x80) >= first_invalid:
            raise layer.error("has a weight that is NaN or infinite")
        return CodedMatrix(format, codes, Scales(scales(part).take(columns, axis=1)))

    return layer.coded_weight(rows, len(groups), format, read, transpose)


def _byte_stack(layer: Layer, read: Callable[[Layer], StoredTensor]) -> StoredTensor:
    """Experts in one tensor. The first axis of every part counts them."""
    weight = layer.part("weight")
    count = weight.shape[0]
    parts = {role: entry for role, entry in layer.parts.items() if role.startswith("weight")}
    if any(entry.shape[:1] != (count,) for entry in parts.values()):
        raise layer.error(f"must have scales for each of its {count} experts")
    experts = [
        read(Layer(layer.name, {role: e.item(i) for role, e in parts.items()}))
        for i in range(count)
    ]
    return stacked(weight.name, experts)
