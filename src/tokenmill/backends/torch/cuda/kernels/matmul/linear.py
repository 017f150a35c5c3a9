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
from tokenmill.backends.torch.cuda.kernels.matmul import fp8
from tokenmill.backends.torch.cuda.kernels.matmul.epilogue import AddNorm, Gate
from tokenmill.backends.torch.cuda.kernels.matmul.product import multiply
from tokenmill.backends.torch.cuda.kernels.norm import add_norm
from tokenmill.backends.torch.cuda.tuning.tiles import Tiles
from tokenmill.backends.torch.opaque import opaque
from tokenmill.backends.torch.weights.matrix import AnyMatrix, from_fields

_MOST_FUSED_ROWS = 512
"""Beyond the steps that decode, a launch matters less than the speed of cuBLAS."""


def _libraries(
    shape: tuple[int, int, torch.dtype], rows: int, invariant: bool, specs: Specs
) -> list[str]:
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
    if not invariant and fp8.prefers_cublas(x, matrix):
        fp8.cublas_matmul(out, x, matrix, bias)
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
    """`activation(gates) * values`, of a matmul that gives the gates and then the values."""
    matrix = from_fields(values, fields)
    if _uses_cublas(x, matrix, invariant):
        activate(out, _cublas_matmul(x, matrix, bias), activation)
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
    if _uses_cublas(x, matrix, invariant):
        update = _cublas_matmul(x, matrix, bias)
        add_norm(between, total, update, residual, gain, None, scale, eps, False)
        gated_product(out, between, gated_values, gated_fields, gated_bias, activation, invariant)
        return
    first = AddNorm(residual, scale, gain, between)
    squares = multiply(total, x, matrix, invariant, bias=bias, epilogue=first)
    gated_matrix, second = from_fields(gated_values, gated_fields), Gate(activation, squares, eps)
    multiply(out, between, gated_matrix, invariant, bias=gated_bias, epilogue=second)


def _uses_cublas(x: Tensor, matrix: AnyMatrix, invariant: bool) -> bool:
    """If so, what follows the matmul needs a launch of its own."""
    if invariant or not len(x):
        return False
    if matrix.scales is not None:
        return fp8.prefers_cublas(x, matrix)
    outputs, inputs = matrix.values.shape
    return _LIBRARIES.choose(x.device, (outputs, inputs, x.dtype), len(x), False) == "cuBLAS"


def _cublas_matmul(x: Tensor, matrix: AnyMatrix, bias: Tensor | None) -> Tensor:
    if matrix.scales is None:
        return functional.linear(x, matrix.values, bias)
    return fp8.cublas_matmul(x.new_empty(len(x), len(matrix.values)), x, matrix, bias)
