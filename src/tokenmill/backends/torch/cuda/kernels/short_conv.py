"""A short convolution: one launch caches a batch's inputs, and a second sums the taps."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.attention.slots import PAGE, count_spans
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div
from tokenmill.backends.torch.opaque import opaque

_CHANNELS = 256
"""Per program."""


@opaque("triton_short_conv", mutates=("out", "cache"), splits=True)
def short_conv(
    out: Tensor,
    gated: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    span_offsets: Tensor,
    span_tables: Tensor,
    block_tables: Tensor,
    group: int,
    first: int,
    count: int,
) -> None:
    """As `short_conv` in `backends/torch/ops.py`."""
    tables, (width, taps) = block_tables[group], weight.shape
    for writes in (True, False):
        _short_conv[(out.shape[0], ceil_div(count, _CHANNELS))](
            *(out, gated, weight, bias, cache, cache.stride(0)),
            *(positions, span_offsets, span_tables, tables, tables.stride(0), len(span_tables)),
            *(first, count),
            WIDTH=width,
            HALF=cache.stride(2),
            TAPS=taps,
            WRITES=writes,
            BLOCK=_CHANNELS,
        )


@triton.jit(do_not_specialize=["half_stride", "tables", "table_stride", "num_spans"])
def _short_conv(
    out: tl.tensor,
    gated: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    cache: tl.tensor,
    half_stride: tl.tensor,
    positions: tl.tensor,
    span_offsets: tl.tensor,
    span_tables: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    num_spans: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    TAPS: tl.constexpr,
    WRITES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A token's row runs through its `HALF` numbers among the keys, and then among the values."""
    token = tl.program_id(0).to(tl.int64)
    own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channels, live = first + own, own < count
    targets, row = out + token * WIDTH + channels, gated + token * (3 * WIDTH) + channels
    position, num_tokens = tl.load(positions + token), tl.load(span_offsets + num_spans)
    span = count_spans(span_offsets, num_spans, token, 1, 0) - 1
    if token >= num_tokens:
        tl.store(targets, 0.0, live)
        return
    table = tables + tl.load(span_tables + span).to(tl.int64) * table_stride
    cells = cache + (own // HALF).to(tl.int64) * half_stride + own % HALF
    if WRITES:
        block = tl.load(table + position // PAGE).to(tl.int64)
        inputs = tl.load(row, live).to(tl.float32) * tl.load(row + 2 * WIDTH, live).to(tl.float32)
        tl.store(cells + (block * PAGE + position % PAGE) * HALF, inputs, live)
    else:
        total = tl.full([BLOCK], 0.0, tl.float32)
        if bias is not None:
            total += tl.load(bias + channels, live, 0.0)
        for tap in tl.static_range(TAPS):
            seen = position + (tap + 1 - TAPS)
            at, exists = tl.maximum(seen, 0), own < tl.where(seen >= 0, count, 0)
            block = tl.load(table + at // PAGE).to(tl.int64)
            inputs = tl.load(cells + (block * PAGE + at % PAGE) * HALF, exists, 0.0)
            total += inputs.to(tl.float32) * tl.load(weight + channels * TAPS + tap, live, 0.0)
        tl.store(targets, total * tl.load(row + WIDTH, live, 0.0).to(tl.float32), live)
