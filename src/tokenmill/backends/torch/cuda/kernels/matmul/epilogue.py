"""What a matmul does with a finished tile, which saves the launches that would follow it.

RMSNorm is `x * gain / rms(x)`, and the division commutes with the next matmul. So the matmul before
a norm writes `x * gain` and its share of the sum of squares, and the one after it divides. Neither
loop over the inputs does anything but multiply.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.activation import apply_activation
from tokenmill.backends.torch.cuda.kernels.matmul.tiles import MOST_PARTS, MOST_SPLIT_TILES

_MOST_PARTS = tl.constexpr(MOST_PARTS)


class AddNorm(NamedTuple):
    """The output is `residual + result * scale`, and `weighted` that times `gain`."""

    residual: Tensor
    scale: float
    gain: Tensor
    weighted: Tensor


class Gate(NamedTuple):
    """The matrix is the gates, then the values. The output is `activation(gates) * values`."""

    activation: str
    squares: Tensor | None = None
    """If the input is an `AddNorm`'s `weighted`, the [rows, tiles] sums that came with it."""
    eps: float = 0.0


@functools.cache
def arrivals(place: torch.device) -> Tensor:
    """For each tile of a split matmul, how many of its parts are done. Zero between launches.

    A device's launches are all on one stream, so they can share it. Ask once before any capture.
    """
    return torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=place)


@triton.jit
def sum_if_last(
    tile: tl.tensor, live: tl.tensor, parts: tl.tensor, arrived: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of all parts of a tile, in order, in the program that finishes last; and which rows
    this program is to write, which in the others is none. No program waits for another."""
    ROWS: tl.constexpr = tile.shape[0]
    OUTPUTS: tl.constexpr = tile.shape[1]
    index, count = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.num_programs(2)
    cells = tl.arange(0, ROWS)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    first = parts + index * count * (ROWS * OUTPUTS) + cells
    tl.store(first + tl.program_id(2) * (ROWS * OUTPUTS), tile, live[:, None])
    tl.debug_barrier()  # One thread counts for all, so the others' stores must come before.
    is_last = tl.atomic_add(arrived + index, 1, sem="acq_rel") == count - 1
    tl.store(arrived + index, 0, is_last)
    counts = tl.where(live, tl.where(is_last, count, 0), 0)
    total = tl.full([ROWS, OUTPUTS], 0, tl.float32)
    for part in tl.static_range(_MOST_PARTS):  # Unrolled, so that the loads overlap.
        wanted = part < counts[:, None]
        total += tl.load(first + part * (ROWS * OUTPUTS), wanted, 0.0, cache_modifier=".cg")
    return total, counts > 0


@triton.jit
def weight_lines(width: tl.tensor, IS_GATED: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tensor:
    """The rows of the matrix in this program's tile. The last wraps around, to need no mask.

    Gates and values take turns in eights, as a thread holds the results of lines 8 apart.
    """
    at = tl.arange(0, OUTPUTS)
    if IS_GATED:
        columns = tl.program_id(1) * (OUTPUTS // 2) + at // 16 * 8 + at % 8
        lines = columns % width + at // 8 % 2 * width
    else:
        lines = (tl.program_id(1) * OUTPUTS + at) % width
    return lines


@triton.jit
def _sum_in_pairs(x: tl.tensor) -> tl.tensor:
    """Of each row, as a balanced tree of neighbours. The order of `tl.sum` depends on the layout.

    A tile's sum is a subtree of the whole row's, so that has the same bits with any size of tile.
    """
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    return x


@triton.jit
def finish(
    tile: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    lines: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    bias: "tl.tensor | None",
    residual: "tl.tensor | None",
    scale: tl.tensor,
    gain: "tl.tensor | None",
    weighted: "tl.tensor | None",
    squares: "tl.tensor | None",
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUMS: tl.constexpr,
    SUMS_BLOCK: tl.constexpr,
) -> None:
    """Writes the `live` rows of a float32 tile of [rows, lines]."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1] // (2 if ACTIVATION else 1)
    rows, live = rows.to(tl.int64)[:, None], live[:, None]
    if ACTIVATION and squares is not None:
        each = tl.arange(0, SUMS_BLOCK)[None, :]
        sums = tl.load(squares + rows * SUMS + each, live & (each < SUMS), 0.0)
        tile *= tl.rsqrt(_sum_in_pairs(sums) / INPUTS + eps)
    if bias is not None:
        tile += tl.load(bias + lines).to(tl.float32)[None, :]
    if ACTIVATION:
        eights = tl.reshape(tile, [ROWS, COLUMNS // 8, 2, 8])
        gates, values = tl.split(tl.permute(eights, [0, 1, 3, 2]))
        tile = tl.reshape(apply_activation(gates, ACTIVATION) * values, [ROWS, COLUMNS])
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    at, inside = rows * out_stride + columns, live & (columns < width)
    if residual is not None and gain is not None and weighted is not None and squares is not None:
        tile = tl.load(residual + at, inside, 0.0).to(tl.float32) + tile * scale
        tile = tl.where(inside, tile.to(out.dtype.element_ty).to(tl.float32), 0.0)
        tl.store(weighted + at, tile * tl.load(gain + columns, columns < width, 0.0), inside)
        tl.store(squares + rows * SUMS + tl.program_id(1), _sum_in_pairs(tile * tile), live)
    tl.store(out + at, tile, inside)
