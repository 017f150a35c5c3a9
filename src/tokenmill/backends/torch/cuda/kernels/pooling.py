"""The mean or the maximum of each sequence, with no host read."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import ceil_div
from tokenmill.backends.torch.opaque import splitting


@splitting("triton_pool", result=lambda x, rows: x.new_empty(rows.shape[0], x.shape[1]))
def pool(x: Tensor, rows: Tensor, positions: Tensor, mean: bool) -> Tensor:
    count, width = rows.shape[0], x.shape[1]
    out = x.new_empty(count, width)
    _pool[(count, ceil_div(width, 128))](out, x, rows, positions, width, MEAN=mean, BLOCK=128)
    return out


@triton.jit
def _pool(
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    last = tl.load(rows + row)
    length = tl.minimum(tl.load(positions + last), last) + 1
    neutral = 0.0 if MEAN else -float("inf")
    state = tl.full([16, BLOCK], neutral, tl.float32)
    for start in range(0, length, 16):
        back = (start + tl.arange(0, 16))[:, None]
        sources = x + (last - back).to(tl.int64) * width + columns[None, :]
        values = tl.load(sources, (back < length) & (columns < width)[None, :], neutral)
        state = state + values if MEAN else tl.maximum(state, values)
    pooled = tl.sum(state, 0) / length if MEAN else tl.max(state, 0)
    tl.store(out + row.to(tl.int64) * width + columns, pooled, columns < width)
