"""Divides attention's work into equal shares, on the device, so that one graph serves any mix.

A tile of rows is one program's work unless it sees two shares or more. Then its context is split
into parts, each with a program, which leave their results in scratch memory as pieces to be merged.
A part is one piece, except under `deterministic`. There a piece is a segment, whose ends are fixed
positions, and a part is a run of segments.

One program writes the plan, within the launch that fills the cache. For the short spans and then
for the long ones, it has a row for each field below, with a column for each span. The counters of
`merge.py` follow.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.attention import tiles
from tokenmill.backends.torch.cuda.kernels.attention.slots import count_spans
from tokenmill.backends.torch.cuda.kernels.attention.tiles import Heads, Tile
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div
from tokenmill.backends.torch.cuda.tuning.tiles import specs_of
from tokenmill.config.sections import BLOCK_SIZE

if TYPE_CHECKING:
    Constants = tuple[int, ...]
else:
    Constants = tl.constexpr

ENDS = tl.constexpr(0)
"""A running total of the parts of split tiles, this span's included."""
PARTS = tl.constexpr(1)
"""How many parts each of its tiles has. 0 for padding, and for a span of the other launch."""
PIECES = tl.constexpr(2)
"""How many pieces each of its rows has, if it is split."""
BASES = tl.constexpr(3)
"""Its first row in scratch memory."""
_FIELDS = 4
FIELDS = tl.constexpr(_FIELDS)

_TAIL = 4
TAIL = tl.constexpr(_TAIL)
"""The numbers after the sums in a row of scratch memory: their peak, their total, and padding."""

_LEAST_PART = 256
"""In positions. A shorter one would save less than its merge costs."""
_SEGMENT_BYTES = 128 << 20
"""The scratch memory under `deterministic`. A span whose segments do not fit stays whole."""
_GROWING = -1
"""As a `SEGMENT`, it gives segments of 256 positions, then 320, 384 and so on. So both their size
and their number grow as the root of the context."""
_WIDEST_EVEN_WINDOW, _EVEN_SEGMENT = 8192, 512
"""Grown segments would no longer split a window, so its segments keep one size."""


class Batch(NamedTuple):
    positions: Tensor
    span_offsets: Tensor
    span_tables: Tensor
    tables: Tensor


class Launch(NamedTuple):
    """The attention of a step's short spans, or of its long ones. Counts are for one KV head."""

    tile: Tile
    is_short: bool
    shares: int
    least_part: int
    most_tiles: int
    most_parts: int
    """A bound on the parts of all split tiles together."""
    scratch_rows: int


class Division:
    """What the shapes of a step say about one layer's work.

    Padding is empty spans at the end, and tokens after them. A batch with as many spans as tokens
    must have no span of several tokens.
    """

    def __init__(
        self,
        heads: Heads,
        batch: Batch,
        invariant: bool,
        window: int | None = None,
        context: int = 0,
    ) -> None:
        """With a `context`, every token sees that many positions."""
        self.heads, self.batch, self.window, self.context = heads, batch, window or 0, context
        tokens, spans, place = len(batch.positions), len(batch.span_tables), batch.tables.device
        self.is_decoding = tokens == spans
        self.segment = 0
        """The size of the segments, or `_GROWING`. 0 if there are none."""
        if invariant:
            self.segment = _EVEN_SEGMENT if 0 < self.window <= _WIDEST_EVEN_WINDOW else _GROWING
        self._room = _SEGMENT_BYTES // (4 * heads.kv_heads * (heads.lanes + _TAIL))
        self.short = self.long = None
        if not invariant:
            seam = tiles.DECODING if self.is_decoding else tiles.SHORT
            self.short = self._launch(seam.choose(place, heads, tokens, False), True)
        if invariant or not self.is_decoding:
            self.long = self._launch(tiles.LONG.choose(place, heads, tokens, invariant), False)
        # The long spans' launch has no counters unless it is the only one.
        self._counters = next(filter(None, (self.short, self.long))).shares * heads.kv_heads
        size = 2 * _FIELDS * spans + self._counters
        self.plan = torch.empty(size, dtype=torch.int32, device=place)

    @property
    def constants(self) -> tuple[int, ...]:
        """For `write_plan`."""
        layer = self.heads.group, self.window, self.context, self.segment, self._room
        short, long = (
            (each.tile.rows, each.shares, each.least_part) if each else (0, 0, 0)
            for each in (self.short, self.long)
        )
        return *layer, self._counters, *short, *long

    def scratch(self, launch: Launch) -> Tensor:
        size = max(launch.scratch_rows, 1) * self.heads.kv_heads * (self.heads.lanes + _TAIL)
        return self.plan.new_empty(size, dtype=torch.float32)

    def _launch(self, tile: Tile, is_short: bool) -> Launch:
        heads, batch = self.heads, self.batch
        tokens, spans = len(batch.positions), len(batch.span_tables)
        programs = tile.programs * specs_of(batch.tables.device).multiprocessors
        shares, rows = max(programs // heads.kv_heads, 1), tokens * heads.group
        least_part = _LEAST_PART * max(tile.rows // 64, 1)  # More rows cost more to merge.
        most_tiles = spans if is_short else rows // tile.rows + spans
        longest = self.context or batch.tables.shape[1] * BLOCK_SIZE
        if self.window:
            longest = min(longest, self.window + tokens)
        parts = longest // least_part
        most_parts = min(shares, most_tiles * parts) if parts > 1 else 0
        if self.segment and most_parts:  # No segment is shorter than 256 positions.
            scratch_rows = min(self._room, rows * (ceil_div(longest, 256) + 1))
        else:
            scratch_rows = most_parts * min(tile.rows, rows)
        return Launch(tile, is_short, shares, least_part, most_tiles, most_parts, scratch_rows)


@triton.jit
def segment_at(position: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    if SEGMENT > 0:
        segment = position // SEGMENT
    else:  # The inverse of `segment_start`. Four more keep the root away from whole numbers.
        segment = (tl.sqrt((position // 64 * 8 + 53).to(tl.float32)).to(tl.int32) - 7) // 2
    return segment


@triton.jit
def segment_start(segment: tl.tensor, SEGMENT: tl.constexpr) -> tl.tensor:
    """A multiple of 64, so no tile of keys crosses it."""
    return segment * SEGMENT if SEGMENT > 0 else segment * (segment + 7) * 32


@triton.jit
def span_extent(
    origin: tl.tensor, length: tl.tensor, WINDOW: tl.constexpr, CONTEXT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """No token of a span sees a position before the first of these, or from the second on."""
    low = tl.maximum(origin - WINDOW + 1, 0) if WINDOW else origin * 0
    return low, origin * 0 + CONTEXT if CONTEXT else origin + length


@triton.jit
def write_plan(
    plan: tl.tensor, spans: "tuple[tl.tensor, tl.tensor, tl.tensor]", DIVISION: Constants
) -> None:
    """`spans` is the positions, the span offsets and the number of spans.

    It also clears the counters, so nothing lasts from one layer or replay to the next.
    """
    GROUP: tl.constexpr = DIVISION[0]
    WINDOW: tl.constexpr = DIVISION[1]
    CONTEXT: tl.constexpr = DIVISION[2]
    SEGMENT: tl.constexpr = DIVISION[3]
    ROOM: tl.constexpr = DIVISION[4]
    COUNTERS: tl.constexpr = DIVISION[5]
    for first in range(0, COUNTERS, 256):
        each = first + tl.arange(0, 256)
        tl.store(plan + 2 * FIELDS * spans[2] + each, 0, each < COUNTERS)
    for kind in tl.static_range(2):
        if DIVISION[6 + 3 * kind]:
            _divide(
                plan + kind * FIELDS * spans[2],
                spans,
                GROUP,
                WINDOW,
                CONTEXT,
                FEWEST=kind * (DIVISION[6] + 1),
                ROWS=DIVISION[6 + 3 * kind],
                SHARES=DIVISION[7 + 3 * kind],
                LEAST=DIVISION[8 + 3 * kind],
                SEGMENT=SEGMENT,
                ROOM=ROOM,
            )


@triton.jit
def _measure(
    spans: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    each: tl.tensor,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    CONTEXT: tl.constexpr,
    FEWEST: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows of the spans `each`, or 0 for those of the other launch, and their extents."""
    positions, span_offsets, num_spans = spans
    offsets = tl.load(span_offsets + each, each < num_spans, 0)
    lengths = tl.load(span_offsets + each + 1, each < num_spans, 0) - offsets
    origins, rows = tl.load(positions + offsets, lengths > 0, 0), lengths * GROUP
    lows, highs = span_extent(origins, lengths, WINDOW, CONTEXT)
    return tl.where(rows >= FEWEST if FEWEST else rows <= ROWS, rows, 0), lows, highs


@triton.jit
def _divide(
    plan: tl.tensor,
    spans: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    CONTEXT: tl.constexpr,
    FEWEST: tl.constexpr,
    ROWS: tl.constexpr,
    SHARES: tl.constexpr,
    LEAST: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """For the spans of `FEWEST` rows or more or, if that is 0, for those that fit one tile.

    Parts are rounded down, so there are at most `SHARES` of them, each below two shares.
    """
    num_spans, work = spans[2], tl.full([256], 0, tl.int64)
    for first in range(0, num_spans, 256):
        each = first + tl.arange(0, 256)
        rows, lows, highs = _measure(spans, each, GROUP, WINDOW, CONTEXT, FEWEST, ROWS)
        work += tl.cdiv(rows, ROWS).to(tl.int64) * (highs - lows)
    share = tl.minimum(tl.maximum(tl.cdiv(tl.sum(work, 0), SHARES), LEAST), 1 << 30).to(tl.int32)
    end, base = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    for first in range(0, num_spans, 256):
        each = first + tl.arange(0, 256)
        rows, lows, highs = _measure(spans, each, GROUP, WINDOW, CONTEXT, FEWEST, ROWS)
        parts = (highs - lows) // share
        pieces = parts
        if SEGMENT:
            pieces = segment_at(highs - 1, SEGMENT) - segment_at(lows, SEGMENT) + 1
        needs = tl.where(parts > 1, rows * pieces, 0)
        if SEGMENT:  # A span that could never fit takes no room from those after it.
            needs = tl.where(needs <= ROOM, needs, 0)
            needs = tl.where(base + tl.cumsum(needs, 0) <= ROOM, needs, 0)
        parts = tl.where(needs > 0, tl.minimum(parts, pieces), tl.minimum(rows, 1))
        counts = tl.where(parts > 1, tl.cdiv(rows, ROWS) * parts, 0)
        column, live = plan + each, each < num_spans
        tl.store(column + ENDS * num_spans, end + tl.cumsum(counts, 0), live)
        tl.store(column + PARTS * num_spans, parts, live)
        tl.store(column + PIECES * num_spans, pieces, live)
        tl.store(column + BASES * num_spans, base + tl.cumsum(needs, 0) - needs, live)
        end, base = end + tl.sum(counts, 0), base + tl.sum(needs, 0)


@triton.jit
def count_parts(plan: tl.tensor, num_spans: tl.tensor) -> tl.tensor:
    """The parts of all split tiles. Here and below, `plan` points to the fields of one launch."""
    return tl.load(plan + ENDS * num_spans + num_spans - 1)


@triton.jit
def find_part(
    plan: tl.tensor, num_spans: tl.tensor, item: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For an `item` below `count_parts`: its span, its tile in that span, and its part of that."""
    ends = plan + ENDS * num_spans
    span = count_spans(ends, num_spans, item, 1, 0)
    index = item - tl.load(ends + span - 1, span > 0, 0)
    parts = tl.load(plan + PARTS * num_spans + span)
    return span, index // parts, index % parts
