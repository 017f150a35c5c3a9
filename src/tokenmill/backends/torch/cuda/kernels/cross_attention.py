"""The two halves of paged attention apart. `torch/cross_attention.py` has their definitions."""

from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.attention import attend
from tokenmill.backends.torch.cuda.kernels.rotary import rotate_and_store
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
    batch = positions, span_offsets, span_tables, block_tables[group]
    no_queries = kv[:, :0]
    rotate_and_store(no_queries, cache[0], cache[1], kv, None, None, None, (0.0, 0.0), *batch)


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
    batch = positions, span_offsets, span_tables, block_tables[group]
    attend(out.copy_(queries), cache, batch, scale, invariant, causal=False, context=length)
