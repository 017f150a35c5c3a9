"""The matmuls that cuBLAS cannot do: of quantized weights, in groups, or batch-invariant."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.cuda.kernels.activation import sum_parts
from tokenmill.backends.torch.cuda.kernels.grid import ceil_div, power_of_two
from tokenmill.backends.torch.lookup import LookupMatrix
from tokenmill.backends.torch.opaque import opaque
from tokenmill.backends.torch.weights import AnyMatrix, as_fields, from_fields

_BITS = {torch.int8: 8, torch.uint8: 4}
_ENOUGH_PROGRAMS = 256
"""About two for each multiprocessor. A matmul with fewer tiles is split over its inputs."""


class Groups(NamedTuple):
    """Which rows of the output each matrix of a stack computes."""

    members: Tensor
    """[matrices, capacity]"""
    counts: Tensor
    """[matrices]"""


@opaque("triton_product", mutates=("out",))
def product(
    out: Tensor,
    x: Tensor,
    values: Tensor,
    fields: Sequence[Tensor | None],
    bias: Tensor | None,
    invariant: bool,
) -> None:
    """`x @ matrix.T + bias`. If `invariant`, a row's bits do not depend on the other rows."""
    multiply(out, x, from_fields(values, fields), invariant, bias=bias)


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
) -> None:
    """`out` may be some columns of a tensor, and have several consecutive rows for each of `x`.

    `matrix` and `bias` are stacks exactly if there are `groups`.
    """
    (rows, outputs), inputs = out.shape, x.shape[1]
    if not rows:
        return
    matrices, capacity = (1, 0) if groups is None else groups.members.shape
    tile_rows, tile_outputs, depth, warps = _tile(x, rows // matrices, invariant)
    # Each group may end in a tile that is not full.
    row_tiles = min(ceil_div(rows, tile_rows) + matrices - 1, rows)
    output_tiles = ceil_div(outputs, tile_outputs)
    wanted = min(_ENOUGH_PROGRAMS // (row_tiles * output_tiles), inputs // 512, 8)
    parts = 1 if invariant else max(wanted, 1)
    target = out if parts == 1 else out.new_empty(rows * parts, outputs, dtype=torch.float32)
    group = 1 if matrix.scales is None else inputs // matrix.scales.shape[-1]
    bits, block, stages = _BITS.get(matrix.values.dtype, 0), inputs, 3
    if isinstance(matrix, LookupMatrix):
        # The levels that are looked up are staged too, and three stages outgrow shared memory.
        bits, stages = matrix.bits, 2
        block //= 1 if matrix.scale_factors is None else matrix.scale_factors.shape[-1]
    _product[(row_tiles, output_tiles, parts)](
        *(target, x, matrix.values, *as_fields(matrix), bias, *(groups or (None, None))),
        *(rows, capacity, matrices, outputs, inputs, matrix.values.shape[-1], target.stride(0)),
        REPEATS=rows // x.shape[0],
        MATRICES=power_of_two(matrices),
        BITS=bits,
        GROUP=group,
        BLOCK=block,
        RUN=math.gcd(group, depth),
        ROWS=tile_rows,
        OUTPUTS=tile_outputs,
        DEPTH=depth,
        num_warps=warps,
        num_stages=stages if x.itemsize == 2 else 1,
    )
    if parts > 1:
        sum_parts(out, target.view(rows, parts, outputs))


def _tile(x: Tensor, rows: int, invariant: bool) -> tuple[int, int, int, int]:
    """The rows, outputs and inputs of a tile, and its warps."""
    if x.itemsize == 4:  # exact float32 has no tensor cores
        return 16, 64, 32, 8
    if invariant or 16 < rows <= 128:
        return 64, 64, 128, 4
    return (16, 64, 128, 4) if rows <= 16 else (128, 128, 64, 8)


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


@triton.jit
def _load_scales(
    scales: tl.tensor,
    factors: "tl.tensor | None",
    lines: tl.tensor,
    runs: tl.tensor,
    inputs: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The scale or the offset of each line, for the runs that start at these inputs."""
    at = lines[:, None, None] * (inputs // GROUP) + runs // GROUP
    found = tl.load(scales + at, runs < inputs, 0).to(tl.float32)
    if factors is not None:
        at = lines[:, None, None] * (inputs // BLOCK) + runs // BLOCK
        found *= tl.load(factors + at, runs < inputs, 0.0)
    return found


@triton.jit
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: "tl.tensor | None",
    scale_factors: "tl.tensor | None",
    offset_factors: "tl.tensor | None",
    levels: "tl.tensor | None",
    lines: tl.tensor,
    step: int,
    inputs: tl.tensor,
    line_size: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[lines, DEPTH] weights in float32. A group of inputs is made of whole runs."""
    bytes_at = (step * (DEPTH * BITS // 8) + tl.arange(0, DEPTH * BITS // 8))[None, :]
    whole = tl.load(codes + lines[:, None] * line_size + bytes_at, bytes_at < line_size, 0)
    whole = whole.to(tl.int32)
    if BITS < 8:
        whole = tl.interleave(whole & 15, whole >> 4)
    if BITS < 4:
        whole = tl.interleave(whole & 3, whole >> 2)
    if levels is not None:
        values = tl.load(levels + whole)
    else:
        whole += 128 if BITS == 8 else 0
        # These are the bits of 2**23 + whole. A conversion instruction is several times slower.
        values = (whole | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + (1 << (BITS - 1)))
    runs = (step * DEPTH + tl.arange(0, DEPTH // RUN) * RUN)[None, :, None]
    values = tl.reshape(values, [lines.shape[0], DEPTH // RUN, RUN])
    values *= _load_scales(scales, scale_factors, lines, runs, inputs, GROUP, BLOCK)
    if offsets is not None:
        values += _load_scales(offsets, offset_factors, lines, runs, inputs, GROUP, BLOCK)
    return tl.reshape(values, [lines.shape[0], DEPTH])


@triton.jit(do_not_specialize=["num_rows", "capacity", "num_matrices"])
def _product(
    out: tl.tensor,
    x: tl.tensor,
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
    num_rows: tl.tensor,
    capacity: tl.tensor,
    num_matrices: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    line_size: tl.tensor,
    out_stride: tl.tensor,
    REPEATS: tl.constexpr,
    MATRICES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, part, parts = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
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
    wanted = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    columns = wanted % outputs  # the last tile wraps around, so that its loads need no mask
    lines = matrix * outputs + columns
    sources = x + (rows // REPEATS).to(tl.int64)[:, None] * inputs
    steps = tl.cdiv(inputs, DEPTH)

    # The weights are the left operand, which tensor cores take from registers, and whose side of
    # the tile must be long.
    total = tl.full([OUTPUTS, ROWS], 0, tl.float32)
    for step in range(steps * part // parts, steps * (part + 1) // parts):
        depths = (step * DEPTH + tl.arange(0, DEPTH))[None, :]
        order = depths
        if column_order is not None:
            order = tl.load(column_order + matrix * inputs + depths, depths < inputs, 0)
        right = tl.load(sources + order, live[:, None] & (depths < inputs), 0.0)
        if scales is not None:
            left = _decode(
                values,
                scales,
                offsets,
                scale_factors,
                offset_factors,
                levels,
                lines,
                step,
                inputs,
                line_size,
                BITS,
                GROUP,
                BLOCK,
                RUN,
                DEPTH,
            ).to(right.dtype)
        else:
            left = tl.load(values + lines[:, None] * line_size + depths, depths < inputs, 0.0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")

    if bias is not None:
        total += tl.where(part == 0, tl.load(bias + lines).to(tl.float32), 0.0)[:, None]
    targets = out + (rows.to(tl.int64) * parts + part)[None, :] * out_stride + wanted[:, None]
    tl.store(targets, total, live[None, :] & (wanted < outputs)[:, None])
