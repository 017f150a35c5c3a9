from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.ops import error, normal, quantized, stored
from tokenmill.backends.torch.weights.loading import Weights
from tokenmill.errors import CheckpointError


def loader(quantization=None):
    return Weights(torch.float32, torch.device("cpu"), quantization)


def dense(matrix):
    return matrix.dense(torch.float32).numpy()


def bits_per_weight(matrix, count):
    return 8 * sum(field.nbytes for field in matrix if field is not None) / count


def shuffled(matrix, seed):
    order = np.random.default_rng(seed).permutation(matrix.codes.shape[1]).astype(np.int32)
    return replace(matrix, column_order=order)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize(
    ("bits", "group"), [(2, 16), (3, 128), (4, 32), (5, 32), (6, 16), (8, 384)]
)
def test_a_checkpoints_codes_keep_their_grid_and_stay_integers(bits, group, offsets):
    data = shuffled(quantized(bits, group, offsets), 0)
    matrix = loader("int4").side_by_side([stored(data)])[0]
    assert error(dense(matrix), data.dequantize()) < 1e-6
    assert matrix.values.nbytes == data.codes.size // (2 if bits <= 4 else 1)


@pytest.mark.parametrize(("name", "bits", "bound"), [("int8", 8.25, 0.007), ("int4", 5, 0.09)])
def test_quantizing_costs_what_the_step_size_predicts(name, bits, bound):
    data = normal(40, 256) * np.geomspace(1e-12, 1e6, 40, dtype="f4")[:, None]
    matrix = loader(name).side_by_side([stored(data)])[0]
    assert bits_per_weight(matrix, data.size) == bits
    assert max(map(error, dense(matrix), data)) < 1.2 * bound
    assert loader(name).token_table(stored(data)).values.dtype == torch.int8


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("columns", [1, 7, 54, 72])
def test_odd_widths_and_constant_rows(name, columns):
    data = np.stack([normal(columns), np.zeros(columns, "f4"), np.full(columns, -2, "f4")])
    rounded = dense(loader(name).side_by_side([stored(data)])[0])
    np.testing.assert_allclose(rounded[0], data[0], atol=0.2)
    np.testing.assert_allclose(rounded[1:], data[1:], atol=0.01)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_cannot_be_rounded_is_refused(value):
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        loader("int8").side_by_side([stored(np.full((2, 64), value, np.float32))])[0]


@pytest.mark.parametrize(
    ("second", "count"),
    [
        (shuffled(quantized(4, 32, True, seed=1), 0), 1),
        (shuffled(quantized(4, 32, True, seed=1), 1), 2),
        (shuffled(quantized(8, 32, True), 0), 2),
        (quantized(4, 32, True), 2),
    ],
)
def test_parts_are_joined_where_their_formats_allow(second, count):
    parts = [shuffled(quantized(4, 32, True), 0), second]
    expected = np.stack([part.dequantize() for part in parts])
    matrices = loader().side_by_side([stored(part) for part in parts])
    assert len(matrices) == count
    assert error(np.concatenate([dense(m) for m in matrices]), np.concatenate(expected)) < 1e-6
    stack = loader().stack([stored(part) for part in parts])
    assert error(np.stack([dense(stack.select(i)) for i in range(2)]), expected) < 1e-6
