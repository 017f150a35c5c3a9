"""Stored tensors as device tensors. Integer weights stay compressed."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.checkpoints.checkpoint import FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.config.args import Quantization
from tokenmill.errors import CheckpointError

logger = logging.getLogger(__name__)

_GROUP_SIZES = {8: 64, 4: 32}


class Matrix(NamedTuple):
    """[outputs, inputs] weights, after a leading axis if they are a stack of experts.

    An integer weight is `scale * code + offset`, with one scale for each group of a row.
    """

    values: Tensor
    """Floats; or int8 codes; or uint8 pairs of 4-bit `code + 8`, the even column's in the low
    half."""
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

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The weights, with their columns in the order of the inputs."""
        codes = self.values
        if self.scales is None:
            return codes.to(dtype)
        if codes.dtype == torch.uint8:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).to(torch.int8) - 8
        count = self.scales.shape[-1]
        groups = codes.reshape(*codes.shape[:-1], count, codes.shape[-1] // count).float()
        groups = groups * self.scales[..., None]
        if self.offsets is not None:
            groups = groups + self.offsets[..., None]
        stored = groups.flatten(-2).to(dtype)
        return stored if self.column_order is None else stored[:, self.column_order.argsort()]


@dataclass
class Weights:
    """Reads tensors onto one device."""

    dtype: torch.dtype
    device: torch.device
    quantization: Quantization | None = None
    widest: int = 0
    """The longest side of any matrix but a table: a bound on the width of activations."""
    tables: dict[str, Matrix] = dataclasses.field(default_factory=dict)
    integer_widths: set[int] = dataclasses.field(default_factory=set)
    _has_warned: bool = False

    def floats(self, tensor: StoredTensor, dtype: torch.dtype | None = None) -> Tensor:
        """Never quantized: a bias, a norm's weight or a router."""
        return torch.from_numpy(tensor.read_float32()).to(self.device, dtype or self.dtype)

    def table(self, tensor: StoredTensor) -> Matrix:
        """An embedding or a head, which keeps at least 8 bits. One name is loaded once."""
        if tensor.name not in self.tables:
            self.tables[tensor.name] = self._read(tensor, 8)
        return self.tables[tensor.name]

    def matrix(self, tensor: StoredTensor) -> Matrix:
        self.widest = max(self.widest, *tensor.shape)
        return self._read(tensor, 4 if self.quantization == "int4" else 8)

    def side_by_side(self, tensors: Sequence[StoredTensor]) -> list[Matrix]:
        """One matrix with the rows of all, if their formats allow it; else one each."""
        parts = [self.matrix(tensor) for tensor in tensors]
        first = parts[0].column_order
        if len(parts) == 1 or not _alike(parts):
            return parts
        orders = (part.column_order for part in parts if part.column_order is not None)
        if first is not None and not all(torch.equal(order, first) for order in orders):
            return parts
        return [_combine(parts, torch.cat)._replace(column_order=first)]

    def stack(self, tensors: Sequence[StoredTensor]) -> Matrix:
        """Matrices of one shape along a new first axis; as floats if their formats differ."""
        parts = [self.matrix(tensor) for tensor in tensors]
        if not _alike(parts):
            parts = [Matrix(part.dense(self.dtype)) for part in parts]
        return _combine(parts, torch.stack)

    def _read(self, tensor: StoredTensor, bits: int) -> Matrix:
        data = tensor.read()
        if isinstance(data, QuantizedMatrix):
            self._warn_of_kept_grid()
            matrix = _keep_grid(data, self.device)
        elif self.quantization:
            floats = _as_tensor(data).to(self.device)
            if not floats.isfinite().all():
                raise CheckpointError(
                    f"the tensor {tensor.name!r} has a weight that is NaN or infinite"
                )
            matrix = quantize(floats, bits)
        else:
            return Matrix(_as_tensor(data).to(self.device, self.dtype))
        self.integer_widths.add(4 if matrix.values.dtype == torch.uint8 else 8)
        return matrix

    def _warn_of_kept_grid(self) -> None:
        if self.quantization and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "quantization=%r has no effect on the weights that this checkpoint has already "
                "quantized; to apply it, load the 16-bit model",
                self.quantization,
            )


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


def _keep_grid(data: QuantizedMatrix, device: torch.device) -> Matrix:
    half = 2 ** (data.bits - 1)
    codes = torch.from_numpy((data.codes - np.uint8(half)).view(np.int8)).to(device)
    offsets = None if data.offsets is None else data.offsets + np.float32(half) * data.scales
    order = data.column_order
    return Matrix(
        _pack(codes, data.bits),
        _narrowed(torch.tensor(data.scales, device=device)),
        None if offsets is None else _narrowed(torch.tensor(offsets, device=device)),
        None if order is None else torch.tensor(order, device=device),
    )


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits > 4 or codes.shape[1] % 2:
        return codes.contiguous()
    halves = (codes + 8).to(torch.uint8)
    return (halves[:, 0::2] | halves[:, 1::2] << 4).contiguous()


def _narrowed(values: Tensor) -> Tensor:
    """As float16, if that loses nothing."""
    narrow = values.half()
    return (narrow if torch.equal(narrow.float(), values) else values).contiguous()


def _as_tensor(data: FloatArray) -> Tensor:
    """A copy, since the array may be a read-only map of a file."""
    if data.dtype.name == "bfloat16":
        return torch.from_numpy(data.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(data.copy())


def _alike(parts: Sequence[Matrix]) -> bool:
    formats = {
        (part.values.dtype, *(None if field is None else field.shape[-1] for field in part))
        for part in parts
    }
    return len(formats) == 1


def _combine(parts: Sequence[Matrix], join: Callable[[list[Tensor]], Tensor]) -> Matrix:
    def joined(fields: Sequence[Tensor | None]) -> Tensor | None:
        present = [field for field in fields if field is not None]
        return join(present) if present else None

    _, *rest = zip(*parts, strict=True)
    return Matrix(join([part.values for part in parts]), *map(joined, rest))
