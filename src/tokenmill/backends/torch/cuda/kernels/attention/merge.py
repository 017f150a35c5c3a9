"""The pieces of split tiles, and their merge, which is always in the order of their positions.

Where a tile has few rows, the last of its programs to finish merges it. Many rows would keep that
one program busy while the device is idle, so they are merged by a launch of their own.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.attention.division import (
    BASES,
    FIELDS,
    PARTS,
    PIECES,
    TAIL,
    Division,
    Launch,
    count_parts,
    find_part,
)
from tokenmill.backends.torch.cuda.kernels.attention.softmax import (
    NO_PEAK,
    State,
    empty_state,
    join,
    outputs_of,
)

_BAND = tl.constexpr(8)
"""The rows that are merged together."""
_AT_ONCE = tl.constexpr(8)
"""The pieces whose loads are in flight together."""


def merge(
    out: Tensor, scratch: Tensor, sinks: Tensor | None, division: Division, launch: Launch
) -> None:
    heads, batch = division.heads, division.batch
    _merge[(launch.most_parts * heads.kv_heads,)](
        *(out, scratch, sinks, division.plan, batch.span_offsets, len(batch.span_tables)),
        KV_HEADS=heads.kv_heads,
        GROUP=heads.group,
        DIM=heads.dim,
        DIMS=heads.lanes,
        TILE_ROWS=launch.tile.rows,
        SHORT=launch.is_short,
        num_warps=8 if heads.lanes > 128 else 4,
    )


@triton.jit
def head_rows(
    offset: tl.tensor,
    rows: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Where the rows of a span that starts at the token `offset` lie in [tokens * heads]."""
    return ((offset + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP


@triton.jit
def store_piece(places: tl.tensor, state: "State", live: tl.tensor) -> None:
    sums, peaks, totals = state
    tl.store(places[:, None] + tl.arange(0, sums.shape[1])[None, :], sums, live[:, None])
    tl.store(places + sums.shape[1], peaks, live)
    tl.store(places + sums.shape[1] + 1, totals, live)


@triton.jit
def piece_places(
    scratch: tl.tensor,
    rows: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """From its base on, a span has all its rows for the first piece, then for the second."""
    return scratch + (rows * KV_HEADS + kv_head) * (DIMS + TAIL)


@triton.jit
def is_last(counter: tl.tensor, parts: tl.tensor) -> bool:
    """Count this program as finished. If it is the last, it may read what the others stored.

    One thread performs the atomic. The barrier before puts every thread's stores ahead of its
    release, and the others get its result, and with it the acquire, through a barrier too.
    """
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1


@triton.jit
def merge_tile(
    buffers: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]",
    sinks: "tl.tensor | None",
    where: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    first_band: "tl.tensor | int",
    band_step: "tl.tensor | int",
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the outputs of some of a tile's bands of rows."""
    out, scratch, plan, span_offsets, num_spans = buffers
    span, tile, kv_head = where
    offset = tl.load(span_offsets + span)
    num_rows = (tl.load(span_offsets + span + 1) - offset) * GROUP
    pieces = tl.load(plan + PIECES * num_spans + span)
    base, dims = tl.load(plan + BASES * num_spans + span), tl.arange(0, DIMS)[None, :]
    bands = tl.cdiv(tl.minimum(num_rows - tile * ROWS, ROWS), _BAND)
    for band in range(first_band, bands, band_step):
        rows = tile * ROWS + band * _BAND + tl.arange(0, _BAND)
        state = empty_state(_BAND, DIMS)
        for first in range(0, pieces, _AT_ONCE):
            loaded: "tuple[State, ...]" = ()  # noqa: UP037 (Triton would evaluate it)
            for index in tl.static_range(_AT_ONCE):
                piece = first + index
                own = base + piece * num_rows + rows
                places = piece_places(scratch, own, kv_head, KV_HEADS, DIMS)
                live = rows < tl.where(piece < pieces, num_rows, 0)
                # Past L1, which does not see other multiprocessors' stores.
                sums = tl.load(places[:, None] + dims, live[:, None], 0.0, cache_modifier=".cg")
                peaks = tl.load(places + DIMS, live, NO_PEAK, cache_modifier=".cg")
                totals = tl.load(places + DIMS + 1, live, 0.0, cache_modifier=".cg")
                loaded += ((sums, peaks, totals),)
            for index in tl.static_range(_AT_ONCE):
                state = join(state, loaded[index])
        targets = out + head_rows(offset, rows, kv_head, KV_HEADS, GROUP)[:, None] * DIM + dims
        outputs = outputs_of(state, sinks, kv_head * GROUP + rows % GROUP)
        tl.store(targets, outputs, (rows < num_rows)[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["num_spans"])
def _merge(
    out: tl.tensor,
    scratch: tl.tensor,
    sinks: "tl.tensor | None",
    plan: tl.tensor,
    span_offsets: tl.tensor,
    num_spans: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """It has a program for each part, and those of a tile share out its rows."""
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    if not SHORT:
        plan += FIELDS * num_spans
    if item < count_parts(plan, num_spans):
        span, tile, part = find_part(plan, num_spans, item)
        parts = tl.load(plan + PARTS * num_spans + span)
        buffers, where = (out, scratch, plan, span_offsets, num_spans), (span, tile, kv_head)
        merge_tile(buffers, sinks, where, part, parts, KV_HEADS, GROUP, DIM, DIMS, TILE_ROWS)
