"""The residual sum and normalization, one program per row."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.grid import power_of_two
from tokenmill.backends.torch.opaque import opaque


@opaque("triton_add_norm", mutates=("normed", "total"))
def add_norm(
    normed: Tensor | None,
    total: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: float,
    eps: float,
    centered: bool,
) -> None:
    """`total` is `residual + x * scale`, and `normed` its norm. Either half may be left out."""
    rows, width = x.shape
    block = power_of_two(width)
    _add_norm[(rows,)](
        *(normed, total, x, residual, weight, bias, scale, eps),
        WIDTH=width,
        BLOCK=block,
        CENTERED=centered,
        num_warps=min(max(block // 256, 1), 16),
    )


@triton.jit
def _add_norm(
    normed: "tl.tensor | None",
    total: "tl.tensor | None",
    x: tl.tensor,
    residual: "tl.tensor | None",
    weight: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if weight is not None:  # asked for early, as it comes from main memory
        gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if residual is not None and total is not None:
        values = tl.load(residual + at, inside, 0.0).to(tl.float32) + values * scale
        rounded = values.to(x.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        values = rounded.to(tl.float32)
    if normed is not None:
        if CENTERED:
            values = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0.0)
        values = values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gain
        if bias is not None:
            values += tl.load(bias + columns, inside, 0.0).to(tl.float32)
        tl.store(normed + at, values, inside)


@opaque("triton_sum_squares", mutates=("out",))
def sum_squares(out: Tensor, x: Tensor) -> None:
    """Of each row. PyTorch's own sum chooses its order by the number of rows."""
    rows, width = x.shape
    _sum_squares[(rows,)](out, x, WIDTH=width, BLOCK=power_of_two(width))


@triton.jit
def _sum_squares(out: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row, tl.sum(values * values, 0))
