"""A checkpoint's `CodedMatrix` on a device, in about the room that it has in the file."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmill.backends.torch.weights.uploads import Uploader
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
    """[2**bits]. A stack shares them. They are float32, except that E5M2's are float16, by which a
    kernel knows them from E4M3's when it is compiled."""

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


def load_lookup(data: CodedMatrix, uploader: Uploader) -> LookupMatrix:
    format, count = data.format, 8 // data.format.bits
    scale_type = _SCALE_TYPES.get(format.scaling, torch.float32)

    def load(part: Scales) -> tuple[Tensor, Tensor | None]:
        factors = None if part.factors is None else uploader.upload(part.factors.astype(np.float32))
        return uploader.upload(part.values).to(scale_type), factors

    codes = uploader.upload(data.codes)
    values = codes[:, ::count].contiguous()
    for index in range(1, count):
        values |= codes[:, index::count] << index * format.bits
    scales, scale_factors = load(data.scales)
    if format.scaling == "row_factor" and scale_factors is None:  # GGUF may leave it out.
        scale_factors = scales.new_ones((len(scales), 1))
    offsets, offset_factors = load(data.offsets) if data.offsets else (None, None)
    level_type = np.float16 if format.name == "e5m2" else np.float32
    levels = uploader.upload(np.array(format.levels, level_type))
    return LookupMatrix(values, scales, offsets, scale_factors, offset_factors, levels)


def _in_parts(values: Tensor, count: int) -> Tensor:
    return values.reshape(*values.shape[:-1], count, values.shape[-1] // count)


def _product(values: Tensor, factors: Tensor | None) -> Tensor:
    if factors is None:
        return values.float()
    return (_in_parts(values.float(), factors.shape[-1]) * factors[..., None]).flatten(-2)
