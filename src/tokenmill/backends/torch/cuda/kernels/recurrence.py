"""Gated DeltaNet and Mamba-2: a convolution, a scan, and the gated norm of its outputs.

The scan takes one token at a time with the state in registers, whatever the length of the span. So
a token's bits depend neither on the batch nor on where its span starts.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.opaque import opaque

_CHANNELS = 128
"""Per program of the convolution."""
_STATE = 2048
"""Numbers per program of the scan, which is one warp."""


@opaque("triton_scan", mutates=("out", "slots"), splits=True)
def scan(
    out: Tensor,
    slots: Tensor,
    x: Tensor,
    span_offsets: Tensor,
    sources: Tensor,
    targets: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    log_rate: Tensor,
    step_bias: Tensor,
    skip: Tensor | None,
    offset: int,
    key_dim: int,
    step_range: Sequence[float],
    is_delta: bool,
) -> None:
    """As `scan` in `backends/torch/recurrence.py`."""
    (tokens, width), (channels, taps), heads = out.shape, conv_weight.shape, len(log_rate)
    mixed = out.new_empty((tokens, channels), dtype=torch.float32)
    shared = mixed, x, slots, slots.stride(0), span_offsets, sources, targets
    _convolve[(len(sources), ceil_div(channels, _CHANNELS))](
        *(*shared, offset + key_dim * width, conv_weight, conv_bias),
        INPUTS=x.shape[1],
        CHANNELS=channels,
        TAPS=taps,
        TOKENS=max(power_of_two(taps), 8),
        BLOCK=_CHANNELS,
    )
    out.zero_()
    keys, value_dim = power_of_two(key_dim), width // heads
    values = min(max(_STATE // keys, 1), power_of_two(value_dim))
    _scan[(len(sources), heads, ceil_div(value_dim, values))](
        *(*shared, offset, out, log_rate, step_bias, skip, *step_range),
        INPUTS=x.shape[1],
        HEADS=heads,
        KEY_HEADS=(channels - width) // (2 * key_dim),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEYS=keys,
        VALUES=values,
        DELTA=is_delta,
        num_warps=1,
    )


@opaque("triton_gated_norm", mutates=("out",))
def gated_norm(
    out: Tensor,
    y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    first_gate: int,
    group: int,
    eps: float,
    gates_first: bool,
) -> None:
    """`y`, normalized in groups of columns and gated by the columns of `x` from `first_gate` on."""
    rows, width = y.shape
    block = power_of_two(group)
    _gated_norm[(rows, width // group)](
        *(out, y, x, weight, eps),
        INPUTS=x.shape[1],
        FIRST_GATE=first_gate,
        WIDTH=width,
        GROUP=group,
        WEIGHTS=0 if weight is None else len(weight),
        GATES_FIRST=gates_first,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16),
    )


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # Trained steps are as small as 1e-4, of which `1 + small` would keep three digits.
    small = tl.exp(tl.minimum(x, -x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _convolve(
    mixed: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    span_offsets: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    offset: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes some channels of a span, whose source it may overwrite.

    Only the first tile of tokens reads the source. Tap `i` reads its rows from `i` on, and only
    then is row `i - 1` written.
    """
    span, channels = tl.program_id(0), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    start, end = tl.load(span_offsets + span), tl.load(span_offsets + span + 1)
    source, exists = tl.load(sources + span).to(tl.int64), channels < CHANNELS
    history = slots + offset + channels
    for index in range(tl.cdiv(end - start, TOKENS)):
        rows = (index * TOKENS + tl.arange(0, TOKENS))[:, None]
        tokens = (start + rows).to(tl.int64)
        target = tl.load(targets + tokens, tokens < end, -1).to(tl.int64)
        live, total = exists & (tokens < end), tl.full([TOKENS, BLOCK], 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            back = TAPS - 1 - tap
            new = tl.load(x + (tokens - back) * INPUTS + channels, live & (rows >= back), 0.0)
            is_kept = live & (rows < tl.where(source >= 0, back, 0))
            old = tl.load(history + source * slot_stride + (rows + tap) * CHANNELS, is_kept, 0.0)
            inputs = tl.where(rows >= back, new.to(tl.float32), old)
            total += inputs * tl.load(weight + channels * TAPS + tap, exists, 0.0)
            if tap > 0:
                tl.debug_barrier()
                kept = history + target * slot_stride + (tap - 1) * CHANNELS
                tl.store(kept, inputs, exists & (target >= 0))
        if bias is not None:
            total += tl.load(bias + channels, exists, 0.0)
        tl.store(mixed + tokens * CHANNELS + channels, _silu(total), live)


@triton.jit
def _scan(
    mixed: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    span_offsets: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    log_rate: tl.tensor,
    step_bias: tl.tensor,
    skip: "tl.tensor | None",
    least_step: tl.tensor,
    most_step: tl.tensor,
    INPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """A program takes some columns of one head's `S`, which never mix with the other columns."""
    span, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(span_offsets + span), tl.load(span_offsets + span + 1)
    if start == end:
        return
    keys, values = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    cells = slots + offset + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    inside, source = is_key[:, None] & is_value[None, :], tl.load(sources + span).to(tl.int64)
    state = tl.full([KEYS, VALUES], 0.0, tl.float32)
    if source >= 0:
        state = tl.load(cells + source * slot_stride, inside, 0.0)
    rate, bias = tl.exp(tl.load(log_rate + head)), tl.load(step_bias + head)
    key_width, width = KEY_HEADS * KEY_DIM, HEADS * VALUE_DIM
    key_columns, columns = head // (HEADS // KEY_HEADS) * KEY_DIM + keys, head * VALUE_DIM + values
    for index in range(end - start):
        token = (start + index).to(tl.int64)
        row = mixed + token * (2 * key_width + width)
        q = tl.load(row + key_columns, is_key, 0.0)
        k = tl.load(row + key_width + key_columns, is_key, 0.0)
        v = tl.load(row + 2 * key_width + columns, is_value, 0.0)
        scalars = x + token * INPUTS + 2 * (key_width + width) + head
        target = tl.load(targets + token).to(tl.int64)
        step = _softplus(tl.load(scalars).to(tl.float32) + bias)
        step = tl.minimum(tl.maximum(step, least_step), most_step)
        state *= tl.exp(-rate * step)
        if DELTA:
            q *= tl.rsqrt((tl.sum(q * q, 0) + 1e-6) * KEY_DIM)
            k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
            beta = 1 / (1 + tl.exp(-tl.load(scalars + HEADS).to(tl.float32)))
            written = beta * (v - tl.sum(state * k[:, None], 0))
        else:
            written = step * v
        state += k[:, None] * written[None, :]
        y = tl.sum(state * q[:, None], 0)
        if skip is not None:
            y += tl.load(skip + head) * v
        tl.store(out + token * width + columns, y, is_value)
        if target >= 0:
            tl.store(cells + target * slot_stride, state, inside)


@triton.jit
def _gated_norm(
    out: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    weight: "tl.tensor | None",
    eps: tl.tensor,
    INPUTS: tl.constexpr,
    FIRST_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, own = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    columns, inside = tl.program_id(1) * GROUP + own, own < GROUP
    values = tl.load(y + row * WIDTH + columns, inside, 0.0)
    gates = _silu(tl.load(x + row * INPUTS + FIRST_GATE + columns, inside, 0.0).to(tl.float32))
    if GATES_FIRST:
        values *= gates
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, 0) / GROUP + eps)
        values *= tl.load(weight + columns % WEIGHTS, inside, 0.0)
    if not GATES_FIRST:
        values *= gates
    tl.store(out + row * WIDTH + columns, values, inside)
