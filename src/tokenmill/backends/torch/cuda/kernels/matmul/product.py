"""The matmuls that cuBLAS cannot do: of quantized weights, in groups, fused, or batch-invariant."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.activation import ACTIVATION_CODES
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.cuda.kernels.matmul.dequantize import dequantize
from tokenmill.backends.torch.cuda.kernels.matmul.epilogue import (
    AddNorm,
    Gate,
    arrivals,
    finish,
    sum_if_last,
    weight_lines,
)
from tokenmill.backends.torch.cuda.kernels.matmul.fp8 import multiply_in_fp8, round_inputs
from tokenmill.backends.torch.cuda.kernels.matmul.tiles import TILES, Shape, row_tiles
from tokenmill.backends.torch.weights.fp8 import FP8, input_group
from tokenmill.backends.torch.weights.lookup import LookupMatrix
from tokenmill.backends.torch.weights.matrix import AnyMatrix, Matrix, as_fields


class Groups(NamedTuple):
    """Which rows of the output each matrix of a stack computes."""

    members: Tensor
    """[matrices, capacity]"""
    counts: Tensor
    """[matrices]"""


def group_rows(choices: Tensor, num_matrices: int) -> Groups:
    """Sort the entries of [tokens, choices] by the matrix that they name, each once a token."""
    capacity = choices.shape[0]
    groups = Groups(choices.new_empty(num_matrices, capacity), choices.new_empty(num_matrices))
    _group_rows[(num_matrices,)](*groups, choices, choices.numel(), capacity, BLOCK=1024)
    return groups


def multiply(
    out: Tensor,
    x: Tensor,
    matrix: AnyMatrix,
    invariant: bool,
    *,
    bias: Tensor | None = None,
    groups: Groups | None = None,
    epilogue: AddNorm | Gate | None = None,
) -> Tensor | None:
    """Writes `x @ matrix.T + bias`, after any `epilogue`, to `out`.

    `x` is contiguous. `out` may be some columns of a tensor, and have several consecutive rows for
    each row of `x`. With `groups`, `matrix` and `bias` are stacks. After an `AddNorm`, the result
    is the `squares` that a `Gate` takes.
    """
    (rows, width), (outputs, line), inputs = out.shape, matrix.values.shape[-2:], x.shape[1]
    if not rows:
        return None
    if groups is None and isinstance(matrix, Matrix) and matrix.column_order is not None:
        x = x.index_select(1, matrix.column_order)  # once here, rather than in every tile
        matrix = matrix._replace(column_order=None)
    matrices, capacity = (1, 0) if groups is None else groups.members.shape
    bits = 8 * matrix.values.itemsize * line // inputs
    is_lookup = isinstance(matrix, LookupMatrix) and bits < 8
    kind = "" if epilogue is None else type(epilogue).__name__
    group = block = inputs if matrix.scales is None else inputs // matrix.scales.shape[-1]
    fp8_group = input_group(inputs, inputs // group) if matrix.values.dtype == FP8 else 0
    shape = Shape(outputs, inputs, matrices, x.dtype, bits, is_lookup, kind, fp8_group)
    tile = TILES.choose(x.device, shape, rows, invariant)
    grid = row_tiles(tile, matrices, rows), ceil_div(outputs, tile.outputs), tile.parts

    x, x_scales = round_inputs(x, fp8_group) if tile.rounds_first else (x, None)
    parts = arrived = None
    if tile.parts > 1:
        parts = out.new_empty(math.prod(grid), tile.rows, tile.outputs, dtype=torch.float32)
        arrived = arrivals(x.device)
    sum_and_norm: tuple[Tensor | None, float, Tensor | None, Tensor | None] = None, 0.0, None, None
    activation, squares, eps = 0, None, 0.0
    if isinstance(epilogue, AddNorm):
        sum_and_norm, squares = epilogue, out.new_empty(rows, grid[1], dtype=torch.float32)
    elif isinstance(epilogue, Gate):
        activation = ACTIVATION_CODES[epilogue.activation]
        squares, eps = epilogue.squares, epilogue.eps
    sums = 1 if squares is None else squares.shape[1]
    if isinstance(matrix, LookupMatrix) and matrix.scale_factors is not None:
        block = inputs // matrix.scale_factors.shape[-1]
    _product[(*grid,)](
        *(out, x, x_scales, matrix.values, *as_fields(matrix), bias, *(groups or (None, None))),
        *(parts, arrived, *sum_and_norm, squares, eps),
        *(rows, capacity, matrices, outputs, width, out.stride(0)),
        INPUTS=inputs,
        REPEATS=rows // x.shape[0],
        MATRICES=power_of_two(matrices),
        BITS=bits,
        GROUP=group,
        BLOCK=block,
        RUN=math.gcd(group, tile.depth),
        ACTIVATION=activation,
        SUMS=sums,
        SUMS_BLOCK=power_of_two(sums),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # or the compiler might fuse other pairs of ops in another tile
    )
    return squares


@triton.jit(do_not_specialize=["num_choices", "capacity"])
def _group_rows(
    members: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    num_choices: tl.tensor,
    capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    matrix = tl.program_id(0)
    count = tl.full([], 0, tl.int32)
    for start in range(0, num_choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        chosen = tl.where(tl.load(choices + at, at < num_choices, -1) == matrix, 1, 0)
        tl.store(members + matrix * capacity + count + tl.cumsum(chosen, 0) - 1, at, chosen > 0)
        count += tl.sum(chosen, 0)
    tl.store(counts + matrix, count)


@triton.jit(do_not_specialize=["num_rows", "capacity", "num_matrices"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: "tl.tensor | None",
    values: tl.tensor,
    scales: "tl.tensor | None",
    offsets: "tl.tensor | None",
    scale_factors: "tl.tensor | None",
    offset_factors: "tl.tensor | None",
    levels: "tl.tensor | None",
    column_order: "tl.tensor | None",
    bias: "tl.tensor | None",
    members: "tl.tensor | None",
    counts: "tl.tensor | None",
    parts: "tl.tensor | None",
    arrived: "tl.tensor | None",
    residual: "tl.tensor | None",
    scale: tl.tensor,
    gain: "tl.tensor | None",
    weighted: "tl.tensor | None",
    squares: "tl.tensor | None",
    eps: tl.tensor,
    num_rows: tl.tensor,
    capacity: tl.tensor,
    num_matrices: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    INPUTS: tl.constexpr,
    REPEATS: tl.constexpr,
    MATRICES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUMS: tl.constexpr,
    SUMS_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, part, num_parts = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    if members is not None and counts is not None:
        every = tl.arange(0, MATRICES)
        tiles = tl.cdiv(tl.load(counts + every, every < num_matrices, 0), ROWS)
        before = tl.cumsum(tiles, 0) <= tile
        matrix = tl.sum(before.to(tl.int64), 0)
        if matrix >= num_matrices:
            return
        places = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = places < tl.load(counts + matrix)
        rows = tl.load(members + matrix * capacity + places, live, 0)
    else:
        matrix = tl.full([], 0, tl.int64)
        rows = tile * ROWS + tl.arange(0, ROWS)
        live = rows < num_rows
    lines = matrix * outputs + weight_lines(width, ACTIVATION > 0, OUTPUTS)
    sources = x + (rows // REPEATS).to(tl.int64)[:, None] * INPUTS
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    first, last = STEPS * part // num_parts, STEPS * (part + 1) // num_parts

    # The weights are the left operand, which tensor cores take from registers, and whose side of
    # the tile must be long. So the tile is [lines, rows], where a line is a row of the matrix.
    if scales is not None and values.dtype.element_ty == tl.float8e4nv:
        total = multiply_in_fp8(
            x,
            x_scales,
            (rows // REPEATS).to(tl.int64),
            live,
            values,
            scales,
            lines,
            first,
            last,
            INPUTS,
            GROUP,
            DEPTH,
            STAGES,
        )
    else:
        total = tl.full([OUTPUTS, ROWS], 0, tl.float32)
        for step in range(first, last):
            depths = (step * DEPTH + tl.arange(0, DEPTH))[None, :]
            order = depths
            if column_order is not None:
                order = tl.load(column_order + matrix * INPUTS + depths, depths < INPUTS, 0)
            right = tl.load(sources + order, live[:, None] & (depths < INPUTS), 0.0)
            if scales is not None:
                left = dequantize(
                    values,
                    scales,
                    offsets,
                    scale_factors,
                    offset_factors,
                    levels,
                    lines,
                    step,
                    right.dtype,
                    INPUTS,
                    BITS,
                    GROUP,
                    BLOCK,
                    RUN,
                    DEPTH,
                )
            else:
                left = tl.load(values + lines[:, None] * INPUTS + depths, depths < INPUTS, 0.0)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")

    total = tl.trans(total)
    if parts is not None and arrived is not None:
        total, live = sum_if_last(total, live, parts, arrived)
    finish(
        total,
        rows,
        live,
        lines,
        out,
        out_stride,
        width,
        bias,
        residual,
        scale,
        gain,
        weighted,
        squares,
        eps,
        INPUTS,
        ACTIVATION,
        SUMS,
        SUMS_BLOCK,
    )
