"""What the formats share: a layer's tensors, packed bits, and groups with zero points."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import KERNEL_GROUP, FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.checkpoints.safetensors import Entry
from tokenmill.errors import CheckpointError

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

    def span(self, size: int, count: int, declared: Collection[int]) -> int:
        """How many of `size` rows or columns each of `count` scales covers, the last aside."""
        spans = sorted({size, 1, *declared}, key=lambda span: (size % span > 0, span))
        for span in spans:
            if -(-size // span) == count:
                return span
        raise self.error(f"has {count} scales for {size} weights, against its quantization_config")

    def weight(
        self,
        rows: int,
        columns: int,
        read: Callable[[slice], FloatArray | QuantizedMatrix],
        least_bits: int = 4,
    ) -> StoredTensor:
        """`read` unpacks some of the rows. In memory, a weight takes at least `least_bits`."""
        stored = sum(entry.nbytes for role, entry in self.parts.items() if role != "bias")
        nbytes = max(stored, rows * columns * least_bits // 8)

        def part(span: range) -> StoredTensor:
            return StoredTensor(
                f"{self.name}.weight",
                (len(span), columns),
                nbytes * len(span) // rows,
                lambda: read(slice(span.start, span.stop)),
                lambda inner: part(span[inner.start : inner.stop]),
            )

        return part(range(rows))

    def floats(self, entry: Entry) -> NDArray[np.float32]:
        values = entry.read().astype(np.float32)
        if not (np.abs(values) < _LARGEST_SCALE).all():
            raise self.error("has an invalid scale")
        return values

    def groups(self, role: str, columns: int, count: int, span: int) -> NDArray[np.int64]:
        """Each column's group: those in the part `role` if there is one, else runs of `span`."""
        if role not in self.parts:
            return np.arange(columns) // span
        groups = self.part(role, columns).read().astype(np.int64)
        if (groups == -1).all():  # How compressed-tensors writes "in order".
            return np.arange(columns) // span
        if groups.min() < 0 or groups.max() >= count:
            raise self.error(f"has a {role} outside its {count} groups")
        return groups

    def error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{next(iter(self.parts.values())).path}: {self.name} {reason}.")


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


def grouped_matrix(
    bits: int,
    codes: NDArray[np.uint8],
    scales: NDArray[np.float32],
    zeros: NDArray[np.float32],
    groups: NDArray[np.int64],
) -> FloatArray | QuantizedMatrix:
    """The matrix of `scale * (code - zero)`, where column j is in the group `groups[j]`."""
    order = None
    if (np.diff(groups) < 0).any():
        order = np.argsort(groups, kind="stable").astype(np.int32)
        codes, groups = codes.take(order, axis=1), groups[order]
    # Groups of unequal size are cut to a size that divides them all.
    size = int(np.gcd.reduce(np.bincount(groups)))
    scales, zeros = scales.take(groups[::size], axis=1), zeros.take(groups[::size], axis=1)
    bits = max(bits, 4)
    offsets = None if (zeros == 1 << bits - 1).all() else -scales * zeros
    matrix = QuantizedMatrix(bits, np.ascontiguousarray(codes), scales, offsets, order)
    return matrix if size % KERNEL_GROUP == 0 else matrix.dequantize()
