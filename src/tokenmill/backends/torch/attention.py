"""The definition of paged attention, one span at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.torch.opaque import opaque
from tokenmill.config.sections import BLOCK_SIZE


class Context(NamedTuple):
    """What the queries of one span see."""

    span: slice
    slots: Tensor
    """[keys], as `block * BLOCK_SIZE + offset`. The span's own come last."""
    visible: Tensor
    """[queries, keys]"""


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Apply [tokens, cosines and sines] to the leading dimensions of [tokens, heads, dim]."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(heads.dtype)


def cap(scores: Tensor, soft_cap: float | None) -> Tensor:
    return scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)


def contexts(
    positions: Tensor, span_offsets: Tensor, tables: Tensor, window: int | None, causal: bool
) -> Iterator[Context]:
    """`tables` has a row for each span. Blocks that lie before every window are left alone."""
    for (start, end), table in zip(itertools.pairwise(span_offsets.tolist()), tables, strict=True):
        if start == end:
            continue
        first, queries = int(positions[start]), positions[start:end, None]
        oldest = 0 if window is None else max(0, first - window + 1)
        keys = torch.arange(oldest, first + end - start, device=positions.device)
        visible = (keys <= queries) | (not causal)
        if window is not None:
            visible &= keys > queries - window
        slots = table[keys // BLOCK_SIZE].long() * BLOCK_SIZE + keys % BLOCK_SIZE
        yield Context(slice(start, end), slots, visible)


def store(slots: Tensor, key: Tensor, value: Tensor, spans: list[Context]) -> None:
    """`slots` is a cache's pool as [2, slots, KV heads, dim]."""
    for span, context, visible in spans:
        slots[:, context[-len(visible) :]] = torch.stack([key[span], value[span]]).to(slots.dtype)


@opaque("paged_attention", mutates=("out", "cache"), splits=True)
def paged_attention(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    causal: bool,
) -> None:
    """From [tokens, heads, dim] to [tokens, heads * dim]. Rows after the last span are padding."""
    slots = cache.flatten(1, 2)
    tables = block_tables[group][span_tables]
    spans = list(contexts(positions, span_offsets, tables, window, causal))
    store(slots, key, value, spans)
    out.zero_()
    for span, context, visible in spans:
        keys, values = slots[:, context].float()
        queries = query[span].float().reshape(len(visible), key.shape[1], -1, key.shape[2])
        scores = cap(torch.einsum("qhgd,khd->hgqk", queries, keys) * scale, soft_cap)
        shares = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1)
        out[span] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)
