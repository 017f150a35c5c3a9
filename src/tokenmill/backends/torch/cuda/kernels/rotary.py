"""Before attention: the norms and rotation of queries and keys, and the write to the cache."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.config.sections import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)
_HEADS = 8
"""Per program."""


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    qkv: Tensor,
    angles: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    epsilons: Sequence[float],
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    tables: Tensor,
) -> None:
    """Tokens after the last span are padding, and write nothing to the cache."""
    _, _, kv_heads, dim = keys.shape
    tokens, heads = queries.shape[0], queries.shape[1] // dim
    pairs = 0 if angles is None else angles.shape[1] // 2
    _rotate_and_store[(tokens, ceil_div(heads, _HEADS) + ceil_div(kv_heads, _HEADS))](
        *(queries, keys, values, qkv, angles, query_gain, key_gain, *epsilons),
        *(positions, span_offsets, span_tables, tables, tables.stride(0), span_tables.shape[0]),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=pairs,
        TILE=_HEADS,
        DIMS=power_of_two(dim),
        HALF=power_of_two(pairs),
        num_warps=2,
    )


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
def _rotate(
    targets: tl.tensor,
    sources: tl.tensor,
    live: tl.tensor,
    angles: "tl.tensor | None",
    gains: "tl.tensor | None",
    eps: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    DIMS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """`targets`, `sources` and `live` are [heads, 1]."""
    dims = tl.arange(0, DIMS)[None, :]
    whole = tl.load(sources + dims, live & (dims < DIM), 0.0).to(tl.float32)
    if gains is not None:
        size = tl.rsqrt(tl.sum(whole * whole, 1) / DIM + eps)[:, None]
        whole = whole * size * tl.load(gains + dims, dims < DIM, 0.0)
    if angles is not None:
        pairs = tl.arange(0, HALF)[None, :]
        paired = pairs < PAIRS
        a = tl.load(sources + pairs, live & paired, 0.0).to(tl.float32)
        b = tl.load(sources + PAIRS + pairs, live & paired, 0.0).to(tl.float32)
        if gains is not None:
            a = a * size * tl.load(gains + pairs, paired, 0.0)
            b = b * size * tl.load(gains + PAIRS + pairs, paired, 0.0)
        own = angles + tl.program_id(0) * (2 * PAIRS) + pairs
        cos, sin = tl.load(own, paired, 0.0), tl.load(own + PAIRS, paired, 0.0)
        tl.store(targets + pairs, a * cos - b * sin, live & paired)
        tl.store(targets + PAIRS + pairs, b * cos + a * sin, live & paired)
    if 2 * PAIRS < DIM:
        tl.store(targets + dims, whole, live & (dims >= 2 * PAIRS) & (dims < DIM))


@triton.jit(do_not_specialize=["tables", "table_stride", "num_spans"])
def _rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    angles: "tl.tensor | None",
    query_gain: "tl.tensor | None",
    key_gain: "tl.tensor | None",
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    positions: tl.tensor,
    span_offsets: tl.tensor,
    span_tables: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_spans: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE: tl.constexpr,
    DIMS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * ((HEADS + 2 * KV_HEADS) * DIM)
    tile = tl.program_id(1) - (KV_HEADS + TILE - 1) // TILE
    if tile >= 0:
        heads = (tile * TILE + tl.arange(0, TILE))[:, None]
        targets, sources = queries + (token * HEADS + heads) * DIM, row + heads * DIM
        live = heads < HEADS
        _rotate(targets, sources, live, angles, query_gain, query_eps, DIM, PAIRS, DIMS, HALF)
        return
    position, num_tokens = tl.load(positions + token), tl.load(span_offsets + num_spans)
    span = count_spans(span_offsets, num_spans, token, 1, 0) - 1
    if token >= num_tokens:
        return
    table = tables + tl.load(span_tables + span).to(tl.int64) * table_stride
    block = tl.load(table + position // PAGE).to(tl.int64)
    heads = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    places = ((block * PAGE + position % PAGE) * KV_HEADS + heads) * DIM
    sources, live = row + (HEADS + heads) * DIM, heads < KV_HEADS
    dims = tl.arange(0, DIMS)[None, :]
    value = tl.load(sources + KV_HEADS * DIM + dims, live & (dims < DIM))
    _rotate(keys + places, sources, live, angles, key_gain, key_eps, DIM, PAIRS, DIMS, HALF)
    tl.store(values + places + dims, value, live & (dims < DIM))
