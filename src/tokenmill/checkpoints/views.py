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


def rows(tensor: StoredTensor, span: range) -> StoredTensor:
    """Part of the first axis."""
    if len(span) == tensor.shape[0]:
        return tensor
    name, part = f"{tensor.name}[{span.start}:{span.stop}]", slice(span.start, span.stop)
    if narrowed := tensor.narrow(span):
        return replace(narrowed, name=name)

    def read() -> FloatArray | QuantizedMatrix:
        data = tensor.read()
        if not isinstance(data, QuantizedMatrix):
            return data[part].copy()
        offsets = None if data.offsets is None else data.offsets[part].copy()
        codes, scales = data.codes[part].copy(), data.scales[part].copy()
        return replace(data, codes=codes, scales=scales, offsets=offsets)

    nbytes = tensor.nbytes * len(span) // tensor.shape[0]
    return StoredTensor(name, (len(span), *tensor.shape[1:]), nbytes, read)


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
    name, (_, height, width) = f"{stack.name}[{index}]", stack.shape
    single = rows(stack, range(index, index + 1))

    def read() -> FloatArray | QuantizedMatrix:
        data = single.read()
        return data if isinstance(data, QuantizedMatrix) else data.reshape(height, width)

    return StoredTensor(name, (height, width), single.nbytes, read)


def transposed(tensor: StoredTensor) -> StoredTensor:
    """Only floats can be: the groups of a quantized matrix lie along its rows."""

    def flip(source: StoredTensor) -> FloatArray:
        data = source.read()
        return np.ascontiguousarray(
            (data.dequantize() if isinstance(data, QuantizedMatrix) else data).T
        )

    def narrow(span: range) -> StoredTensor:
        return transposed(columns(tensor, span))

    shape = tensor.shape[::-1]
    return StoredTensor(f"{tensor.name}.T", shape, tensor.nbytes, lambda: flip(tensor), narrow)


def plus_one(tensor: StoredTensor) -> StoredTensor:
    """In float32, where the sum loses none of a small weight's digits."""
    nbytes = 4 * math.prod(tensor.shape)
    return StoredTensor(f"1+{tensor.name}", tensor.shape, nbytes, lambda: tensor.read_float32() + 1)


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
