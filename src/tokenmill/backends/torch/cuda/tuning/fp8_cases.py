"""What the cases of matmuls in FP8 need, since rounding to it magnifies any last bit."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.torch.weights.fp8 import FP8, LARGEST, LEAST_GROUP

FP8_TOLERANCE = 2**-4
"""For any dtype, as the tensor cores' sums are short."""
FP8_CHAIN_TOLERANCE = 2**-3
"""For two matmuls in a row. Some inputs of the second get the code next to the reference's, which
is at most this far from it."""


def has_fp8(arguments: object) -> bool:
    if isinstance(arguments, list | tuple):
        return any(map(has_fp8, arguments))
    return isinstance(arguments, Tensor) and arguments.dtype == FP8


def exact_in_fp8(x: Tensor) -> Tensor:
    """Rows much like these, which lose nothing whether groups or whole rows share a scale.

    Each of the smallest groups is FP8 times a power of two, and begins with the largest code.
    """
    rows, inputs = x.shape
    groups = functional.pad(x.float(), (0, -inputs % LEAST_GROUP)).view(rows, -1, LEAST_GROUP)
    scales = (groups.abs().amax(dim=2, keepdim=True) / LARGEST).log2().ceil().exp2()
    codes = (groups / scales).nan_to_num(0).to(FP8).float()
    codes[..., 0] = torch.where(codes[..., 0] < 0, -LARGEST, LARGEST)
    return (codes * scales).flatten(1)[:, :inputs].to(x.dtype).contiguous()
