"""Paged attention for any mix of spans.

A program takes one KV head and a tile of rows, over all or part of its context: see `tiles.py` and
`division.py`.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cache import head_dim_of
from tokenmill.backends.torch.cuda.kernels.attention.division import (
    BASES,
    FIELDS,
    PARTS,
    Batch,
    Division,
    count_parts,
    find_part,
    segment_at,
    segment_start,
    span_extent,
)
from tokenmill.backends.torch.cuda.kernels.attention.merge import (
    head_rows,
    is_last,
    merge,
    merge_tile,
    piece_places,
    store_piece,
)
from tokenmill.backends.torch.cuda.kernels.attention.rotary import rotate_and_store
from tokenmill.backends.torch.cuda.kernels.attention.slots import count_spans, latent_cells
from tokenmill.backends.torch.cuda.kernels.attention.softmax import (
    empty_state,
    join,
    outputs_of,
    take_keys,
)
from tokenmill.backends.torch.cuda.kernels.attention.tiles import Heads
from tokenmill.backends.torch.cuda.kernels.grid import power_of_two
from tokenmill.backends.torch.opaque import opaque


@opaque("triton_attention", mutates=("out", "cache"), splits=True)
def attention(
    out: Tensor,
    cache: Tensor,
    qkv: Tensor,
    angles: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    epsilons: Sequence[float],
    sinks: Tensor | None,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    table_group: int,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    causal: bool,
    invariant: bool,
    begins: Tensor | None = None,
    ends: Tensor | None = None,
    ahead: int = 0,
    bias: Tensor | None = None,
) -> None:
    """Normalize and rotate, write to a pool of `PagedCache`, and attend.

    The write has a launch of its own, since a span may read what another of the same step writes.
    """
    batch = Batch(positions, span_offsets, span_tables, block_tables[table_group])
    division = Division(heads_of(out, cache, bias is not None), batch, invariant, window)
    # The queries wait in `out`, and a program replaces only those that no other one still reads.
    rotate_and_store(out, cache, qkv, batch, division, angles, query_gain, key_gain, epsilons)
    sight = begins, ends, ahead or None
    attend(out, cache, division, scale, soft_cap, causal, sinks, None, sight, bias)


def heads_of(queries: Tensor, cache: Tensor, has_bias: bool = False) -> Heads:
    kv_heads, dim = cache.shape[3], head_dim_of(cache)
    group = queries.shape[1] // (kv_heads * dim)
    return Heads(kv_heads, group, dim, queries.dtype, cache.dtype, has_bias=has_bias)


def attend(
    out: Tensor,
    cache: Tensor,
    division: Division,
    scale: float,
    soft_cap: float | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    rotary: Tensor | None = None,
    sight: tuple[Tensor | None, Tensor | None, int | None] = (None, None, None),
    bias: Tensor | None = None,
) -> None:
    """Replaces the queries in `out`. With their `rotary` parts, the cache holds latents.

    An earlier launch has written the division's plan. If attention is not causal, the queries see
    the division's context, or by default up to their span's end.
    """
    heads, batch = division.heads, division.batch
    rotary_dim = 0 if rotary is None else rotary.shape[2]
    for launch in filter(None, (division.short, division.long)):
        tile, scratch = launch.tile, division.scratch(launch)
        merges = not heads.is_latent and (launch.is_short or division.is_decoding)
        _attention[((launch.most_parts + launch.most_tiles) * heads.kv_heads,)](
            *(out, scratch, division.plan, cache[0], cache[1], *batch, batch.tables.stride(0)),
            *(len(batch.span_tables), launch.most_tiles),
            # Under `deterministic` it is not a constant, so that one kernel serves every step.
            int(merges) if merges or division.segment else None,
            *(scale, soft_cap, sinks, rotary, cache.stride(0) if rotary_dim else None, *sight),
            *(bias, None if bias is None else bias.shape[1] // 2),
            KV_HEADS=heads.kv_heads,
            GROUP=heads.group,
            DIM=heads.dim,
            DIMS=heads.lanes,
            STORED_DIM=head_dim_of(cache),
            ROTARY_DIM=rotary_dim,
            ROTARY_DIMS=max(power_of_two(rotary_dim), 16),
            CAUSAL=causal,
            WINDOW=division.window,
            CONTEXT=division.context,
            SEGMENT=division.segment,
            SHORT=launch.is_short,
            ROWS=tile.rows,
            TILE=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if launch.most_parts and not merges:
            merge(out, scratch, sinks, division, launch)


@triton.jit
def _sight(
    place: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]",
    begins: "tl.tensor | None",
    ends: "tl.tensor | None",
    ahead: "tl.tensor | None",
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    CONTEXT: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """What a tile's rows see, as `take_keys` takes it."""
    offset, length, origin, first_row = place
    tokens = (first_row + tl.arange(0, ROWS)) // GROUP
    low, high = span_extent(
        origin + first_row // GROUP, length - first_row // GROUP, WINDOW, CONTEXT
    )
    lows = origin + tokens - WINDOW + 1 if WINDOW else tl.full([ROWS], 0, tl.int32)
    highs, end = tl.full([ROWS], 0, tl.int32) + high, high
    if CAUSAL:
        highs = origin + tokens + 1
        high = tl.minimum(origin + (first_row + ROWS - 1) // GROUP + 1, end)
    if ahead is not None:
        highs, high = tl.minimum(highs + ahead, end), tl.minimum(high + ahead, end)
    if ends is not None:
        given = tl.minimum(tl.load(ends + offset + tokens, tokens < length, 0), end)
        highs, high = tl.maximum(highs, given), tl.maximum(high, tl.max(given, 0))
    if begins is not None:
        lows = tl.maximum(lows, tl.load(begins + offset + tokens, tokens < length, 0))
        low = tl.maximum(low, tl.load(begins + offset + first_row // GROUP))
    return lows, highs, low, high


@triton.jit
def _cut(
    low: tl.tensor, high: tl.tensor, part: tl.tensor, parts: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Where a part starts. The last one ends at or after `high`."""
    return (low // TILE + (tl.cdiv(high, TILE) - low // TILE) * part // parts) * TILE


@triton.jit(
    do_not_specialize=[
        "tables",
        "table_stride",
        "num_spans",
        "num_tiles",
        "merges",
        "ahead",
        "reach",
    ]
)
def _attention(
    out: tl.tensor,
    scratch: tl.tensor,
    plan: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    span_offsets: tl.tensor,
    span_tables: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_spans: tl.tensor,
    num_tiles: tl.tensor,
    merges: "tl.tensor | None",
    scale: tl.tensor,
    soft_cap: "tl.tensor | None",
    sinks: "tl.tensor | None",
    rotary: "tl.tensor | None",
    half_stride: "tl.tensor | None",
    begins: "tl.tensor | None",
    ends: "tl.tensor | None",
    ahead: "tl.tensor | None",
    bias: "tl.tensor | None",
    reach: "tl.tensor | None",
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    STORED_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    CONTEXT: tl.constexpr,
    SEGMENT: tl.constexpr,
    SHORT: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The parts of split tiles go first, as no work is larger. Whole tiles follow, then no work."""
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    counters = plan + 2 * FIELDS * num_spans
    if not SHORT:
        plan += FIELDS * num_spans
    index = item - count_parts(plan, num_spans)
    if index >= num_tiles:
        return
    is_split = index < 0
    if is_split:
        span, tile, part = find_part(plan, num_spans, item)
    elif SHORT:
        span, tile, part = index, index * 0, index * 0
    else:
        index = num_tiles - 1 - index  # late tiles see the most, so they go first
        span = count_spans(span_offsets, num_spans, index, GROUP, ROWS) - 1
        tile, part = index - span - tl.load(span_offsets + span) * GROUP // ROWS, index * 0
    offset, parts = tl.load(span_offsets + span), tl.load(plan + PARTS * num_spans + span)
    length = tl.load(span_offsets + span + 1) - offset
    table = tables + tl.load(span_tables + span).to(tl.int64) * table_stride
    base, num_rows = tl.load(plan + BASES * num_spans + span), length * GROUP
    if (parts < 1) | (is_split ^ (parts > 1)) | (tile * ROWS >= num_rows):
        return

    rows, dims = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    live, heads = rows < num_rows, head_rows(offset, rows, kv_head, KV_HEADS, GROUP)[:, None]
    queries = tl.load(out + heads * DIM + dims, live[:, None] & (dims < DIM), 0.0)
    if keys.dtype.element_ty == tl.int8 and queries.dtype == tl.float16:
        # A small weight times a small scale would vanish in float16.
        queries = queries.to(tl.float32).to(tl.bfloat16)
    origin = tl.load(positions + offset)
    place = offset, length, origin, tile * ROWS
    sight = _sight(place, begins, ends, ahead, GROUP, CAUSAL, WINDOW, CONTEXT, ROWS)
    STORED_HEADS: tl.constexpr = 1 if ROTARY_DIM else KV_HEADS
    memory = keys, values, table, kv_head % STORED_HEADS
    if rotary is not None and half_stride is not None:
        extra = tl.arange(0, ROTARY_DIMS)[None, :]
        exists = extra < ROTARY_DIM
        turned = tl.load(rotary + heads * ROTARY_DIM + extra, live[:, None] & exists, 0.0)
        cells = latent_cells(DIM + extra, half_stride, STORED_DIM)
        turned = turned.to(tl.float32).to(queries.dtype)
        latent = turned, cells, exists, latent_cells(dims, half_stride, STORED_DIM)
    else:
        latent = None
    if bias is not None and reach is not None:
        middles = bias + (kv_head * GROUP + rows % GROUP) * (2 * reach + 1) + reach
        terms = middles[:, None], (origin + rows // GROUP)[:, None], reach
    else:
        terms = None

    # Tiles of keys lie at fixed positions. One that a row does not see changes none of its bits.
    start, stop = sight[2] // TILE * TILE, sight[3]
    low, high = span_extent(origin, length, WINDOW, CONTEXT)
    state = empty_state(ROWS, DIMS)
    if SEGMENT:
        first, last = segment_at(start, SEGMENT), segment_at(stop - 1, SEGMENT) + 1
        if is_split:  # The merge reads all the span's segments, even those that this tile skips.
            first = segment_at(_cut(low, high, part, parts, TILE), SEGMENT)
            last = segment_at(_cut(low, high, part + 1, parts, TILE), SEGMENT)
            last = tl.where(part + 1 < parts, last, segment_at(high - 1, SEGMENT) + 1)
        for step in range(last - first):
            segment = first + step
            bounds = (
                tl.maximum(start, segment_start(segment, SEGMENT) // TILE * TILE),
                tl.minimum(stop, segment_start(segment + 1, SEGMENT)),
            )
            # Two loops over keys might round differently, so there is no faster one without masks.
            piece = take_keys(
                empty_state(ROWS, DIMS),
                queries,
                sight,
                memory,
                latent,
                terms,
                bounds,
                scale,
                soft_cap,
                STORED_HEADS,
                STORED_DIM,
                DIM,
                TILE,
                1,
            )
            if is_split:
                own = base + (segment - segment_at(low, SEGMENT)) * num_rows + rows
                store_piece(piece_places(scratch, own, kv_head, KV_HEADS, DIMS), piece, live)
            else:
                state = join(state, piece)
    else:
        start = tl.maximum(start, _cut(low, high, part, parts, TILE))
        stop = tl.minimum(stop, _cut(low, high, part + 1, parts, TILE))
        if not SHORT and not WINDOW and begins is None and rotary is None:
            seen_by_all = tl.minimum(origin + tile * ROWS // GROUP + 1, stop) if CAUSAL else stop
            edge = tl.maximum(seen_by_all // TILE * TILE, start)
            state = take_keys(
                state,
                queries,
                sight,
                memory,
                None,
                terms,
                (start, edge),
                scale,
                soft_cap,
                STORED_HEADS,
                STORED_DIM,
                DIM,
                TILE,
                0,
            )
            start = edge
        state = take_keys(
            state,
            queries,
            sight,
            memory,
            latent,
            terms,
            (start, stop),
            scale,
            soft_cap,
            STORED_HEADS,
            STORED_DIM,
            DIM,
            TILE,
            1,
        )
        if is_split:
            own = base + part * num_rows + rows
            store_piece(piece_places(scratch, own, kv_head, KV_HEADS, DIMS), state, live)

    if ~is_split:
        outputs = outputs_of(state, sinks, kv_head * GROUP + rows % GROUP)
        tl.store(out + heads * DIM + dims, outputs, live[:, None] & (dims < DIM))
    elif merges is not None:  # noqa: SIM102 (this test is the compiler's, the next the device's)
        if merges > 0:  # noqa: SIM102 (`and` would count the program either way)
            if is_last(counters + (item - part) * KV_HEADS + kv_head, parts):
                buffers = out, scratch, plan, span_offsets, num_spans
                where = span, tile, kv_head
                merge_tile(buffers, sinks, where, 0, 1, KV_HEADS, GROUP, DIM, DIMS, ROWS)
