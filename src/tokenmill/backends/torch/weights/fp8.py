"""Matmuls in which the inputs are 8-bit floats too: the rounding, in plain PyTorch.

A matrix whose values have the type `FP8` is multiplied so. FP8 weights for inputs that stay as they
are, the weight-only scheme, are a `LookupMatrix`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.torch.weights.lookup import LookupMatrix
from tokenmill.checkpoints.coded import CodedFormat

FP8 = torch.float8_e4m3fn
WEIGHT_ONLY, WITH_INPUTS = "e4m3", "e4m3 (W8A8)"
"""The names of the two schemes in `Backend.arithmetic`."""
LEAST_CAPABILITY = 89
"""Of a GPU with FP8 tensor cores."""
LARGEST = 448.0
LEAST_PEAK = 1e-20
"""Stands in for the largest number of a group of zeros."""
_GROUP = 128
LEAST_GROUP = 32
"""The inputs that one instruction of the tensor cores takes."""


def suits_tensor_cores(format: CodedFormat, inputs: int) -> bool:
    """Whether a checkpoint's matrix can be multiplied in FP8, and is meant to be."""
    group = input_group(inputs, inputs // format.group_size)
    return format.name == "e4m3" and format.rounds_inputs and group >= LEAST_GROUP


def input_group(inputs: int, num_scales: int) -> int:
    """How many inputs share a scale, where a row of weights has `num_scales`."""
    return _GROUP if num_scales == 1 else math.gcd(inputs // num_scales, _GROUP)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and a float32 scale for each row, which takes its largest number to 448."""
    wide = x.float()
    peaks = wide.abs().amax(dim=-1, keepdim=True).clamp(min=LEAST_PEAK)
    # A short factor makes the products exact, and hides the last bits of the division. So a kernel
    # with a fast, approximate division gets the same codes.
    factors = (LARGEST / peaks).bfloat16().float()
    return (wide * factors).to(FP8), 1 / factors


def rounded_inputs(x: Tensor, num_scales: int) -> Tensor:
    """[rows, inputs] as a matmul in FP8 sees them, in float32. See `input_group`."""
    rows, inputs = x.shape
    group = input_group(inputs, num_scales)
    padded = functional.pad(x, (0, -inputs % group))
    codes, scales = round_to_fp8(padded.reshape(rows, padded.shape[1] // group, group))
    return (codes.float() * scales).flatten(1)[:, :inputs]


def as_lookup(codes: Tensor, scales: Tensor) -> LookupMatrix:
    every = torch.arange(256, device=codes.device).to(torch.uint8)
    levels = every.view(FP8).float().nan_to_num(0)
    return LookupMatrix(codes.view(torch.uint8), scales, None, None, None, levels)
