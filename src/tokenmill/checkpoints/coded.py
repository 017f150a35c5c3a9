"""Matrices whose codes stand for entries of a table: small floats, and GGML's small types."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

KERNEL_GROUP = 16
"""Kernels take groups whose size is a multiple of this."""

DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice each 4-bit float, which is an integer. Readers halve the scales to make up for it."""


@dataclass(frozen=True)
class CodedFormat:
    """All that describes a `CodedMatrix` apart from its shape and its values."""

    name: str
    """Such as "mxfp4"."""
    levels: tuple[float, ...]
    """What each code stands for: 4 or 16 integers within ±127, or the 256 8-bit floats."""
    group_size: int
    scaling: Literal["floats", "powers", "multiples", "row_factor"] = "floats"
    """What `Scales` hold: any floats; powers of two; signed bytes, with a factor for each block;
    or floats, with a factor for each row."""
    block_size: int = 0
    """For "multiples": `group_size` times a power of two."""
    has_offsets: bool = False
    rounds_inputs: bool = field(default=False, compare=False)
    """For 8-bit floats: whether the checkpoint is meant to multiply inputs that are FP8 too."""

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    def cut(self, run: int) -> Self:
        """Divides groups and blocks until none crosses a multiple of `run` columns."""
        group, block = (
            math.gcd(self.group_size, run),
            self.block_size and math.gcd(self.block_size, run),
        )
        return replace(self, group_size=group, block_size=block)


class Scales(NamedTuple):
    """A number for each group of each row: its value, times any factor that it shares."""

    values: NDArray[np.float32]
    """[rows, groups]"""
    factors: NDArray[np.float64] | None = None
    """[rows, blocks]. In float64, so that multiplying by a reciprocal rounds as dividing does."""

    def product(self) -> NDArray[np.float32]:
        if self.factors is None:
            return self.values
        blocks = self.values.reshape(*self.factors.shape, -1) * self.factors[..., None]
        return blocks.astype(np.float32).reshape(self.values.shape)


@dataclass(frozen=True)
class CodedMatrix:
    """A weight is `scale * levels[code] + offset`."""

    format: CodedFormat
    codes: NDArray[np.uint8]
    """[rows, columns], one code per byte."""
    scales: Scales
    offsets: Scales | None = None

    def dequantize(self) -> NDArray[np.float32]:
        weights = np.array(self.format.levels, np.float32)[self.codes]
        groups = weights.reshape(*self.scales.values.shape, -1)
        groups *= self.scales.product()[..., None]
        if self.offsets:
            groups += self.offsets.product()[..., None]
        return weights

    def is_finite(self) -> bool:
        """Whether its scales keep every level finite."""
        with np.errstate(all="ignore"):
            largest = np.abs(self.scales.product()).max() * max(map(abs, self.format.levels))
            return bool(
                np.isfinite(largest + (self.offsets.product() if self.offsets else 0)).all()
            )

    def rows(self, indices: NDArray[np.intp]) -> Self:
        def taken(part: Scales) -> Scales:
            factors = None if part.factors is None else part.factors[indices]
            return Scales(part.values[indices], factors)

        return self._with(self.format, self.codes[indices], taken)

    def columns(self, indices: NDArray[np.intp], run: int) -> Self:
        """`indices` are runs of `run` columns, each from a multiple of `run`."""
        whole, cut = self.format, self.format.cut(run)

        def taken(part: Scales) -> Scales:
            values, factors = part
            if factors is not None and cut.block_size:
                factors = factors.take(indices[:: cut.block_size] // whole.block_size, axis=1)
            return Scales(
                values.take(indices[:: cut.group_size] // whole.group_size, axis=1), factors
            )

        runs = self.codes.reshape(len(self.codes), -1, math.gcd(run, self.codes.shape[1]))
        codes = runs.take(indices[:: runs.shape[2]] // runs.shape[2], axis=1)
        return self._with(cut, codes.reshape(len(codes), -1), taken)

    def _with(
        self, format: CodedFormat, codes: NDArray[np.uint8], take: Callable[[Scales], Scales]
    ) -> Self:
        scales, offsets = take(self.scales), take(self.offsets) if self.offsets else None
        return replace(self, format=format, codes=codes, scales=scales, offsets=offsets)


@dataclass(frozen=True)
class CodedReader:
    format: CodedFormat
    read: Callable[[], CodedMatrix]


def powers_of_two(exponents: NDArray[np.generic], bias: int) -> NDArray[np.float32]:
    """From the bytes of E8M0 scales. The last byte, a NaN, becomes infinity."""
    powers = np.append(np.ldexp(np.float32(1), np.arange(255) - bias), np.float32(np.inf))
    scales: NDArray[np.float32] = powers[exponents.view(np.uint8)]
    return scales
