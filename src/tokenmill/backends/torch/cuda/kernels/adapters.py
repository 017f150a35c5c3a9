"""Each row's LoRA delta, from the slot that it names. Tiles are fixed, so it is batch-invariant."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.opaque import opaque

_ROWS = 16


@opaque("triton_add_delta", mutates=("y",))
def add_delta(y: Tensor, x: Tensor, slots: Tensor, down: Tensor, up: Tensor, start: int) -> None:
    """Add `x @ down[slot].T @ up[slot]` to the columns of `y` from `start` on."""
    (rows, inputs), (count, rank, outputs) = x.shape, up.shape
    # The first matmul has few outputs, so it is split over its inputs.
    parts = min(ceil_div(inputs, 512), 8)
    ranks = min(max(power_of_two(rank), 16), 64)
    depth, width = (128, 128) if x.itemsize == 2 else (32, 64)
    low = x.new_empty(rows, parts, rank, dtype=torch.float32)
    shape = {"RANK": rank, "PARTS": parts, "ROWS": _ROWS, "RANKS": ranks}
    _shrink[(ceil_div(rows, _ROWS), count, parts * ceil_div(rank, ranks))](
        low, x, slots, down, rows, inputs, **shape, DEPTH=depth
    )
    _expand[(ceil_div(rows, _ROWS), ceil_div(outputs, width))](
        y, low, slots, up, rows, outputs, y.shape[1], start, **shape, WIDTH=width, num_stages=1
    )


@triton.jit(do_not_specialize=["num_rows"])
def _shrink(
    low: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    down: tl.tensor,
    num_rows: tl.tensor,
    inputs: tl.tensor,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot, part = tl.program_id(1), tl.program_id(2) % PARTS
    mine = tl.where(tl.load(slots + rows, rows < num_rows, -1) == slot, 1, 0)
    if tl.max(mine, 0) < 1:
        return
    live, ranks = mine[:, None] > 0, (tl.program_id(2) // PARTS * RANKS + tl.arange(0, RANKS))
    lines = down + (slot.to(tl.int64) * RANK + ranks)[:, None] * inputs
    steps, total = tl.cdiv(inputs, DEPTH), tl.full([ROWS, RANKS], 0, tl.float32)
    for step in range(steps * part // PARTS, steps * (part + 1) // PARTS):
        depths = (step * DEPTH + tl.arange(0, DEPTH))[None, :]
        left = tl.load(x + rows[:, None] * inputs + depths, live & (depths < inputs), 0.0)
        right = tl.load(lines + depths, (ranks < RANK)[:, None] & (depths < inputs), 0.0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    targets = low + (rows[:, None] * PARTS + part) * RANK + ranks[None, :]
    tl.store(targets, total, live & (ranks < RANK)[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def _expand(
    y: tl.tensor,
    low: tl.tensor,
    slots: tl.tensor,
    up: tl.tensor,
    num_rows: tl.tensor,
    outputs: tl.tensor,
    y_stride: tl.tensor,
    start: tl.tensor,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    owners = tl.load(slots + rows, rows < num_rows, -1)
    highest = tl.max(owners, 0)
    if highest < 0:
        return
    columns = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    live = (owners >= 0)[:, None]
    targets = y + rows[:, None] * y_stride + start + columns
    total = tl.load(targets, live & (columns < outputs), 0.0).to(tl.float32)
    for first in range(0, RANK, RANKS):
        ranks = first + tl.arange(0, RANKS)
        narrow = tl.full([ROWS, RANKS], 0, tl.float32)
        for part in tl.static_range(PARTS):
            sources = low + (rows[:, None] * PARTS + part) * RANK + ranks[None, :]
            narrow += tl.load(sources, live & (ranks < RANK)[None, :], 0.0)
        slot = highest
        while slot >= 0:  # over the slots that occur in this tile
            lines = up + (slot.to(tl.int64) * RANK + ranks)[:, None] * outputs
            right = tl.load(lines + columns, (ranks < RANK)[:, None] & (columns < outputs), 0.0)
            delta = tl.dot(narrow.to(right.dtype), right, input_precision="ieee")
            total += tl.where(owners[:, None] == slot, delta, 0.0)
            slot = tl.max(tl.where(owners < slot, owners, -1), 0)
    tl.store(targets, total, live & (columns < outputs))
