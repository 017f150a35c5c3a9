"""The definitions of `Ops.write_cache` and `Ops.cross_attention`."""

import itertools

import torch
from torch import Tensor

from tokenmill.backends.torch.cache import head_dim_of, read_slots, write_slots
from tokenmill.backends.torch.opaque import opaque
from tokenmill.config.sections import BLOCK_SIZE


@opaque("write_cache", mutates=("cache",), splits=True)
def write_cache(
    cache: Tensor,
    kv: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
) -> None:
    """Rows after the last span are padding."""
    tables = span_tables.repeat_interleave(span_offsets.diff())
    at, shape = positions[: len(tables)], (len(tables), 2, cache.shape[3], head_dim_of(cache))
    slots = block_tables[group][tables, at // BLOCK_SIZE].long() * BLOCK_SIZE + at % BLOCK_SIZE
    write_slots(cache, slots, kv[: len(tables)].reshape(shape).transpose(0, 1))


@opaque("cross_attention", mutates=("out",), splits=True)
def cross_attention(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
    scale: float,
    length: int,
    invariant: bool,
) -> None:
    """Rows after the last span are padding."""
    out.zero_()
    tables, seen = block_tables[group][span_tables], torch.arange(length, device=out.device)
    for (start, end), table in zip(itertools.pairwise(span_offsets.tolist()), tables, strict=True):
        if start < end:
            slots = table[seen // BLOCK_SIZE].long() * BLOCK_SIZE + seen % BLOCK_SIZE
            keys, values = read_slots(cache, slots).float()
            own = queries[start:end].float().reshape(end - start, keys.shape[1], -1, keys.shape[2])
            shares = (torch.einsum("qhgd,khd->hgqk", own, keys) * scale).softmax(dim=-1)
            out[start:end] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)
