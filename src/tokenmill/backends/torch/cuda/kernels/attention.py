"""Paged attention for any mix of spans.

A program takes one KV head and a tile of rows; a row is a token and one of the query heads that
share that KV head. A short span fits one small tile, and is split over its context when there are
too few spans to fill the device. A long span is cut into large tiles.

Over latents, groups of heads stand in for KV heads, and all read the same cache.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.activation import tanh
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.cuda.kernels.rotary import PAGE, count_spans, rotate_and_store
from tokenmill.backends.torch.opaque import opaque

_ENOUGH_PROGRAMS = 512
_MOST_PARTS = 32
_WIDE_ROWS = 32
"""A tile's sums of 512 numbers a row must fit in registers."""
MOST_PARTS = tl.constexpr(_MOST_PARTS)
LOG2_E = tl.constexpr(math.log2(math.e))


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

    Padding is empty spans at the end, and tokens after them. A batch with as many spans as tokens
    must have no span of several tokens.
    """
    batch = (positions, span_offsets, span_tables, block_tables[table_group])
    # The queries wait in `out`, and a program replaces only those that no other one reads.
    rotate_and_store(out, cache[0], cache[1], qkv, angles, query_gain, key_gain, epsilons, *batch)
    sight = begins, ends, ahead or None
    attend(out, cache, batch, scale, invariant, window, soft_cap, causal, sinks, None, sight, bias)


def attend(
    out: Tensor,
    cache: Tensor,
    batch: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    invariant: bool,
    window: int | None = None,
    soft_cap: float | None = None,
    causal: bool = True,
    sinks: Tensor | None = None,
    rotary: Tensor | None = None,
    sight: tuple[Tensor | None, Tensor | None, int | None] = (None, None, None),
    bias: Tensor | None = None,
    context: int = 0,
) -> None:
    """Replaces the queries in `out`. With their `rotary` parts, the cache holds latents.

    If attention is not causal, they see `context` positions, or by default up to their span's end.
    """
    _, span_offsets, span_tables, tables = batch
    kv_heads, dim = cache.shape[3:]
    tokens, spans, heads = out.shape[0], span_tables.shape[0], out.shape[1] // dim
    half, rotary_dim, small_tile = 0, 0, 32
    if rotary is not None:
        # In float32, more rows would not fit the shared memory of smaller GPUs.
        small_tile = 16 if out.itemsize == 4 else _WIDE_ROWS
        half, (_, heads, rotary_dim) = dim, rotary.shape
        kv_heads = next(n for n in range(ceil_div(heads, small_tile), heads + 1) if not heads % n)
        dim = out.shape[1] // heads
    group, dims, decoding = heads // kv_heads, max(power_of_two(dim), 16), tokens == spans
    short_rows = 0 if invariant else max(power_of_two(group), 16 if decoding else small_tile)
    budget = ceil_div(_ENOUGH_PROGRAMS, kv_heads)
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "DIMS": dims}
    shape |= {"SHORT_ROWS": short_rows, "BUDGET": budget, "DECODING": decoding and not invariant}
    row_bytes = dims * out.itemsize

    def launch(items: int, partials: Tensor | None, rows: int, warps: int) -> None:
        _attention[(items, kv_heads)](
            *(out, partials, cache[0], cache[1], *batch, tables.stride(0), spans),
            *(scale, window, soft_cap, sinks, rotary, cache.stride(0) if half else None),
            *sight,
            *(bias, None if bias is None else bias.shape[1] // 2),
            **shape,
            HALF=half,
            ROTARY_DIM=rotary_dim,
            ROTARY_DIMS=max(power_of_two(rotary_dim), 16),
            CAUSAL=causal,
            CONTEXT=context,
            ROWS=rows,
            TILE=16 if out.itemsize == 4 else min(max(16384 // row_bytes, 16), 64),
            num_warps=warps,
            # The stages are shared out between the load of a table and those that depend on it.
            num_stages=1 if out.itemsize == 4 else 5 if row_bytes <= 256 else 3,
        )

    if short_rows:
        split_items = min(budget, spans * _MOST_PARTS)
        size = split_items * kv_heads * short_rows * (dims + 4)
        partials = out.new_empty(size, dtype=torch.float32)
        launch(max(spans, split_items), partials, short_rows, 4 if row_bytes <= 256 else 8)
        if budget >= 2 * (spans if decoding else 1):
            _merge[(min(spans, budget // 2), heads)](out, partials, span_offsets, spans, **shape)
    if invariant or not decoding:
        if out.itemsize == 4:
            rows, warps = 16, 8
        elif half or dims >= 512:
            rows, warps = _WIDE_ROWS, 8
        elif invariant or row_bytes > 256 or bias is not None:  # Its terms are staged too.
            rows, warps = 64, 4 if row_bytes <= 256 else 8
        else:
            rows, warps = 128, 8
        launch(tokens * group // rows + spans, None, rows, warps)


@triton.jit
def _count_parts(
    span_offsets: tl.tensor, num_spans: tl.tensor, BUDGET: tl.constexpr, DECODING: tl.constexpr
) -> tl.tensor:
    """Into how many parts each short span is split."""
    if DECODING:
        live = num_spans
    else:  # a graph's spans may be mostly padding
        live = count_spans(span_offsets, num_spans, tl.load(span_offsets + num_spans) - 1, 1, 0)
    return tl.minimum(tl.maximum(BUDGET // tl.maximum(live, 1), 1), MOST_PARTS)


@triton.jit
def latent_cells(dims: tl.tensor, half_stride: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Where some of a token's numbers lie, from the first: `HALF` among keys, then among values."""
    return (dims // HALF).to(tl.int64) * half_stride + dims % HALF


@triton.jit
def _attend(
    state: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    queries: tl.tensor,
    sight: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]",
    memory: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    rotary: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor] | None",
    bias: "tuple[tl.tensor, tl.tensor, tl.tensor] | None",
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    soft_cap: "tl.tensor | None",
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the positions from `start` to `stop` into a running softmax, in base 2.

    Each row sees from `lows` to before `highs`, and no row sees outside `low` to `high`. What lies
    there is not even loaded, as it may be a NaN, which a weight of zero would not hide.

    Over latents, `rotary` is the rotary queries, where their keys lie in a token's row, which of
    their dimensions exist, and where the latent lies.

    `bias` is where each row's term for its own position lies, that position, and the reach.
    """
    sums, peaks, totals = state
    lows, highs, low, high = sight
    keys, values, table = memory
    dims = tl.arange(0, queries.shape[1])[None, :]
    # In a loop from `start`, Triton 3.9 loses track of alignment, and loads one number at a time.
    for index in range(tl.cdiv(stop - start, TILE)):
        at = start + index * TILE + tl.arange(0, TILE)
        if MASKED:
            live = (at >= low) & (at < high)
            blocks, inside = tl.load(table + at // PAGE, live, 0), live[:, None] & (dims < DIM)
        else:
            blocks, inside = tl.load(table + at // PAGE), dims < DIM
        slots = (blocks.to(tl.int64) * PAGE + at % PAGE) * STRIDE
        places = slots[:, None] + (dims if rotary is None else rotary[3])
        key = tl.load(keys + places, inside, 0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if rotary is not None:  # no caller leaves out the mask
            turned = tl.load(keys + slots[:, None] + rotary[1], live[:, None] & rotary[2], 0.0)
            scores = tl.dot(rotary[0], tl.trans(turned), scores, input_precision="ieee")
        if soft_cap is not None:
            scores = tanh(scores * (scale / soft_cap)) * (soft_cap * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if bias is not None:
            offsets = tl.minimum(tl.maximum(at[None, :] - bias[1], -bias[2]), bias[2])
            scores += tl.load(bias[0] + offsets) * LOG2_E
        if MASKED:
            seen = (at[None, :] >= lows[:, None]) & (at[None, :] < highs[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peaks, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peaks - higher)
        value = tl.load(values + places, inside, 0.0) if rotary is None else key
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
        peaks, totals = higher, totals * decay + tl.sum(weights, 1)
    return sums, peaks, totals


@triton.jit(do_not_specialize=["tables", "table_stride", "num_spans", "window", "ahead", "reach"])
def _attention(
    out: tl.tensor,
    partials: "tl.tensor | None",
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    span_offsets: tl.tensor,
    span_tables: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_spans: tl.tensor,
    scale: tl.tensor,
    window: "tl.tensor | None",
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
    SHORT_ROWS: tl.constexpr,
    BUDGET: tl.constexpr,
    DECODING: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
    CAUSAL: tl.constexpr,
    CONTEXT: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With `partials` it takes the spans of at most `SHORT_ROWS` rows; without, the rest."""
    item, kv_head = tl.program_id(0), tl.program_id(1)
    if partials is not None:
        parts = _count_parts(span_offsets, num_spans, BUDGET, DECODING)
        span = item // parts
    else:
        item = tl.num_programs(0) - 1 - item  # late tiles see the most, so they go first
        span = count_spans(span_offsets, num_spans, item, GROUP, ROWS) - 1
    if span >= num_spans:
        return
    offset = tl.load(span_offsets + span)
    length = tl.load(span_offsets + span + 1) - offset
    table = tables + tl.load(span_tables + span).to(tl.int64) * table_stride
    if partials is not None:
        first_row, mine = tl.full([], 0, tl.int32), length * GROUP <= SHORT_ROWS
    else:
        first_row, mine = (item - span - offset * GROUP // ROWS) * ROWS, length * GROUP > SHORT_ROWS
    if ~mine | (first_row >= length * GROUP):
        return

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    live = rows < length * GROUP
    heads = ((offset + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    targets, inside = out + heads[:, None] * DIM + dims, live[:, None] & (dims < DIM)
    queries = tl.load(targets, inside, 0.0)

    origin = tl.load(positions + offset)
    own, earliest = origin + rows // GROUP, origin + first_row // GROUP
    if CAUSAL:
        high = origin + tl.minimum((first_row + ROWS - 1) // GROUP + 1, length)
        highs, seen_by_all = own + 1, earliest + 1
    else:
        high = tl.full([], CONTEXT, tl.int32) if CONTEXT else origin + length
        highs, seen_by_all = tl.full([ROWS], 0, tl.int32) + high, high
    if window is not None:
        lows, low = own - window + 1, tl.maximum(earliest - window + 1, 0)
    else:
        lows, low = tl.full([ROWS], 0, tl.int32), tl.full([], 0, tl.int32)
    if ahead is not None:
        highs, high = (
            tl.minimum(highs + ahead, origin + length),
            tl.minimum(high + ahead, origin + length),
        )
    if ends is not None:
        given = tl.minimum(tl.load(ends + offset + rows // GROUP, live, 0), origin + length)
        highs, high = tl.maximum(highs, given), tl.maximum(high, tl.max(given, 0))
    if begins is not None:
        lows = tl.maximum(lows, tl.load(begins + offset + rows // GROUP, live, 0))
        low = tl.maximum(low, tl.load(begins + offset + first_row // GROUP))
    # Tiles lie at fixed positions, and one that a row does not see changes none of its bits.
    start, stop = low // TILE * TILE, high
    if partials is not None:
        share = tl.cdiv(tl.cdiv(stop - start, TILE), parts) * TILE
        start += item % parts * share
        stop = tl.minimum(stop, start + share)

    state = (
        tl.full([ROWS, DIMS], 0, tl.float32),
        tl.full([ROWS], -1e30, tl.float32),
        tl.full([ROWS], 0, tl.float32),
    )
    if sinks is not None:  # a sink is the first term of a softmax, so only the first part has it
        scores, weights = tl.load(sinks + kv_head * GROUP + rows % GROUP) * LOG2_E, state[2] + 1
        if partials is not None:
            scores = tl.where(item % parts == 0, scores, state[1])
            weights = tl.where(item % parts == 0, weights, state[2])
        state = state[0], scores, weights
    sight = lows, highs, low, high
    STRIDE: tl.constexpr = HALF if HALF else KV_HEADS * DIM
    if rotary is not None and half_stride is not None:
        extra = tl.arange(0, ROTARY_DIMS)[None, :]
        exists, memory = extra < ROTARY_DIM, (keys, keys, table)
        turned = tl.load(rotary + heads[:, None] * ROTARY_DIM + extra, live[:, None] & exists, 0.0)
        cells = latent_cells(DIM + extra, half_stride, HALF)
        latent = turned, cells, exists, latent_cells(dims, half_stride, HALF)
    else:
        memory, latent = (keys + kv_head * DIM, values + kv_head * DIM, table), None
    if bias is not None and reach is not None:
        middles = bias + (kv_head * GROUP + rows % GROUP) * (2 * reach + 1) + reach
        terms = middles[:, None], own[:, None], reach
    else:
        terms = None
    # Two loops may round differently, so the invariant form (with no short spans) keeps to one.
    if partials is None and window is None and begins is None and rotary is None and SHORT_ROWS > 0:
        edge = seen_by_all // TILE * TILE
        state = _attend(
            state,
            queries,
            sight,
            memory,
            None,
            terms,
            start,
            edge,
            scale,
            soft_cap,
            STRIDE,
            DIM,
            TILE,
            0,
        )
        start = edge
    sums, peaks, totals = _attend(
        state,
        queries,
        sight,
        memory,
        latent,
        terms,
        start,
        stop,
        scale,
        soft_cap,
        STRIDE,
        DIM,
        TILE,
        1,
    )
    totals = tl.where(totals > 0, totals, 1.0)
    sums /= totals[:, None]
    if partials is not None:  # noqa: SIM102 (this test is the compiler's, the next the device's)
        if parts > 1:
            places = partials + ((item * KV_HEADS + kv_head) * ROWS + rows) * (DIMS + 4)
            tl.store(places[:, None] + dims, sums, live[:, None])
            tl.store(places + DIMS, peaks + tl.log2(totals), live)
            return
    tl.store(targets, sums, inside)


@triton.jit(do_not_specialize=["num_spans"])
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    span_offsets: tl.tensor,
    num_spans: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    BUDGET: tl.constexpr,
    DECODING: tl.constexpr,
) -> None:
    """A part of a row is its `DIMS` outputs, then the logarithm of their weight."""
    span, head = tl.program_id(0), tl.program_id(1)
    offset = tl.load(span_offsets + span)
    length = tl.load(span_offsets + span + 1) - offset
    parts = _count_parts(span_offsets, num_spans, BUDGET, DECODING)
    if (parts < 2) | (length * GROUP > SHORT_ROWS):
        return
    each, dims = tl.arange(0, MOST_PARTS), tl.arange(0, DIMS)
    rows = ((span * parts + each) * KV_HEADS + head // GROUP) * SHORT_ROWS + head % GROUP
    for token in range(length):
        places = partials + (rows + token * GROUP) * (DIMS + 4)
        sums = tl.load(places[:, None] + dims[None, :], (each < parts)[:, None], 0.0)
        logs = tl.load(places + DIMS, each < parts, -float("inf"))
        weights = tl.exp2(logs - tl.max(logs, 0))
        merged = tl.sum(sums * weights[:, None], 0) / tl.sum(weights, 0)
        target = out + ((offset + token).to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM
        tl.store(target + dims, merged, dims < DIM)
