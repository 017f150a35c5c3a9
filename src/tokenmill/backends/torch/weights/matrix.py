"""A matrix as a device holds it, and how floats and a checkpoint's integers become one."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.torch.weights import fp8, nibbles
from tokenmill.backends.torch.weights.lookup import LookupMatrix
from tokenmill.backends.torch.weights.uploads import Uploader
from tokenmill.checkpoints.checkpoint import QuantizedMatrix

_GROUP_SIZES = {8: 64, 4: 32}


class Matrix(NamedTuple):
    """[outputs, inputs] weights, after a leading axis if they are a stack of experts.

    An integer weight is `scale * code + offset`, with one scale for each group of a row.
    """

    values: Tensor
    """Floats; or int8 codes; or uint8 pairs of 4-bit `code + 8`, the even column's in the low
    half; or, only on the CUDA backend, those as the int16 words of `nibbles.repack`; or, only
    there too, `fp8.FP8` codes, whose matmul rounds its inputs to FP8."""
    scales: Tensor | None = None
    """[outputs, groups], in any floating type. None exactly for floats."""
    offsets: Tensor | None = None
    column_order: Tensor | None = None
    """[inputs], int32. Stored column j multiplies input `column_order[j]`."""

    def select(self, index: int) -> "Matrix":
        """One matrix of a stack."""
        scales, offsets, order = (None if field is None else field[index] for field in self[1:])
        return Matrix(self.values[index], scales, offsets, order)

    def rows(self, indices: Tensor) -> "Matrix":
        scales, offsets = (None if field is None else field[indices] for field in self[1:3])
        return Matrix(self.values[indices], scales, offsets, self.column_order)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The reference for `x @ matrix.T + bias`."""
        if self.scales is None or self.values.dtype != fp8.FP8:
            return functional.linear(x, self.dense(x.dtype), bias)
        y = fp8.rounded_inputs(x, self.scales.shape[-1]) @ self.dense(torch.float32).T
        return (y if bias is None else y + bias).to(x.dtype)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The weights, with their columns in the order of the inputs."""
        codes = self.values
        if self.scales is None:
            return codes.to(dtype)
        if codes.dtype == torch.uint8:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).to(torch.int8) - 8
        elif codes.dtype == torch.int16:
            codes = nibbles.unpack(codes) - 8
        count = self.scales.shape[-1]
        groups = codes.reshape(*codes.shape[:-1], count, codes.shape[-1] // count).float()
        groups = groups * self.scales[..., None]
        if self.offsets is not None:
            groups = groups + self.offsets[..., None]
        stored = groups.flatten(-2).to(dtype)
        return stored if self.column_order is None else stored[:, self.column_order.argsort()]


AnyMatrix: TypeAlias = Matrix | LookupMatrix


def as_fields(matrix: AnyMatrix) -> list[Tensor | None]:
    """All but its `values`, for an `opaque` op or a kernel, which take no named tuples.

    They are scales, offsets, their factors, levels, and a column order.
    """
    if isinstance(matrix, LookupMatrix):
        return [*matrix[1:], None]
    return [matrix.scales, matrix.offsets, None, None, None, matrix.column_order]


def from_fields(values: Tensor, fields: Sequence[Tensor | None]) -> AnyMatrix:
    scales, offsets, scale_factors, offset_factors, levels, column_order = fields
    if scales is None or levels is None:
        return Matrix(values, scales, offsets, column_order)
    return LookupMatrix(values, scales, offsets, scale_factors, offset_factors, levels)


def quantize(weights: Tensor, bits: int) -> Matrix:
    """Round to the nearest of an even grid: around zero for 8 bits, from end to end for 4."""
    rows, columns = weights.shape
    size = math.gcd(columns, _GROUP_SIZES[bits])
    groups = weights.float().reshape(rows, -1, size if size >= 8 else columns)
    half = 2 ** (bits - 1)
    # Scales and offsets are rounded first, so that the codes make up for it.
    if bits == 8:
        scales, offsets = (groups.abs().amax(dim=-1) / (half - 1)).bfloat16(), None
    else:
        low, high = groups.aminmax(dim=-1)
        scales = ((high - low) / (2 * half - 1)).bfloat16()
        offsets = (low + half * scales.float()).bfloat16()
        groups = groups - offsets[..., None]
    codes = (groups / scales[..., None]).nan_to_num_(0).round_().clamp_(-half, half - 1)
    return Matrix(_pack(codes.to(torch.int8).reshape(rows, columns), bits), scales, offsets)


def keep_grid(data: QuantizedMatrix, has_offsets: bool, uploader: Uploader) -> Matrix:
    """`has_offsets` is the whole matrix's. These rows may happen to need none."""
    half, order = 2 ** (data.bits - 1), data.column_order
    codes = (uploader.upload(data.codes) - half).view(torch.int8)
    scales, offsets = uploader.upload(data.scales), None
    if data.offsets is not None:
        offsets = uploader.upload(data.offsets) + half * scales
    elif has_offsets:
        offsets = torch.zeros_like(scales)
    return Matrix(
        _pack(codes, data.bits), scales, offsets, None if order is None else uploader.upload(order)
    )


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits > 4 or codes.shape[1] % 2:
        return codes.contiguous()
    halves = (codes + 8).to(torch.uint8)
    return (halves[:, 0::2] | halves[:, 1::2] << 4).contiguous()
