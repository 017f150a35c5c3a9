"""The definition of paged attention, one span at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.backends.torch.cache import read_slots, write_slots
from tokenmill.backends.torch.opaque import opaque
from tokenmill.config.sections import BLOCK_SIZE

_MOST_SCORES = 1 << 24
"""Of one head at a time. All of a large image's at once would take hundreds of gigabytes."""


class Context(NamedTuple):
    """What the queries of one span see."""

    span: slice
    keys: Tensor
    """[keys, KV heads, dim], like the values."""
    values: Tensor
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
    cache: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    tables: Tensor,
    window: int | None,
    causal: bool,
    begins: Tensor | None = None,
    ends: Tensor | None = None,
    ahead: int = 0,
    most_scores: int | None = None,
    latent_dim: int = 0,
) -> Iterator[Context]:
    """Write the whole batch to the cache, then read back what each span sees, and nothing older.

    `tables` has a row for each span. `begins`, `ends` and `ahead` are those of a `Sight`. A span
    whose queries times keys exceed `most_scores` comes in parts, each with all the keys.
    """
    spans = []
    for (start, end), table in zip(itertools.pairwise(span_offsets.tolist()), tables, strict=True):
        if start == end:
            continue
        span, first = slice(start, end), int(positions[start])
        oldest = 0 if window is None else max(0, first - window + 1)
        oldest = oldest if begins is None else max(oldest, int(begins[start]))
        seen = torch.arange(oldest, first + end - start, device=cache.device)
        places = table[seen // BLOCK_SIZE].long() * BLOCK_SIZE + seen % BLOCK_SIZE
        rows = torch.stack([key[span], value[span]])
        write_slots(cache, places[first - oldest :], rows, latent_dim)
        step = max(1, most_scores // len(seen)) if most_scores else end - start
        spans += [(slice(at, min(at + step, end)), seen, places) for at in range(start, end, step)]
    for span, seen, places in spans:
        visible = (seen <= positions[span, None] + ahead) | (not causal)
        if ends is not None:
            visible |= seen < ends[span, None]
        if begins is not None:
            visible &= seen >= begins[span, None]
        if window is not None:
            visible &= seen > positions[span, None] - window
        keys, values = read_slots(cache, places, latent_dim)
        yield Context(span, keys, values, visible)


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
    sinks: Tensor | None = None,
    begins: Tensor | None = None,
    ends: Tensor | None = None,
    ahead: int = 0,
    bias: Tensor | None = None,
) -> None:
    """From [tokens, heads, dim] to [tokens, heads * dim]. Rows after the last span are padding."""
    out.zero_()
    tables = block_tables[group][span_tables]
    sight, most = (begins, ends, ahead), _MOST_SCORES if bias is None else None
    for span, keys, values, visible in contexts(
        cache, key, value, positions, span_offsets, tables, window, causal, *sight, most
    ):
        queries = query[span].float().reshape(len(visible), key.shape[1], -1, key.shape[2])
        scores = cap(torch.einsum("qhgd,khd->hgqk", queries, keys.float()) * scale, soft_cap)
        if bias is not None:  # The keys end with the span's last token.
            own, reach = positions[span, None], bias.shape[1] // 2
            seen = torch.arange(1 - len(keys), 1, device=out.device) + own[-1]
            scores += bias[:, reach + (seen - own).clamp(-reach, reach)].view_as(scores)
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            column = sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, column], dim=-1)
        shares = scores.softmax(dim=-1)[..., : len(keys)]
        out[span] = torch.einsum("hgqk,khd->qhgd", shares, values.float()).flatten(1)
