"""Where a token lies in a batch, and in a pool of `PagedCache`, which describes the layouts.

`half` points to a pool's keys or to its values.
"""

import triton
import triton.language as tl

from tokenmill.backends.torch.cache import LARGEST_CODE, SCALE_BYTES
from tokenmill.config.sections import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)
_LARGEST_CODE, _SCALE_BYTES = tl.constexpr(LARGEST_CODE), tl.constexpr(SCALE_BYTES)


@triton.jit
def count_spans(
    span_offsets: tl.tensor,
    num_spans: tl.tensor,
    bound: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """How many spans start at or before the token `bound`, or with `ROWS` the tile `bound`.

    A token has `GROUP` rows, and a tile `ROWS`. Span `i` starts at the tile
    `offset * GROUP // ROWS + i`, which leaves room for a last tile that is not full.
    """
    counts = tl.full([256], 0, tl.int32)
    for first in range(0, num_spans, 256):
        spans = first + tl.arange(0, 256)
        starts = tl.load(span_offsets + spans, spans < num_spans, 0)
        if ROWS:
            starts = starts * GROUP // ROWS + spans
        counts += ((spans < num_spans) & (starts <= bound)).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def slot_offsets(
    half: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """From `half` to the first of a head's numbers."""
    if half.dtype.element_ty == tl.int8:
        pages = (blocks.to(tl.int64) * KV_HEADS + head) * (PAGE * (DIM + _SCALE_BYTES))
        offsets = pages + positions % PAGE * DIM
    else:
        offsets = ((blocks.to(tl.int64) * PAGE + positions % PAGE) * KV_HEADS + head) * DIM
    return offsets


@triton.jit
def scales_of(
    half: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    head: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Pointers to the scales, in a pool of 8 bits."""
    WORDS: tl.constexpr = PAGE * DIM // _SCALE_BYTES
    pages = (blocks.to(tl.int64) * KV_HEADS + head) * (WORDS + PAGE)
    return half.to(tl.pointer_type(tl.float32)) + (pages + WORDS + positions % PAGE)


@triton.jit
def latent_cells(dims: tl.tensor, half_stride: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Where some of a token's numbers lie, from the first: `HALF` among keys, then among values."""
    return (dims // HALF).to(tl.int64) * half_stride + dims % HALF


@triton.jit
def store_rows(
    targets: tl.tensor, scales: tl.tensor, rows: tl.tensor, live: tl.tensor, exists: tl.tensor
) -> None:
    """In a pool of 8 bits, as codes with a scale for each row.

    `scales` and `live` are [rows, 1]. `exists` is [1, columns], and other columns hold zeros.
    """
    if targets.dtype.element_ty == tl.int8:
        scale = tl.max(tl.abs(rows), 1)[:, None] / _LARGEST_CODE
        rows = tl.floor(rows / tl.maximum(scale, 1e-30) + 0.5)
        tl.store(scales, scale, live)
    tl.store(targets, rows, live & exists)
