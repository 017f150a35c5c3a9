"""The two halves of paged attention apart. `torch/cross_attention.py` has their definitions."""

from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.attention.division import Batch, Division
from tokenmill.backends.torch.cuda.kernels.attention.paged import attend, heads_of
from tokenmill.backends.torch.cuda.kernels.attention.rotary import rotate_and_store
from tokenmill.backends.torch.opaque import opaque


@opaque("triton_write_cache", mutates=("cache",), splits=True)
def write_cache(
    cache: Tensor,
    kv: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
) -> None:
    batch = Batch(positions, span_offsets, span_tables, block_tables[group])
    no_queries = kv[:, :0]
    rotate_and_store(no_queries, cache, kv, batch, None)


@opaque("triton_cross_attention", mutates=("out",), splits=True)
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
    batch = Batch(positions, span_offsets, span_tables, block_tables[group])
    division = Division(heads_of(out, cache), batch, invariant, context=length)
    rotate_and_store(out, cache, queries.contiguous(), batch, division)
    attend(out, cache, division, scale, causal=False)
