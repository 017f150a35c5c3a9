"""A running softmax in base 2, always in float32, and the loop that takes keys into it.

Its state is, for each row, the weighted sum of values, the peak of the scores, and the total of
the weights, which are relative to that peak.
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl

from tokenmill.backends.torch.cuda.kernels.activation import tanh
from tokenmill.backends.torch.cuda.kernels.attention.slots import PAGE, scales_of, slot_offsets

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)

State: TypeAlias = "tuple[tl.tensor, tl.tensor, tl.tensor]"


@triton.jit
def empty_state(ROWS: tl.constexpr, DIMS: tl.constexpr) -> "State":
    peaks = tl.full([ROWS], NO_PEAK, tl.float32)
    return tl.full([ROWS, DIMS], 0, tl.float32), peaks, tl.full([ROWS], 0, tl.float32)


@triton.jit
def join(earlier: "State", later: "State") -> "State":
    """An empty state changes no bit of the other.

    Every copy of this code must round alike, so it leaves the compiler nothing to fuse.
    """
    peaks = tl.maximum(earlier[1], later[1])
    first, second = tl.exp2(earlier[1] - peaks), tl.exp2(later[1] - peaks)
    sums = tl.fma(later[0], second[:, None], earlier[0] * first[:, None])
    return sums, peaks, tl.fma(later[2], second, earlier[2] * first)


@triton.jit
def outputs_of(state: "State", sinks: "tl.tensor | None", heads: tl.tensor) -> tl.tensor:
    """As for `join`, every copy must round alike."""
    sums, peaks, totals = state
    if sinks is not None:
        totals += tl.exp2(tl.fma(tl.load(sinks + heads), LOG2_E, -peaks))
    return sums / tl.where(totals > 0, totals, 1.0)[:, None]


@triton.jit
def take_keys(
    state: "State",
    queries: tl.tensor,
    sight: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]",
    memory: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]",
    rotary: "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor] | None",
    bias: "tuple[tl.tensor, tl.tensor, tl.tensor] | None",
    bounds: "tuple[tl.tensor, tl.tensor]",
    scale: tl.tensor,
    soft_cap: "tl.tensor | None",
    STORED_HEADS: tl.constexpr,
    STORED_DIM: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    MASKED: tl.constexpr,
) -> "State":
    """Take in the positions within `bounds`, of which the first is a multiple of `TILE`.

    In `sight`, each row sees from `lows` to before `highs`, and all rows together from `low` to
    before `high`. Nothing outside those is loaded, as it may be a NaN, which a weight of zero would
    not hide. Without `MASKED`, every row must see all of `bounds`.

    Over latents, `rotary` is the rotary queries, where their keys lie in a token's row, which of
    their dimensions exist, and where the latent lies.

    `bias` is where each row's term for its own position lies, that position, and the reach.

    Codes of 8 bits are exact in the type of the queries. Their scales go to the scores and the
    weights, of which there are fewer. A latent has the keys' scale, and its rotary key the values'.
    """
    sums, peaks, totals = state
    lows, highs, low, high = sight
    keys, values, table, head = memory
    start, stop = bounds
    CODED: tl.constexpr = keys.dtype.element_ty == tl.int8
    dims = tl.arange(0, queries.shape[1])[None, :]
    everywhere = tl.full([TILE], 0, tl.int32) < 1
    # In a loop from `start`, Triton 3.9 loses track of alignment, and loads one number at a time.
    for index in range(tl.cdiv(stop - start, TILE)):
        at = start + index * TILE + tl.arange(0, TILE)
        live = (at >= low) & (at < high) if MASKED else everywhere
        blocks, inside = tl.load(table + at // PAGE, live, 0), live[:, None] & (dims < DIM)
        slots = slot_offsets(keys, blocks, at, head, STORED_HEADS, STORED_DIM)[:, None]
        places = slots + (dims if rotary is None else rotary[3])
        key = tl.load(keys + places, inside, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if CODED:
            among_keys = scales_of(keys, blocks, at, head, STORED_HEADS, STORED_DIM)
            among_values = scales_of(values, blocks, at, head, STORED_HEADS, STORED_DIM)
            key_scales, value_scales = tl.load(among_keys, live, 0), tl.load(among_values, live, 0)
            scores *= key_scales[None, :]
        if rotary is not None:
            turned = tl.load(keys + slots + rotary[1], live[:, None] & rotary[2], 0.0)
            turned = tl.trans(turned.to(queries.dtype))
            if CODED:
                scores += tl.dot(rotary[0], turned, input_precision="ieee") * value_scales[None, :]
            else:
                scores = tl.dot(rotary[0], turned, scores, input_precision="ieee")
        if soft_cap is not None:
            scores = tanh(scores * (scale / soft_cap)) * (soft_cap * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if bias is not None:
            offsets = tl.minimum(tl.maximum(at[None, :] - bias[1], -bias[2]), bias[2])
            scores += tl.load(bias[0] + offsets) * LOG2_E
        if MASKED:
            seen = (at[None, :] >= lows[:, None]) & (at[None, :] < highs[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peaks, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peaks - higher)
        peaks, totals = higher, totals * decay + tl.sum(weights, 1)
        value = tl.load(values + places, inside, 0.0).to(queries.dtype) if rotary is None else key
        if CODED:
            weights *= (value_scales if rotary is None else key_scales)[None, :]
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
    return sums, peaks, totals
