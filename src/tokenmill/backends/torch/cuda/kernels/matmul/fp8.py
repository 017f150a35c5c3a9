"""Matmuls on FP8 tensor cores: the matmul's loop over the inputs, and cuBLAS for many rows.

Inputs are rounded as in `torch/weights/fp8.py`. Their scales come from their own row, so no row
depends on another. The loop rounds each group as it comes, which takes no launch. With many rows
that would repeat too much work, so `round_inputs` comes first, and gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.gpu import Specs
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.cuda.kernels.matmul.tiles import MOST_FP8_FUSED_ROWS
from tokenmill.backends.torch.cuda.tuning.tiles import Tiles
from tokenmill.backends.torch.weights.fp8 import FP8, LARGEST, LEAST_PEAK
from tokenmill.backends.torch.weights.matrix import AnyMatrix

_LARGEST, _LEAST_PEAK = tl.constexpr(LARGEST), tl.constexpr(LEAST_PEAK)
_PROGRAM_INPUTS = 2048
_TO_FP8 = tl.constexpr("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;")
"""In place of `.to`, which for sm_89 Triton 3.6 compiles to two roundings, the first to float16."""


def round_inputs(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The codes, and [rows, groups] scales. The last group may be short."""
    rows, inputs = x.shape
    groups, block = ceil_div(inputs, group), power_of_two(group)
    codes, scales = x.new_empty(x.shape, dtype=FP8), x.new_empty(rows, groups, dtype=torch.float32)
    count = min(ceil_div(_PROGRAM_INPUTS, block), power_of_two(groups))
    _round_inputs[(rows, ceil_div(groups, count))](
        *(codes, scales, x),
        INPUTS=inputs,
        COUNT=count,
        BLOCK=block,
        num_warps=min(max(block // 1024, 4), 16),
    )
    return codes, scales


def _libraries(shape: tuple[int, int], rows: int, invariant: bool, specs: Specs) -> list[str]:
    return ["Triton", "cuBLAS"] if rows <= MOST_FP8_FUSED_ROWS else ["cuBLAS", "Triton"]


_LIBRARIES = Tiles("fp8 library", _libraries)


def prefers_cublas(x: Tensor, matrix: AnyMatrix) -> bool:
    """Only for what `torch._scaled_mm` takes on every GPU, which leaves out scales by block."""
    (outputs, inputs), scales = matrix.values.shape, matrix.scales
    is_by_row = matrix.values.dtype == FP8 and scales is not None and scales.shape[1] == 1
    if not is_by_row or x.dtype != torch.bfloat16 or outputs % 16 or inputs % 16 or not len(x):
        return False
    return _LIBRARIES.choose(x.device, (outputs, inputs), len(x), False) == "cuBLAS"


def cublas_matmul(out: Tensor, x: Tensor, matrix: AnyMatrix, bias: Tensor | None) -> Tensor:
    """Here a whole row of inputs shares a scale. Partial sums are still added in float32."""
    assert matrix.scales is not None
    codes, scales = round_inputs(x, x.shape[1])
    operands = codes, matrix.values.T, scales, matrix.scales.view(1, -1), bias
    return torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=False, out=out)


@triton.jit
def _round(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    wide = x.to(tl.float32)
    peaks = tl.maximum(tl.max(tl.abs(wide), 1), _LEAST_PEAK)
    factors = (tl.full(peaks.shape, _LARGEST, tl.float32) / peaks).to(tl.bfloat16).to(tl.float32)
    scaled = wide * factors[:, None]
    (codes,) = tl.inline_asm_elementwise(_TO_FP8, "=h,r,r", [scaled], (tl.float8e4nv,), True, 2)
    return codes, 1 / factors


@triton.jit
def _round_inputs(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    INPUTS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * COUNT + tl.arange(0, COUNT)
    columns = groups[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    rounded, found = _round(tl.load(x + row * INPUTS + columns, columns < INPUTS, 0.0))
    tl.store(codes + row * INPUTS + columns, rounded, columns < INPUTS)
    tl.store(scales + row * GROUPS + groups, found, groups < GROUPS)


@triton.jit
def multiply_in_fp8(
    x: tl.tensor,
    x_scales: "tl.tensor | None",
    rows: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The [lines, rows] tile, summed over some steps. A step is one group of inputs.

    With `x_scales`, `x` is already rounded. `GROUP` weights share a scale.
    """
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    total = tl.full([lines.shape[0], rows.shape[0]], 0, tl.float32)
    # Without `num_stages` here, only what goes into the dot would be loaded ahead.
    for step in tl.range(first, last, num_stages=STAGES):
        depths = (step * DEPTH + tl.arange(0, DEPTH))[None, :]
        right = tl.load(x + rows[:, None] * INPUTS + depths, live[:, None] & (depths < INPUTS), 0.0)
        left = tl.load(codes + lines[:, None] * INPUTS + depths, depths < INPUTS, 0.0)
        if x_scales is not None:
            factors = tl.load(x_scales + rows * STEPS + step, live, 0.0)
        else:
            right, factors = _round(right)
        factors = factors[None, :]
        if GROUP < INPUTS:
            at = lines * (INPUTS // GROUP) + step // (GROUP // DEPTH)
            factors *= tl.load(scales + at)[:, None]
        # Hopper's FP8 tensor cores keep about 14 bits of a sum. So each step's sum starts from
        # zero, and joins the total in float32.
        term = tl.dot(left, tl.trans(right))
        total = tl.fma(term, tl.broadcast_to(factors, term.shape), total)
    if GROUP == INPUTS:
        total *= tl.load(scales + lines)[:, None]
    return total
