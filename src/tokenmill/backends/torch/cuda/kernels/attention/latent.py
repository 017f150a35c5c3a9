"""Around latent attention: each head's own matmuls, and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cache import head_dim_of
from tokenmill.backends.torch.cuda.kernels.attention.division import (
    Batch,
    Constants,
    Division,
    write_plan,
)
from tokenmill.backends.torch.cuda.kernels.attention.paged import attend
from tokenmill.backends.torch.cuda.kernels.attention.rotary import rotated
from tokenmill.backends.torch.cuda.kernels.attention.slots import (
    PAGE,
    count_spans,
    latent_cells,
    scales_of,
    slot_offsets,
    store_rows,
)
from tokenmill.backends.torch.cuda.kernels.attention.tiles import Heads, latent_rows
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.opaque import opaque

_ROWS, _COLUMNS = 32, 64
"""The tile of a head's matmul. It is fixed, so the matmul is batch-invariant."""


@opaque("triton_multiply_heads", mutates=("out",))
def multiply_heads(
    out: Tensor, x: Tensor, slots: Tensor, weights: Tensor, down: Tensor | None, up: Tensor | None
) -> None:
    """As `multiply_heads` in `backends/torch/latent_attention.py`."""

    def launch(y: Tensor, given: Tensor, stack: Tensor, by: Tensor | None, adds: bool) -> None:
        count, heads, outputs, inputs = stack.shape
        _multiply_heads[(ceil_div(len(y), _ROWS), heads, ceil_div(outputs, _COLUMNS))](
            *(y, given, stack, by, len(y), count),
            HEADS=heads,
            PART=given.shape[1] // heads,
            OUTPUTS=outputs,
            INPUTS=inputs,
            TRANSPOSED=not stack.is_contiguous(),
            ADDS=adds,
            ROWS=_ROWS,
            COLUMNS=_COLUMNS,
            DEPTH=64 if x.itemsize == 2 else 16,
        )

    launch(out, x, weights[None], None, adds=False)
    if down is not None and up is not None:
        low = x.new_empty((len(x), down.shape[1] * down.shape[2]))
        launch(low, x, down, slots, adds=False)
        launch(out, low, up.mT, slots, adds=True)


@opaque("triton_attend_latents", mutates=("mixed", "cache"), splits=True)
def attend_latents(
    mixed: Tensor,
    cache: Tensor,
    queries: Tensor,
    latents: Tensor,
    angles: Tensor,
    gain: Tensor,
    eps: float,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
    scale: float,
    invariant: bool,
) -> None:
    """As `attend_latents` there."""
    batch = Batch(positions, span_offsets, span_tables, block_tables[group])
    tokens, dim, pairs = len(mixed), len(gain), angles.shape[1] // 2
    heads = mixed.shape[1] // dim
    rotary = mixed.new_empty((tokens, heads, 2 * pairs))
    fewest = ceil_div(heads, latent_rows(mixed.dtype))
    groups = next(count for count in range(fewest, heads + 1) if not heads % count)
    shape = Heads(groups, heads // groups, dim, mixed.dtype, cache.dtype, is_latent=True)
    division = Division(shape, batch, invariant)
    _store_latents[(1 + tokens,)](
        *(rotary, cache, cache.stride(0), queries, latents, angles, gain, eps),
        *(*batch, block_tables.stride(1), len(span_tables), division.plan),
        DIVISION=division.constants,
        HEADS=heads,
        QUERY_DIM=queries.shape[1] // heads,
        DIM=dim,
        PAIRS=pairs,
        HALF=head_dim_of(cache),
        HEAD_LANES=power_of_two(heads),
        DIMS=power_of_two(dim),
        ROTARY_DIMS=power_of_two(2 * pairs),
    )
    attend(mixed, cache, division, scale, rotary=rotary)


@triton.jit(do_not_specialize=["num_rows", "count"])
def _multiply_heads(
    out: tl.tensor,
    x: tl.tensor,
    stack: tl.tensor,
    slots: "tl.tensor | None",
    num_rows: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    PART: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row takes the matrices of its slot, or without `slots` the only ones."""
    rows, head = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    owners = tl.where(rows < num_rows, 0, -1)
    if slots is not None:
        owners = tl.load(slots + rows, rows < num_rows, -1)
    parts, total = rows[:, None] * HEADS + head, tl.full([ROWS, COLUMNS], 0, tl.float32)
    for slot in range(count):
        if tl.max(tl.where(owners == slot, 1, 0), 0) > 0:
            matrix = stack + (slot * HEADS + head).to(tl.int64) * (OUTPUTS * INPUTS)
            for step in range((INPUTS + DEPTH - 1) // DEPTH):
                depths = step * DEPTH + tl.arange(0, DEPTH)
                across, down = depths[None, :], depths[:, None]
                live = (across < INPUTS) & (owners[:, None] == slot)
                left = tl.load(x + parts * PART + across, live, 0.0)
                cells = down * OUTPUTS + columns if TRANSPOSED else columns * INPUTS + down
                right = tl.load(matrix + cells, (down < INPUTS) & (columns < OUTPUTS), 0.0)
                total = tl.dot(left, right, total, input_precision="ieee")
    targets = out + parts * OUTPUTS + columns
    inside = (rows[:, None] < num_rows) & (columns < OUTPUTS)
    if ADDS:
        total += tl.load(targets, inside, 0.0).to(tl.float32)
    tl.store(targets, total, inside)


@triton.jit(do_not_specialize=["tables", "table_stride", "num_spans"])
def _store_latents(
    rotary: tl.tensor,
    cache: tl.tensor,
    half_stride: tl.tensor,
    queries: tl.tensor,
    latents: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    span_offsets: tl.tensor,
    span_tables: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_spans: tl.tensor,
    plan: tl.tensor,
    DIVISION: Constants,
    HEADS: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    DIMS: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
) -> None:
    """Also rotates the ends of a token's queries into `rotary`, and writes the plan."""
    token = tl.program_id(0).to(tl.int64) - 1
    if token < 0:
        write_plan(plan, (positions, span_offsets, num_spans), DIVISION)
        return
    span = count_spans(span_offsets, num_spans, token, 1, 0) - 1
    if token >= tl.load(span_offsets + num_spans):
        return
    ROTARY_DIM: tl.constexpr = 2 * PAIRS
    extra, heads = tl.arange(0, ROTARY_DIMS)[None, :], tl.arange(0, HEAD_LANES)[:, None]
    live, rows = heads < HEADS, token * HEADS + heads
    ends = queries + (rows + 1) * QUERY_DIM - ROTARY_DIM
    turned = rotated(ends, live, angles, token, None, eps, ROTARY_DIM, PAIRS, 0, ROTARY_DIMS)
    tl.store(rotary + rows * ROTARY_DIM + extra, turned, live & (extra < ROTARY_DIM))

    position, head = tl.load(positions + token), tl.full([1, 1], 0, tl.int32)
    table = tables + tl.load(span_tables + span).to(tl.int64) * table_stride
    block, source = tl.load(table + position // PAGE), latents + token * (DIM + ROTARY_DIM) + head
    row, one = cache + slot_offsets(cache, block, position, head, 1, HALF), head < 1
    dims = tl.arange(0, DIMS)[None, :]
    latent = rotated(source, one, None, token, gain, eps, DIM, 0, 0, DIMS)
    key = rotated(source + DIM, one, angles, token, None, eps, ROTARY_DIM, PAIRS, 0, ROTARY_DIMS)
    scale = scales_of(cache, block, position, head, 1, HALF)
    store_rows(row + latent_cells(dims, half_stride, HALF), scale, latent, one, dims < DIM)
    scale = scales_of(cache + half_stride, block, position, head, 1, HALF)
    cells = latent_cells(DIM + extra, half_stride, HALF)
    store_rows(row + cells, scale, key, one, extra < ROTARY_DIM)
