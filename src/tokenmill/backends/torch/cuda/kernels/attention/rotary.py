"""Before attention: the norms and rotation of queries and keys, and the write to the cache."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cache import hadamard_size, head_dim_of
from tokenmill.backends.torch.cuda.kernels.attention.division import (
    Batch,
    Constants,
    Division,
    write_plan,
)
from tokenmill.backends.torch.cuda.kernels.attention.slots import (
    PAGE,
    count_spans,
    scales_of,
    slot_offsets,
    store_rows,
)
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two

_HEADS = 8
"""Per program."""


def rotate_and_store(
    queries: Tensor,
    cache: Tensor,
    qkv: Tensor,
    batch: Batch,
    division: Division | None,
    angles: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    epsilons: Sequence[float] = (0.0, 0.0),
) -> None:
    """Also writes the plan of a `division`. `qkv` may lack the queries, or the keys and values.

    Tokens after the last span are padding, and write nothing to the cache.
    """
    dim = head_dim_of(cache)
    heads = queries.shape[1] // dim
    kv_heads = (qkv.shape[1] // dim - heads) // 2
    plan, constants = (division.plan, division.constants) if division else (None, None)
    _rotate_and_store[(1 + len(qkv), ceil_div(heads, _HEADS) + ceil_div(kv_heads, _HEADS))](
        *(queries, cache[0], cache[1], qkv, angles, query_gain, key_gain, *epsilons),
        *(*batch, batch.tables.stride(0), len(batch.span_tables), plan),
        DIVISION=constants,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=0 if angles is None else angles.shape[1] // 2,
        STAGES=hadamard_size(dim).bit_length() - 1 if cache.dtype == torch.int8 else 0,
        TILE=_HEADS,
        DIMS=power_of_two(dim),
        num_warps=2,
    )


@triton.jit
def rotated(
    sources: tl.tensor,
    live: tl.tensor,
    angles: "tl.tensor | None",
    token: tl.tensor,
    gains: "tl.tensor | None",
    eps: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    STAGES: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """`sources` and `live` are [heads, 1]. `STAGES` are those of a Hadamard transform."""
    dims = tl.arange(0, DIMS)[None, :]
    x = tl.load(sources + dims, live & (dims < DIM), 0.0).to(tl.float32)
    if gains is not None:
        size = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x = x * size * tl.load(gains + dims, dims < DIM, 0.0)
    if angles is not None:
        partners, paired = (dims + PAIRS) % (2 * PAIRS), dims < 2 * PAIRS
        other = tl.load(sources + partners, live & paired, 0.0).to(tl.float32)
        if gains is not None:
            other = other * size * tl.load(gains + partners, paired, 0.0)
        own = angles + token * (2 * PAIRS) + dims % PAIRS
        cos, sin = tl.load(own, paired, 1.0), tl.load(own + PAIRS, paired, 0.0)
        x = x * cos + other * tl.where(dims < PAIRS, -sin, sin)
    for stage in tl.static_range(STAGES):
        pairs = tl.reshape(x, [x.shape[0], DIMS >> stage + 1, 2, 1 << stage])
        twice_second = pairs * (2 * tl.arange(0, 2))[None, None, :, None]
        x = tl.reshape(tl.sum(pairs, 2)[:, :, None, :] - twice_second, x.shape)
    SHRINK: tl.constexpr = 0.5 ** (STAGES / 2)
    return x * SHRINK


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
    plan: "tl.tensor | None",
    DIVISION: Constants,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    STAGES: tl.constexpr,
    TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) - 1
    if token < 0:
        if plan is not None:  # noqa: SIM102 (this test is the compiler's, the next the device's)
            if tl.program_id(1) == 0:
                write_plan(plan, (positions, span_offsets, num_spans), DIVISION)
        return
    row, dims = qkv + token * ((HEADS + 2 * KV_HEADS) * DIM), tl.arange(0, DIMS)[None, :]
    tile = tl.program_id(1) - (KV_HEADS + TILE - 1) // TILE
    if tile >= 0:
        heads = (tile * TILE + tl.arange(0, TILE))[:, None]
        sources, live = row + heads * DIM, heads < HEADS
        query = rotated(
            sources, live, angles, token, query_gain, query_eps, DIM, PAIRS, STAGES, DIMS
        )
        tl.store(queries + (token * HEADS + heads) * DIM + dims, query, live & (dims < DIM))
        return
    position, num_tokens = tl.load(positions + token), tl.load(span_offsets + num_spans)
    span = count_spans(span_offsets, num_spans, token, 1, 0) - 1
    if token >= num_tokens:
        return
    table = tables + tl.load(span_tables + span).to(tl.int64) * table_stride
    block = tl.load(table + position // PAGE)
    heads = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    sources, live = row + (HEADS + heads) * DIM, heads < KV_HEADS
    value = tl.load(sources + KV_HEADS * DIM + dims, live & (dims < DIM), 0.0).to(tl.float32)
    key = rotated(sources, live, angles, token, key_gain, key_eps, DIM, PAIRS, STAGES, DIMS)
    places = slot_offsets(keys, block, position, heads, KV_HEADS, DIM) + dims
    scales = scales_of(keys, block, position, heads, KV_HEADS, DIM)
    store_rows(keys + places, scales, key, live, dims < DIM)
    scales = scales_of(values, block, position, heads, KV_HEADS, DIM)
    store_rows(values + places, scales, value, live, dims < DIM)
