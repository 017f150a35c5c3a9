"""Linear layers with what follows them. They choose by the count of rows, so each is `opaque`.

Each takes a matrix as its `values` and `as_fields`. If `invariant`, a row's bits do not depend on
the other rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill.backends.torch.cuda.gpu import Specs
from tokenmill.backends.torch.cuda.kernels.activation import activate
from tokenmill.backends.torch.cuda.kernels.matmul.epilogue import AddNorm, Gate
from tokenmill.backends.torch.cuda.kernels.matmul.fp8 import cublas_product, prefers_cublas
from tokenmill.backends.torch.cuda.kernels.matmul.product import multiply
from tokenmill.backends.torch.cuda.kernels.norm import add_norm
from tokenmill.backends.torch.cuda.tuning.tiles import Tiles
from tokenmill.backends.torch.matrix import AnyMatrix, from_fields
from tokenmill.backends.torch.opaque import opaque

_MOST_FUSED_ROWS = 512
"""Beyond the steps that decode, a launch matters less than the speed of cuBLAS."""


def _libraries(shape: tuple[int, ...], rows: int, invariant: bool, specs: Specs) -> list[str]:
    return ["Triton", "cuBLAS"] if rows <= _MOST_FUSED_ROWS else ["cuBLAS"]


_LIBRARIES = Tiles("fusion", _libraries)


@opaque("triton_product", mutates=("out",))
def product(
    out: Tensor,
    x: Tensor,
    values: Tensor,
    fields: Sequence[Tensor | None],
    bias: Tensor | None,
    invariant: bool,
) -> None:
    """`x @ matrix.T + bias`."""
    matrix = from_fields(values, fields)
    if not invariant and prefers_cublas(x, matrix):
        cublas_product(out, x, matrix, bias)
    else:
        multiply(out, x, matrix, invariant, bias=bias)


@opaque("triton_gated_product", mutates=("out",))
def gated_product(
    out: Tensor,
    x: Tensor,
    values: Tensor,
    fields: Sequence[Tensor | None],
    bias: Tensor | None,
    activation: str,
    invariant: bool,
) -> None:
    """`activation(gates) * values`, of a product that gives the gates and then the values."""
    matrix = from_fields(values, fields)
    if _is_unfused(x, matrix, invariant):
        activate(out, _unfused_product(x, matrix, bias), activation)
    else:
        multiply(out, x, matrix, invariant, bias=bias, epilogue=Gate(activation))


@opaque("triton_product_norm_gated", mutates=("out", "total"))
def product_norm_gated(
    out: Tensor,
    total: Tensor,
    x: Tensor,
    residual: Tensor,
    values: Tensor,
    fields: Sequence[Tensor | None],
    bias: Tensor | None,
    scale: float,
    gain: Tensor,
    eps: float,
    gated_values: Tensor,
    gated_fields: Sequence[Tensor | None],
    gated_bias: Tensor | None,
    activation: str,
    invariant: bool,
) -> None:
    """`total` is `residual + product * scale`, and `out` the `gated_product` of its RMSNorm."""
    matrix, between = from_fields(values, fields), torch.empty_like(total)
    if _is_unfused(x, matrix, invariant):
        update = _unfused_product(x, matrix, bias)
        add_norm(between, total, update, residual, gain, None, scale, eps, False)
        gated_product(out, between, gated_values, gated_fields, gated_bias, activation, invariant)
        return
    first = AddNorm(residual, scale, gain, between)
    second = Gate(activation, multiply(total, x, matrix, invariant, bias=bias, epilogue=first), eps)
    gated_matrix = from_fields(gated_values, gated_fields)
    multiply(out, between, gated_matrix, invariant, bias=gated_bias, epilogue=second)


def _is_unfused(x: Tensor, matrix: AnyMatrix, invariant: bool) -> bool:
    """Whether a library multiplies, and so what follows needs a launch of its own."""
    if invariant or matrix.scales is not None:
        return not invariant and prefers_cublas(x, matrix)
    return _LIBRARIES.choose(x.device, tuple(matrix.values.shape), len(x), False) == "cuBLAS"


def _unfused_product(x: Tensor, matrix: AnyMatrix, bias: Tensor | None) -> Tensor:
    if matrix.scales is None:
        return functional.linear(x, matrix.values, bias)
    return cublas_product(x.new_empty(len(x), len(matrix.values)), x, matrix, bias)
