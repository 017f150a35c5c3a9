"""Tensors derived from stored ones. A view reads nothing until it is read, and has its own name."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoints.checkpoint import (
    KERNEL_GROUP,
    FloatArray,
    QuantizedMatrix,
    StoredTensor,
)

_COMPARED_ROWS = 1024


def rows(tensor: StoredTensor, span: range) -> StoredTensor:
    """Part of a vector, or some rows of a matrix. A stack counts as one tall matrix."""
    row = tensor.shape[1:][-1:]
    if (len(span), *row) == tensor.shape:
        return tensor
    name, part = f"{tensor.name}[{span.start}:{span.stop}]", slice(span.start, span.stop)
    if narrowed := tensor.narrow(span):
        return replace(narrowed, name=name)

    def read() -> FloatArray | QuantizedMatrix:
        data = tensor.read()
        if not isinstance(data, QuantizedMatrix):
            return data.reshape(-1, *row)[part].copy()
        offsets = None if data.offsets is None else data.offsets[part].copy()
        codes, scales = data.codes[part].copy(), data.scales[part].copy()
        return replace(data, codes=codes, scales=scales, offsets=offsets)

    nbytes = tensor.nbytes * len(span) * math.prod(row) // math.prod(tensor.shape)
    return StoredTensor(name, (len(span), *row), nbytes, read)


def columns(tensor: StoredTensor, span: range) -> StoredTensor:
    """Part of a matrix's inputs."""
    height, width = tensor.shape
    if len(span) == width:
        return tensor

    def read() -> FloatArray | QuantizedMatrix:
        data = tensor.read()
        if isinstance(data, QuantizedMatrix):
            return _quantized_columns(data, span)
        return data[:, span.start : span.stop].copy()

    name = f"{tensor.name}[:, {span.start}:{span.stop}]"
    return StoredTensor(name, (height, len(span)), tensor.nbytes * len(span) // width, read)


def item(stack: StoredTensor, index: int) -> StoredTensor:
    """One matrix of a stack."""
    height = stack.shape[1]
    return rows(stack, range(index * height, (index + 1) * height))


def transposed(tensor: StoredTensor) -> StoredTensor:
    """It reads as floats, since the groups of a quantized matrix lie along its rows."""

    def read() -> FloatArray:
        data = tensor.read()
        floats = data.dequantize() if isinstance(data, QuantizedMatrix) else data
        return np.ascontiguousarray(floats.T)

    def narrow(span: range) -> StoredTensor:
        return transposed(columns(tensor, span))

    return StoredTensor(f"{tensor.name}.T", tensor.shape[::-1], tensor.nbytes, read, narrow)


def plus_one(tensor: StoredTensor) -> StoredTensor:
    """In float32, where the sum loses none of a small weight's digits."""
    nbytes = 4 * math.prod(tensor.shape)
    return StoredTensor(f"1+{tensor.name}", tensor.shape, nbytes, lambda: tensor.read_float32() + 1)


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two float matrices hold the same bytes. It reads up to their first difference."""
    if first is second:
        return True
    if (first.shape, first.nbytes) != (second.shape, second.nbytes):
        return False
    every = range(first.shape[0])
    for start in every[::_COMPARED_ROWS]:
        a, b = (rows(t, every[start : start + _COMPARED_ROWS]).read() for t in (first, second))
        if isinstance(a, QuantizedMatrix) or isinstance(b, QuantizedMatrix):
            return False
        if a.tobytes() != b.tobytes():
            return False
    return True


def _quantized_columns(matrix: QuantizedMatrix, span: range) -> FloatArray | QuantizedMatrix:
    part = slice(span.start, span.stop)
    if matrix.column_order is not None:
        return _regrouped(matrix.dequantize()[:, part])
    # Where a cut falls within a group, all groups are divided until it does not.
    size = math.gcd(matrix.group_size, span.start, span.stop)
    groups = np.arange(span.start, span.stop, size) // matrix.group_size
    offsets = None if matrix.offsets is None else matrix.offsets.take(groups, axis=1)
    codes, scales = matrix.codes[:, part].copy(), matrix.scales.take(groups, axis=1)
    cut = QuantizedMatrix(matrix.bits, codes, scales, offsets)
    return cut.dequantize() if size % KERNEL_GROUP else cut


def _regrouped(weights: NDArray[np.float32]) -> FloatArray | QuantizedMatrix:
    """A range of inputs holds an uneven part of every act-order group, which no kernel takes.

    In 8 bits and small groups, rounding again adds about a thousandth of the first squared error.
    """
    size = math.gcd(weights.shape[1], 2 * KERNEL_GROUP)
    if size % KERNEL_GROUP:
        return weights.copy()
    groups = weights.reshape(len(weights), -1, size)
    scales = np.abs(groups).max(axis=2) / np.float32(127)
    codes = np.rint(groups / np.where(scales > 0, scales, 1)[..., None]) + 128
    return QuantizedMatrix(8, codes.astype(np.uint8).reshape(weights.shape), scales)
