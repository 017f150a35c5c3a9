"""Stored tensors as device tensors. Quantized weights stay compressed."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.torch.lookup import LookupMatrix, join_lookups, load_lookup, narrowed
from tokenmill.backends.weights import (
    LoadProgress,
    Role,
    Weight,
    WeightTable,
    kept_format,
    read_coded,
)
from tokenmill.checkpoints.checkpoint import FloatArray, QuantizedMatrix, StoredTensor
from tokenmill.checkpoints.coded import CodedFormat
from tokenmill.config.choices import Quantization
from tokenmill.errors import CheckpointError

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


class Weights:
    """Lays out the weight table on one device. Each weight is read as it is added."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization | None = None
    ) -> None:
        self._reader = _Reader(dtype, device, quantization)
        self.table: WeightTable[Tensor] = WeightTable()
        self._progress = LoadProgress()
        self.token_tables: dict[str, AnyMatrix] = {}
        self.widest = 0
        """The longest side of any matrix but a token table: a bound on activations' width."""
        self.quantized = self._reader.quantized
        """The formats of the quantized matrices, such as "int4"."""

    def floats(
        self, tensor: StoredTensor, dtype: torch.dtype | None = None, memory: Tensor | None = None
    ) -> Tensor:
        """Never quantized: a bias, a norm's weight or a router."""
        if memory is None:
            reader = self._reader
            memory = torch.empty(tensor.shape, dtype=dtype or reader.dtype, device=reader.device)

        fill = functools.partial(_fill_floats, memory)
        fill([tensor])
        self.table.add(Weight([tensor], "exact", _encoding(Matrix(memory)), [memory], fill))
        return memory

    def adopt(self, name: str, memory: Tensor) -> None:
        """Let updates reach a tensor that another library has loaded."""

        def read() -> FloatArray:
            values: FloatArray = memory.float().cpu().numpy()
            return values

        fill = functools.partial(_fill_floats, memory)
        source = StoredTensor(name, tuple(memory.shape), memory.nbytes, read)
        is_matrix = memory.ndim > 1 and isinstance(memory, torch.nn.Parameter)
        role: Role = "plain" if is_matrix else "exact"
        self.table.add(Weight([source], role, _encoding(Matrix(memory)), [memory], fill))

    def token_table(self, tensor: StoredTensor) -> AnyMatrix:
        """An embedding or a head, which keeps at least 8 bits. One name is loaded once."""
        if tensor.name not in self.token_tables:
            self.token_tables[tensor.name] = self._add([tensor], "table", list)[0]
        return self.token_tables[tensor.name]

    def side_by_side(
        self, tensors: Sequence[StoredTensor], roles: Sequence[Role] = ()
    ) -> list[AnyMatrix]:
        """One matrix with the rows of all, if their formats allow it; else one each.

        Where others are quantized, the `exact` ones at the end are not, and are joined apart.
        """
        cut = len(tensors)
        exact = len(list(itertools.takewhile(lambda role: role == "exact", reversed(roles))))
        first = tensors[0]
        is_quantized = not isinstance(first.format, str) or (first.coded and not tensors[-1].coded)
        if self._reader.quantization or is_quantized:
            cut -= exact
        runs: dict[Role, Sequence[StoredTensor]] = {"plain": tensors[:cut], "exact": tensors[cut:]}
        return [m for role, run in runs.items() if run for m in self._add(run, role, _side_by_side)]

    def stack(self, tensors: Sequence[StoredTensor], *, lookup: bool = True) -> AnyMatrix:
        """Matrices of one shape along a new first axis; as floats if their formats differ.

        Without `lookup`, what would be a `LookupMatrix` is loaded as floats are.
        """
        return self._add(tensors, "plain", functools.partial(_stack, self._reader.dtype), lookup)[0]

    def _add(
        self,
        tensors: Sequence[StoredTensor],
        role: Role,
        join: Callable[[list[AnyMatrix]], list[AnyMatrix]],
        lookup: bool = True,
    ) -> list[AnyMatrix]:
        reader = self._reader
        if role != "table":
            self.widest = max(self.widest, *(side for tensor in tensors for side in tensor.shape))
        coded = [kept_format(tensor, reader.quantization) if lookup else None for tensor in tensors]

        def read(sources: Sequence[StoredTensor]) -> list[AnyMatrix]:
            return join(
                [reader.read(s, role, kept) for s, kept in zip(sources, coded, strict=True)]
            )

        matrices = read(tensors)

        def fill(sources: Sequence[StoredTensor]) -> None:
            for old, new in zip(_tensors(matrices), _tensors(read(sources)), strict=True):
                old.copy_(new)
                if old.dtype != new.dtype and not torch.equal(old.float(), new.float()):
                    raise CheckpointError(
                        f"the scales of {tensors[0].name!r} need more bits than those they replace"
                    )

        def fill_part(index: int, source: StoredTensor) -> None:
            start, fresh = sum(t.shape[0] for t in tensors[:index]), reader.read(source, role, None)
            for old, new in zip(_tensors(matrices), _tensors([fresh]), strict=True):
                old.flatten(0, -2)[start : start + len(new)] = new

        encoding = " and ".join(dict.fromkeys(map(_encoding, matrices)))
        # Floats always join into one matrix, in which each has rows of its own.
        are_floats = not any(coded) and all(isinstance(t.format, str) for t in tensors)
        memory = _tensors(matrices)
        weight = Weight(tensors, role, encoding, memory, fill, fill_part if are_floats else None)
        self.table.add(weight)
        self._progress.advance(weight.num_parameters)
        return matrices


@dataclass(frozen=True)
class _Reader:
    dtype: torch.dtype
    device: torch.device
    quantization: Quantization | None
    quantized: set[str] = dataclasses.field(default_factory=set)

    def read(self, tensor: StoredTensor, role: Role, coded: CodedFormat | None) -> AnyMatrix:
        if coded:
            self.quantized.add(coded.name)
            return load_lookup(read_coded(tensor, coded), self.device)
        data = tensor.read()
        if isinstance(data, QuantizedMatrix):
            matrix = _keep_grid(data, self.device)
        elif self.quantization and role != "exact":
            floats = _as_tensor(data).to(self.device)
            if not floats.isfinite().all():
                raise CheckpointError(
                    f"the tensor {tensor.name!r} has a weight that is NaN or infinite"
                )
            matrix = quantize(floats, 4 if self.quantization == "int4" and role != "table" else 8)
        else:
            return Matrix(_as_tensor(data).to(self.device, self.dtype))
        self.quantized.add(_encoding(matrix))
        return matrix


def _fill_floats(memory: Tensor, sources: Sequence[StoredTensor]) -> None:
    memory.copy_(torch.from_numpy(sources[0].read_float32()))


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
        narrowed(torch.tensor(data.scales, device=device)),
        None if offsets is None else narrowed(torch.tensor(offsets, device=device)),
        None if order is None else torch.tensor(order, device=device),
    )


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits > 4 or codes.shape[1] % 2:
        return codes.contiguous()
    halves = (codes + 8).to(torch.uint8)
    return (halves[:, 0::2] | halves[:, 1::2] << 4).contiguous()


def _as_tensor(data: FloatArray) -> Tensor:
    """A copy, since the array may be a read-only map of a file."""
    if data.dtype.name == "bfloat16":
        return torch.from_numpy(data.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(data.copy())


def _encoding(matrix: AnyMatrix) -> str:
    if isinstance(matrix, LookupMatrix):
        return f"lookup{matrix.bits}"
    dtype = matrix.values.dtype
    return "int4" if dtype == torch.uint8 else str(dtype).removeprefix("torch.")


def _tensors(matrices: Sequence[AnyMatrix]) -> list[Tensor]:
    return [field for matrix in matrices for field in matrix if field is not None]


def _side_by_side(parts: list[AnyMatrix]) -> list[AnyMatrix]:
    plain = [part for part in parts if isinstance(part, Matrix)]
    if len(parts) == 1 or len(plain) < len(parts):
        return [joined] if len(parts) > 1 and (joined := _as_lookup(parts, torch.cat)) else parts
    first = plain[0].column_order
    if not _alike(plain):
        return parts
    orders = (part.column_order for part in plain if part.column_order is not None)
    if first is not None and not all(torch.equal(order, first) for order in orders):
        return parts
    return [_combine(plain, torch.cat)._replace(column_order=first)]


def _stack(dtype: torch.dtype, parts: list[AnyMatrix]) -> list[AnyMatrix]:
    if joined := _as_lookup(parts, torch.stack):
        return [joined]
    plain = [part for part in parts if isinstance(part, Matrix)]
    if len(plain) < len(parts) or not _alike(plain):
        plain = [Matrix(part.dense(dtype)) for part in parts]
    return [_combine(plain, torch.stack)]


def _as_lookup(
    parts: Sequence[AnyMatrix], join: Callable[[list[Tensor]], Tensor]
) -> LookupMatrix | None:
    lookups = [part for part in parts if isinstance(part, LookupMatrix)]
    return join_lookups(lookups, join) if len(lookups) == len(parts) else None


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
