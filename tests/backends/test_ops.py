"""The native kernels against the PyTorch reference: the shared suites, and the weight formats."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from tests.backends import op_suites
from tests.backends.mixture_suite import MixtureSuite
from tests.support.ops import (
    NATIVE_CACHES,
    NATIVE_FORMATS,
    Subject,
    error,
    linear,
    make_adapter,
    make_batch,
    normal,
    projection,
    quantized,
    stored,
    tokens,
    weights,
)
from tokenmill.backends.ops import AttentionSpec
from tokenmill.checkpoints.checkpoint import QuantizedMatrix
from tokenmill.config.sections import AdapterLimits
from tokenmill.errors import CheckpointError
from tokenmill.models.weights import sensitive

pytestmark = pytest.mark.usefixtures("instruction_set")
NATIVE = Subject()


class TestProducts(op_suites.ProductSuite):
    @pytest.fixture(params=NATIVE_FORMATS)
    def subject(self, request):
        return NATIVE_FORMATS[request.param]


class TestMixture(MixtureSuite):
    @pytest.fixture(params=["float32", "auto", "int8"])
    def subject(self, request):
        return NATIVE_FORMATS[request.param]


class TestOtherOps(op_suites.RowSuite, op_suites.ShortConvSuite):
    @pytest.fixture
    def subject(self):
        return NATIVE


class TestAttention(op_suites.AttentionSuite):
    @pytest.fixture(params=NATIVE_CACHES)
    def subject(self, request):
        return NATIVE_CACHES[request.param]

    @pytest.mark.parametrize("dim", [16, 256, 512])
    @pytest.mark.parametrize("size", [1e-3, -1.0, 6e4])
    def test_equal_numbers_fill_every_sum_without_overflow(self, subject, dim, size):
        """Every key is parallel to every query, and every value has the same weight."""
        piece = op_suites.attention(AttentionSpec(1, 1, dim, 1e-3), 0)
        qkv = np.full((300, 3 * dim), size, np.float16).astype(np.float32)
        actual = subject.start(*piece).forward(tokens(300), qkv)
        assert error(actual, qkv[:, :dim]) < 2 * subject.attention_bound

    def test_the_key_that_matches_a_query_exactly_wins(self, subject):
        piece = op_suites.attention(AttentionSpec(1, 1, 64, 2.0), 0)
        signs, values = np.sign(normal(200, 64)), normal(200, 64, seed=1)
        actual = subject.start(*piece).forward(tokens(200), np.hstack([signs, signs, values]))
        assert error(actual, values.astype(subject.cache_dtype)) < subject.attention_bound

    def test_zeros_attend_to_zeros(self, subject):
        piece = op_suites.attention(AttentionSpec(2, 1, 16, 1.0), 8)
        assert not subject.start(*piece).forward(tokens(140), np.zeros((140, 64), "f4")).any()

    def test_a_sink_with_a_tiny_value_leaves_the_others_their_precision(self, subject):
        """The first token takes nearly all the weight, as in trained models, and adds little."""
        piece = op_suites.attention(AttentionSpec(1, 1, 64, 0.125), 0)
        qkv = normal(128, 192)
        qkv[:, 0], qkv[:, 64], qkv[0, 64] = 8, 0, 10
        qkv[0, 128:] *= 1e-3
        runners = subject.start(*piece), subject.reference(*piece)
        actual, expected = (runner.forward(tokens(128), qkv) for runner in runners)
        assert error(actual, expected) < subject.attention_bound


def test_a_large_dimension_of_the_keys_does_not_take_up_their_eight_bits():
    """Without spreading it out, the other dimensions would get steps of 30 / 127, and err by 7%."""
    subject, piece = NATIVE_CACHES["int8"], op_suites.attention(AttentionSpec(1, 1, 64, 0.125), 0)
    qkv = normal(200, 192)
    qkv[:, 64 + 5] += 30
    runners = subject.start(*piece), subject.reference(*piece)
    actual, expected = (runner.forward(tokens(200), qkv) for runner in runners)
    assert error(actual, expected) < 0.025


def product(*matrices):
    return linear(lambda ops: ops.linear(*map(projection, matrices)))


def gated(gate, up):
    return linear(lambda ops: ops.gated_linear(projection(gate), projection(up), "silu"))


def compare_rows(matrix, bound):
    def build(ops):
        layer = ops.embedding(stored(matrix))
        return lambda batch, x: layer(batch.token_ids)

    NATIVE.compare(build, make_batch((0, 0, 37), token_ids=range(37)), bound=bound)


def shuffled(matrix, seed):
    order = np.random.default_rng(seed).permutation(matrix.codes.shape[1])
    return replace(matrix, column_order=order.astype(np.int32))


@pytest.mark.parametrize("source", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_weights_may_be_stored_in_any_float_type(source):
    build = product(weights(37, 40).astype(source))
    NATIVE.compare(build, tokens(4), normal(4, 40), bound=2.2e-4)


@pytest.mark.parametrize("activation", op_suites.ACTIVATIONS)
def test_activations_hold_over_the_whole_range(activation):
    sizes = np.geomspace(1e-6, 1e6, 300, dtype=np.float32)
    x = np.concatenate([sizes, -sizes, [0, np.nan]], dtype=np.float32)[:, None]
    build = linear(lambda ops: ops.linear(projection(np.ones((1, 1), "f4")), activation=activation))
    runners = NATIVE.start(build, 1, dtype="float32"), NATIVE.reference(build, 1)
    actual, expected = (runner.forward(tokens(len(x)), x) for runner in runners)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("group", [16, 32, 128, 384])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_quantized_weights_keep_their_grid(bits, group, offsets):
    matrix = quantized(bits, group, offsets)
    # Only the scales are rounded, to float16; a product also rounds its activations to 8 bits.
    compare_rows(matrix, bound=4e-4)
    NATIVE.compare(product(matrix), tokens(9), normal(9, 384), bound=1e-2)


def test_stored_columns_may_be_in_any_order():
    plain = quantized(4, 128, True, 48)
    a, b, x = shuffled(plain, 0), shuffled(plain, 1), normal(5, 384)
    NATIVE.compare(product(a, a, b, plain), tokens(5), x, bound=1e-2)
    NATIVE.compare(gated(a, a), tokens(5), x, bound=2e-2)
    NATIVE.compare(gated(a, b), tokens(5), x, bound=1e-3)
    compare_rows(a, bound=4e-4)


def test_each_expert_may_have_its_own_format_and_order_of_columns():
    def make(outputs, inputs, seed):
        expert = seed // 3
        if expert == 3:
            return weights(outputs, inputs, seed=seed) / 256
        return shuffled(quantized((4, 6, 8)[expert], 16, True, outputs, inputs, seed), expert)

    build = op_suites.mixture(op_suites.experts(4, 2, 64, 48, make=make))
    NATIVE.compare(build, tokens(21), normal(21, 64), bound=3e-2)


def test_an_adapter_reads_its_inputs_in_their_own_order():
    part = projection(shuffled(quantized(4, 128, True), 0), module="part")
    build, adapter = linear(lambda ops: ops.linear(part)), make_adapter(8, part)
    outputs = []
    for start in (NATIVE.start, NATIVE.reference):
        runner = start(build, 384, adapters=AdapterLimits(1, 8))
        runner.load_adapter(0, adapter)
        outputs.append(runner.forward(make_batch((0, 0, 5), slots=[0]), normal(5, 384)))
    assert error(*outputs) < 1e-3


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_an_adapter_keeps_its_precision_outside_the_range_of_float16(size):
    part = projection(np.zeros((20, 40), np.float32), module="part")
    adapter, x = make_adapter(5, part), normal(3, 40)
    down, up = adapter.deltas["part"]
    down *= np.float32(size)
    up[:, 1:] /= np.float32(size)
    up[:, 0] = 0
    runner = NATIVE.start(linear(lambda ops: ops.linear(part)), 40, adapters=AdapterLimits(1, 5))
    runner.load_adapter(0, adapter)
    assert error(runner.forward(make_batch((0, 0, 3), slots=[0]), x), x @ down.T @ up.T) < 4.5e-4


def test_int4_keeps_the_precision_of_small_weights_on_large_inputs():
    sizes = np.where(np.arange(256) % 16, 1, 1 / 16).astype(np.float32)
    part = projection(weights(300, 256) * sizes)
    build = linear(lambda ops: ops.linear(part, activation="relu"))
    NATIVE_FORMATS["int4"].compare(build, tokens(8), normal(8, 256) / sizes, bound=1.1e-1)


def test_int4_gives_a_sensitive_part_of_a_linear_layer_a_fifth_bit():
    matrix, x = weights(64, 256), normal(16, 256)
    build = linear(lambda ops: ops.linear(projection(matrix), sensitive(projection(matrix))))
    both = NATIVE_FORMATS["int4"].start(build, 256).forward(tokens(16), x)
    first, last = (error(half, x @ matrix.T) for half in np.hsplit(both, 2))
    assert 5.5e-2 < first < 1.1e-1
    assert last < 5.5e-2


def test_int8_sums_do_not_overflow_on_parallel_vectors():
    patterns = [np.arange(64) % period < run for period in (2, 4, 8, 32) for run in (1, 2, 8)]
    rows = np.array(patterns + [np.roll(p, 2) for p in patterns], np.float32)
    rows = np.concatenate([rows, -rows])
    NATIVE_FORMATS["int8"].compare(product(rows), tokens(len(rows)), rows, bound=1.2e-2)


@pytest.mark.parametrize(
    ("options", "value"),
    [({}, np.nan), ({"quantization": "int4"}, -np.inf), ({"dtype": "float16"}, 1e5)],
)
def test_a_weight_that_cannot_be_held_is_refused(options, value):
    matrix = normal(37, 70)
    matrix[36, 69] = value
    with pytest.raises(CheckpointError, match=r"'tensor\d+' has a weight that is NaN"):
        NATIVE.start(product(matrix), 70, **options)


def test_parts_may_differ_in_format():
    gate, up, x = quantized(4, 32, True, 48), quantized(6, 16, False, 48), normal(5, 384)
    NATIVE.compare(product(gate, gate, up), tokens(5), x, bound=1e-2)
    NATIVE.compare(gated(gate, up), tokens(5), x, bound=1e-3)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_codes_do_not_overflow(bits, sign):
    codes = np.repeat(np.array([[0], [2**bits - 1]], np.uint8), 512, axis=1)
    matrix = QuantizedMatrix(bits, codes, np.ones((2, 1), np.float32))
    NATIVE.compare(product(matrix), tokens(2), np.full((2, 512), sign, np.float32), bound=2e-4)


@pytest.mark.parametrize("magnitude", [2.0**-60, 1.0, 2.0**40])
def test_parallel_vectors_of_any_magnitude_do_not_overflow(magnitude):
    rows = np.stack([np.ones(1024), np.eye(1024)[5], -np.ones(1024), np.zeros(1024)])
    rows = (rows * magnitude).astype(np.float32)
    NATIVE.compare(product(rows.astype(ml_dtypes.bfloat16)), tokens(4), rows, bound=1e-3)
