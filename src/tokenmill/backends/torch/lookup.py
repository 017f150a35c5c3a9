"""A checkpoint's `CodedMatrix` on a device, in about the room that it has in the file."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.checkpoints.coded import CodedMatrix, Scales

_SCALE_TYPES = {"multiples": torch.int8, "powers": torch.bfloat16}


class LookupMatrix(NamedTuple):
    """[outputs, inputs] weights, after a leading axis if they are a stack of experts.

    A weight is `scale * scale_factor * levels[code] + offset * offset_factor`.
    """

    values: Tensor
    """uint8, with codes of 2, 4 or 8 bits. A byte's first column is in its lowest bits."""
    scales: Tensor
    """[outputs, groups], in any type."""
    offsets: Tensor | None
    scale_factors: Tensor | None
    """[outputs, blocks], float32. A block is some whole groups."""
    offset_factors: Tensor | None
    levels: Tensor
    """[2**bits], float32. A stack shares them."""

    @property
    def bits(self) -> int:
        return {4: 2, 16: 4, 256: 8}[self.levels.shape[0]]

    def select(self, index: int | Tensor) -> "LookupMatrix":
        """One matrix of a stack."""
        rest = [None if field is None else field[index] for field in self[2:5]]
        return LookupMatrix(
            self.values[index], self.scales[index], rest[0], rest[1], rest[2], self.levels
        )

    def rows(self, indices: Tensor) -> "LookupMatrix":
        return self.select(indices)

    def dense(self, dtype: torch.dtype) -> Tensor:
        parts = [self.values >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)]
        codes = torch.stack(parts, dim=-1).flatten(-2)
        groups = _in_parts(self.levels[codes.int()], self.scales.shape[-1])
        groups = groups * _product(self.scales, self.scale_factors)[..., None]
        if self.offsets is not None:
            groups = groups + _product(self.offsets, self.offset_factors)[..., None]
        return groups.flatten(-2).to(dtype)


def load_lookup(data: CodedMatrix, device: torch.device) -> LookupMatrix:
    format, count = data.format, 8 // data.format.bits
    scale_type = _SCALE_TYPES.get(format.scaling)

    def load(part: Scales) -> tuple[Tensor, Tensor | None]:
        values = torch.tensor(part.values, device=device)
        factors = None if part.factors is None else torch.tensor(part.factors).float().to(device)
        return values.to(scale_type) if scale_type else narrowed(values), factors

    codes = torch.tensor(data.codes, device=device)
    values = codes[:, ::count].contiguous()
    for index in range(1, count):
        values |= codes[:, index::count] << index * format.bits
    scales, scale_factors = load(data.scales)
    offsets, offset_factors = load(data.offsets) if data.offsets else (None, None)
    levels = torch.tensor(format.levels, dtype=torch.float32, device=device)
    return LookupMatrix(values, scales, offsets, scale_factors, offset_factors, levels)


def join_lookups(
    parts: Sequence[LookupMatrix], join: Callable[[list[Tensor]], Tensor]
) -> LookupMatrix | None:
    """None unless they are of one format."""
    shapes = {tuple(None if field is None else field.shape[-1] for field in part) for part in parts}
    levels = parts[0].levels
    if len(shapes) > 1 or not all(torch.equal(part.levels, levels) for part in parts):
        return None
    fields = [[field for field in kind if field is not None] for kind in zip(*parts, strict=True)]
    rest = [join(kind) if kind else None for kind in fields[2:5]]
    return LookupMatrix(join(fields[0]), join(fields[1]), rest[0], rest[1], rest[2], levels)


def narrowed(values: Tensor) -> Tensor:
    """As float16, if that loses nothing."""
    narrow = values.half()
    return (narrow if torch.equal(narrow.float(), values) else values).contiguous()


def _in_parts(values: Tensor, count: int) -> Tensor:
    return values.reshape(*values.shape[:-1], count, values.shape[-1] // count)


def _product(values: Tensor, factors: Tensor | None) -> Tensor:
    if factors is None:
        return values.float()
    return (_in_parts(values.float(), factors.shape[-1]) * factors[..., None]).flatten(-2)
