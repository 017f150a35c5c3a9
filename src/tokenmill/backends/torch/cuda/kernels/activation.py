"""What follows a matmul: an activation, or the sum of parts."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import ceil_div
from tokenmill.backends.torch.opaque import opaque

_BLOCK = 1024
ACTIVATION_CODES = {"silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4, "tanh": 5, "relu2": 6}
_CLAMPED_SWIGLU = 7


@opaque("triton_gated", mutates=("out",))
def gated(out: Tensor, both: Tensor, activation: str) -> None:
    """`both` is the gates, then the values."""
    activate(out, both, activation)


def activate(
    out: Tensor, x: Tensor, activation: str, clamped: Sequence[float] | None = None
) -> None:
    """Like `gated` if `x` is wider than `out`. `clamped` is a `ClampedSwiglu`'s alpha and limit."""
    rows, width = out.shape
    code = ACTIVATION_CODES[activation] if clamped is None else _CLAMPED_SWIGLU
    _gated[(rows, ceil_div(width, _BLOCK))](
        out, x, width, *(clamped or (0.0, 0.0)), CODE=code, PARTS=x.shape[1] // width, BLOCK=_BLOCK
    )


def sum_parts(out: Tensor, parts: Tensor, weights: Tensor) -> None:
    """[rows, parts, width], times [rows, parts], summed in order.

    A part whose weight is zero may hold anything.
    """
    rows, count, width = parts.shape
    _sum_parts[(rows, ceil_div(width, _BLOCK))](out, parts, weights, count, width, BLOCK=_BLOCK)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the quotient loses its digits, which a large soft cap would magnify.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0)) + 1))


@triton.jit
def apply_activation(y: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """`CODE` is one of `ACTIVATION_CODES`."""
    if CODE == 1:
        y = y / (1 + tl.exp(-y))
    elif CODE == 2:
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif CODE == 3:
        y = 0.5 * y * (1 + tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))
    elif CODE == 4:
        y = tl.maximum(y, 0.0)
    elif CODE == 5:
        y = tanh(y)
    else:
        y = tl.maximum(y, 0.0) * tl.maximum(y, 0.0)
    return y


@triton.jit
def _gated(
    out: tl.tensor,
    both: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    CODE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    source = both + PARTS * row + columns
    y = tl.load(source, inside, 0.0).to(tl.float32)
    if CODE != 7:
        y = apply_activation(y, CODE)
    else:
        y = tl.minimum(y, limit)
        y = y / (1 + tl.exp(-alpha * y))
    if PARTS == 2:
        up = tl.load(source + width, inside, 0.0).to(tl.float32)
        if CODE == 7:
            up = tl.maximum(tl.minimum(up, limit), -limit) + 1
        y *= up
    tl.store(out + row + columns, y, inside)


@triton.jit(do_not_specialize=["count"])
def _sum_parts(
    out: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.full([BLOCK], 0, tl.float32)
    for part in range(count):
        values = tl.load(parts + (row * count + part) * width + columns, inside, 0.0).to(tl.float32)
        weight = tl.load(weights + row * count + part)
        total += tl.where(weight == 0, 0.0, values) * weight
    tl.store(out + row * width + columns, total, inside)
