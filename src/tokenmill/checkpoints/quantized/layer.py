"""What the formats share: a layer's tensors, packed bits, and groups with zero points."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import (
    FloatArray,
    QuantizedFormat,
    QuantizedMatrix,
    Reader,
    StoredTensor,
    WeightFormat,
)
from tokenmill.checkpoints.coded import (
    KERNEL_GROUP,
    CodedFormat,
    CodedMatrix,
    CodedReader,
    powers_of_two,
)
from tokenmill.checkpoints.safetensors import Entry
from tokenmill.errors import CheckpointError

EXPONENT_TYPES = ("U8", "F8_E8M0")
"""Scales of these types are powers of two."""
_LARGEST_SCALE = 1e30
"""Far beyond any real scale, and still finite when multiplied by a code."""


@dataclass
class Layer:
    """The entries of one quantized module, by the last part of their names."""

    name: str
    parts: dict[str, Entry]

    def part(self, role: str, *shape: int | None, dtype: str | None = None) -> Entry:
        """Checks that the part is there, with this shape if one is given. None is any size."""
        if role not in self.parts:
            raise self.error(f"has no {role}")
        entry = self.parts[role]
        fits = len(entry.shape) == len(shape) and all(
            wanted in (None, size) for size, wanted in zip(entry.shape, shape, strict=True)
        )
        if not entry.nbytes or (shape and not fits) or dtype not in (None, entry.dtype):
            raise self.error(f"cannot have {role} of type {entry.dtype} and shape {entry.shape}")
        return entry

    def group_size(self, size: int, count: int, declared: Collection[int]) -> int:
        """How many of `size` rows or columns each of `count` scales covers, except the last."""
        for group_size in sorted({size, 1, *declared}, key=lambda n: (size % n > 0, n)):
            if -(-size // group_size) == count:
                return group_size
        raise self.error(f"has {count} scales for {size} weights, against its quantization_config")

    def weight(
        self,
        rows: int,
        columns: int,
        read: Callable[[slice], FloatArray | QuantizedMatrix],
        format: Callable[[slice], WeightFormat],
    ) -> StoredTensor:
        """Both functions take some of the rows."""
        return self._weight(
            rows, columns, lambda own: Reader(lambda: read(own), lambda: format(own)), 4
        )

    def coded_weight(
        self,
        rows: int,
        columns: int,
        format: CodedFormat,
        read: Callable[[slice], CodedMatrix],
        transpose: Callable[[], StoredTensor] | None = None,
    ) -> StoredTensor:
        """`transpose` is the `Reader`'s, for the whole matrix."""

        def checked(own: slice) -> CodedMatrix:
            if not (matrix := read(own)).is_finite():
                raise self.error("has an invalid scale")
            return matrix

        def reader(own: slice) -> Reader:
            coded = Reader.of_codes(CodedReader(format, lambda: checked(own)))
            return replace(coded, transpose=transpose) if own == slice(0, rows) else coded

        return self._weight(rows, columns, reader, 16 if format.group_size % KERNEL_GROUP else 4)

    def _weight(
        self, rows: int, columns: int, reader: Callable[[slice], Reader], least_bits: int
    ) -> StoredTensor:
        """In memory, a weight takes `least_bits` or more."""
        stored = sum(entry.nbytes for role, entry in self.parts.items() if role != "bias")
        nbytes = max(stored, rows * columns * least_bits // 8)

        def part(span: range) -> StoredTensor:
            return StoredTensor(
                f"{self.name}.weight",
                (len(span), columns),
                nbytes * len(span) // rows,
                reader(slice(span.start, span.stop)),
                lambda inner: part(span[inner.start : inner.stop]),
            )

        return part(range(rows))

    def floats(self, entry: Entry, columns: slice | None = None) -> NDArray[np.float32]:
        data = entry.read() if columns is None else entry.read()[:, columns]
        is_exponent = entry.dtype in EXPONENT_TYPES
        values = powers_of_two(data, 127) if is_exponent else data.astype(np.float32)
        if not (np.abs(values) < _LARGEST_SCALE).all():
            raise self.error("has an invalid scale")
        return values

    def groups(self, role: str, columns: int, count: int, size: int) -> NDArray[np.int64]:
        """Each column's group: those in the part `role` if there is one, else runs of `size`."""
        if role not in self.parts:
            return np.arange(columns) // size
        groups = self.part(role, columns).read().astype(np.int64)
        if (groups == -1).all():  # How compressed-tensors writes "in order".
            return np.arange(columns) // size
        if groups.min() < 0 or groups.max() >= count:
            raise self.error(f"has a {role} outside its {count} groups")
        return groups

    def error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{next(iter(self.parts.values())).path}: {self.name} {reason}.")


def stacked(name: str, experts: Sequence[StoredTensor]) -> StoredTensor:
    """Matrices of one shape along a new first axis. Rows of a single one keep its format."""
    height, width = experts[0].shape

    def read() -> FloatArray:
        return np.stack([expert.read_float32() for expert in experts])

    def narrow(rows: range) -> StoredTensor | None:
        index, start = divmod(rows.start, height)
        within = range(start, start + len(rows))
        return views.rows(experts[index], within) if within.stop <= height else None

    shape, nbytes = (len(experts), height, width), sum(expert.nbytes for expert in experts)
    return StoredTensor(name, shape, nbytes, Reader(read, lambda: "float32"), narrow)


def unpack(words: NDArray[np.generic], bits: int) -> NDArray[np.uint8]:
    """Splits each row of 32-bit words into codes, from the lowest bit up."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:
        stream = np.unpackbits(data, axis=1, bitorder="little").reshape(len(data), -1, bits)
        return np.packbits(stream, axis=2, bitorder="little")[..., 0]
    codes = np.empty((*data.shape, 8 // bits), np.uint8)
    for index in range(8 // bits):
        codes[..., index] = (data >> index * bits) & (1 << bits) - 1
    return codes.reshape(len(data), -1)


@dataclass(frozen=True)
class GroupedIntegers:
    """A matrix of `scale * (code - zero)`. The functions of a slice read those rows."""

    bits: int
    codes: Callable[[slice], NDArray[np.uint8]]
    scales: Callable[[slice], NDArray[np.float32]]
    zeros: Callable[[slice], NDArray[np.float32]]
    groups: Callable[[], NDArray[np.int64]]
    """Each column's group."""

    def format(self, rows: slice) -> WeightFormat:
        return self._layout(self.zeros(rows))[0].or_floats()

    def read(self, rows: slice) -> FloatArray | QuantizedMatrix:
        codes, zeros = self.codes(rows), self.zeros(rows)
        format, groups = self._layout(zeros)
        if format.column_order is not None:
            codes = codes.take(format.column_order, axis=1)
        scales = self.scales(rows).take(groups, axis=1)
        offsets = -scales * zeros.take(groups, axis=1) if format.has_offsets else None
        codes = np.ascontiguousarray(codes)
        matrix = QuantizedMatrix(format.bits, codes, scales, offsets, format.column_order)
        return matrix.dequantize() if format.group_size % KERNEL_GROUP else matrix

    def _layout(self, zeros: NDArray[np.float32]) -> tuple[QuantizedFormat, NDArray[np.int64]]:
        """The format, and the file's group for each of its groups."""
        groups, order = self.groups(), None
        if (np.diff(groups) < 0).any():
            order = np.argsort(groups, kind="stable").astype(np.int32)
            groups = groups[order]
        # Groups of unequal size are cut to a size that divides them all.
        size, bits = int(np.gcd.reduce(np.bincount(groups))), max(self.bits, 4)
        has_offsets = bool((zeros.take(groups[::size], axis=1) != 1 << bits - 1).any())
        return QuantizedFormat(bits, size, has_offsets, order), groups[::size]
