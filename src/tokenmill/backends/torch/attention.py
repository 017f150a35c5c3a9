"""Paged attention as a custom op, so that a compiler sees one opaque call."""

import itertools

import torch
from torch import Tensor

from tokenmill.config.sections import BLOCK_SIZE


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Apply [tokens, cosines and sines] to the leading dimensions of [tokens, heads, dim]."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    a, b, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(heads.dtype)


@torch.library.custom_op("tokenmill::paged_attention", mutates_args=("out", "cache"))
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
    scale: float,
) -> None:
    """`cache` is [2, slots, KV heads, dim]; the others are [tokens, heads, dim]."""
    offsets = span_offsets.tolist()
    spans = [slice(start, end) for start, end in itertools.pairwise(offsets)]
    contexts = []
    for span, table in zip(spans, block_tables[span_tables], strict=True):
        context = torch.arange(int(positions[span][-1]) + 1)
        slots = table[context // BLOCK_SIZE].long() * BLOCK_SIZE + context % BLOCK_SIZE
        cache[:, slots[positions[span]]] = torch.stack([key[span], value[span]]).to(cache.dtype)
        contexts.append(slots)
    for span, slots in zip(spans, contexts, strict=True):
        keys, values = cache[:, slots].to(query.dtype).transpose(1, 2)
        visible = torch.arange(len(slots)) <= positions[span, None]
        out[span] = torch.nn.functional.scaled_dot_product_attention(
            query[span].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)
