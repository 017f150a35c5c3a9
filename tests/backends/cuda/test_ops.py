"""The Triton kernels against the PyTorch reference."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.backends import op_suites
from tests.backends.mixture_suite import MixtureSuite
from tests.backends.op_suites import CAUSAL, attention, experts, mixture, unit_inputs
from tests.support.coded import coded_projection
from tests.support.cuda import exhaustive, subject
from tests.support.ops import (
    NUM_BLOCKS,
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
from tokenmill.backends.batch import NONE
from tokenmill.backends.ops import AttentionSpec, ExpertsSpec, MlpSpec
from tokenmill.config.sections import BLOCK_SIZE, AdapterLimits

pytestmark = pytest.mark.usefixtures("no_warm_up")
HALF, INVARIANT = subject("float16"), subject("float16", deterministic=True)


class TestProducts(op_suites.ProductSuite):
    @pytest.fixture(
        params=[
            pytest.param(INVARIANT, id="float16-invariant"),
            pytest.param(subject("float16", "int4"), id="int4", marks=exhaustive),
            pytest.param(subject("bfloat16", "int8"), id="int8", marks=exhaustive),
            pytest.param(subject("bfloat16"), id="bfloat16", marks=exhaustive),
            pytest.param(subject("float32", deterministic=True), id="float32", marks=exhaustive),
        ]
    )
    def subject(self, request):
        return request.param


class TestMixture(MixtureSuite):
    @pytest.fixture
    def subject(self):
        return INVARIANT


class TestRows(op_suites.RowSuite):
    @pytest.fixture(params=["float32", pytest.param("bfloat16", marks=exhaustive)])
    def subject(self, request):
        return subject(request.param)


@exhaustive
class TestAttention(op_suites.AttentionSuite):
    @pytest.fixture
    def subject(self):
        return subject("bfloat16")


def spoil(runner, blocks):
    """Fills them with NaN, so that reading a slot that must not be read shows."""
    if blocks:
        runner.write_blocks(blocks, np.full_like(runner.read_blocks(blocks), 0xFF))


def run_steps(tested, spec, pairs, *steps):
    piece = attention(spec, pairs)
    runner, reference = tested.start(*piece), tested.reference(*piece)
    spoil(runner, range(NUM_BLOCKS))
    for seed, spans in enumerate(steps):
        batch = make_batch(*spans)
        for table, start, _ in spans:
            unseen = max(start - (spec.window or start + 1) + 1, 0) // BLOCK_SIZE
            spoil(runner, batch.block_tables[0, table, :unseen].tolist())
        qkv = normal(len(batch.positions), piece[1], seed=seed)
        actual, expected = runner.forward(batch, qkv), reference.forward(batch, qkv)
        assert error(actual, expected) < tested.attention_bound


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("partial rotary", "float16"),
        pytest.param("no rotary", "float16", marks=exhaustive),
        ("norms", "float32"),
        pytest.param("soft cap", "float32", marks=exhaustive),
        ("window of 5", "float16"),
    ],
)
def test_attention_of_mixed_spans_reads_no_unwritten_or_freed_slot(case, dtype):
    steps = [(0, 0, 70), (1, 0, 1)], [(1, 1, 4), (0, 70, 90)], [(0, 90, 91), (1, 4, 5)]
    run_steps(subject(dtype), *CAUSAL[case], *steps)


def test_attention_over_whole_sequences():
    run_steps(
        subject("float32"), AttentionSpec(2, 1, 10, 0.4, causal=False), 0, [(0, 0, 70), (1, 0, 5)]
    )


@exhaustive
@pytest.mark.parametrize("heads", [(32, 8, 64), (32, 8, 128), (8, 4, 256), (6, 6, 96), (40, 1, 16)])
@pytest.mark.usefixtures("full_size")
def test_attention_with_the_heads_of_real_models(heads):
    spec = AttentionSpec(*heads, heads[2] ** -0.5)
    steps = [(0, 0, 150), (1, 0, 2)], [(1, 2, 8), (0, 150, 151)], [(0, 151, 152)]
    run_steps(subject("bfloat16"), spec, heads[2] // 2, *steps)


def product(*matrices):
    return linear(lambda ops: ops.linear(*map(projection, matrices)))


def shuffled(matrix, seed):
    order = np.random.default_rng(seed).permutation(matrix.codes.shape[1])
    return replace(matrix, column_order=order.astype(np.int32))


def in_range(matrix):
    """With weights near 1, where float16 has all its digits."""
    size = np.float32(1000 / 2**matrix.bits)
    offsets = None if matrix.offsets is None else matrix.offsets * size
    return replace(matrix, scales=matrix.scales * size, offsets=offsets)


@pytest.mark.parametrize(
    ("bits", "group", "offsets", "rows", "inputs"),
    [
        (4, 32, True, 1, 1056),  # split over the inputs
        (4, 128, False, 20, 384),
        (4, 6, True, 3, 42),
        (3, 7, False, 3, 21),
        (5, 16, True, 130, 48),
        (8, 384, False, 2, 384),
        (8, 64, True, 5, 1088),
    ],
)
def test_quantized_weights_keep_their_grid(bits, group, offsets, rows, inputs):
    build = product(in_range(quantized(bits, group, offsets, 70, inputs)))
    HALF.compare(build, tokens(rows), normal(rows, inputs), bound=HALF.product_bound)


@pytest.mark.parametrize(
    ("name", "rows", "inputs"),
    [
        ("MXFP4", 1, 1056),
        ("NVFP4", 20, 192),
        ("IQ4_XS", 3, 512),
        ("Q2_K", 3, 512),
        ("E4M3", 3, 256),
    ],
)
def test_coded_weights_keep_their_codes(name, rows, inputs):
    parts = [coded_projection(name, 35, inputs, seed) for seed in range(2)]
    build = linear(lambda ops: ops.linear(*parts))
    HALF.compare(build, tokens(rows), unit_inputs(rows, inputs), bound=HALF.product_bound)
    assert name.lower() in HALF._start(build, inputs, (), None, {})[0].arithmetic


@pytest.mark.parametrize("name", ["NVFP4", pytest.param("Q2_K", marks=exhaustive)])
def test_coded_experts(name):
    width = 256 if name == "Q2_K" else 64
    parts = [coded_projection(name, width, width, seed) for seed in range(9)]
    mlps = [MlpSpec(*parts[first::3], "silu") for first in range(3)]
    build = mixture(ExpertsSpec(stored(weights(3, width)), mlps, 2, True))
    HALF.compare(build, tokens(4), unit_inputs(4, width), bound=3 * HALF.product_bound)


def test_stored_columns_may_be_in_any_order():
    plain = in_range(quantized(4, 128, True, 48))
    build = product(shuffled(plain, 0), shuffled(plain, 1), plain)
    HALF.compare(build, tokens(5), normal(5, 384), bound=HALF.product_bound)


def test_quantized_experts_may_each_have_their_own_order():
    def make(outputs, inputs, seed):
        return shuffled(in_range(quantized(4, 16, True, outputs, inputs, seed)), seed)

    build = mixture(experts(3, 2, 64, 32, make=make))
    HALF.compare(build, tokens(4), unit_inputs(4, 64), bound=3 * HALF.product_bound)


def test_a_row_of_nans_spoils_no_other_row_of_the_experts():
    x = unit_inputs(4, 32)
    runner = HALF.start(mixture(experts(5, 2, 32, 16)), 32)
    clean = runner.forward(tokens(4), x)
    x[1] = np.nan
    assert runner.forward(tokens(4), x)[[0, 2, 3]].tobytes() == clean[[0, 2, 3]].tobytes()


def test_adapters_of_high_rank_on_many_inputs():
    part = projection(weights(20, 1100), module="part")
    build, limits = linear(lambda ops: ops.linear(part)), AdapterLimits(2, 70)
    runners = [start(build, 1100, adapters=limits) for start in (HALF.start, HALF.reference)]
    for runner, slot in itertools.product(runners, range(2)):
        runner.load_adapter(slot, make_adapter(70 - slot, part, seed=slot))
    batch = make_batch((0, 0, 2), (1, 0, 1), (2, 0, 1), slots=[1, NONE, 0])
    actual, expected = (runner.forward(batch, unit_inputs(4, 1100)) for runner in runners)
    assert error(actual, expected) < 2 * HALF.product_bound


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("kind", ["linear", pytest.param("experts", marks=exhaustive)])
def test_deterministic_products_give_a_row_the_same_bits_in_any_batch(kind, quantization):
    build = product(weights(40, 1024)) if kind == "linear" else mixture(experts(3, 2, 1024, 16))
    runner, x = INVARIANT.start(build, 1024, quantization=quantization), unit_inputs(70, 1024)
    whole = runner.forward(tokens(70), x)
    for count in (1, 17):
        assert runner.forward(tokens(count), x[-count:]).tobytes() == whole[-count:].tobytes()


@pytest.mark.parametrize("case", [pytest.param("norms", marks=exhaustive), "window of 5"])
def test_deterministic_attention_has_the_same_bits_for_any_chunks(case):
    piece = attention(*CAUSAL[case])
    runner, qkv = INVARIANT.start(*piece), normal(80, piece[1])
    whole = runner.forward(tokens(80), qkv)
    for start, end in itertools.pairwise([0, 1, 3, 63, 64, 65, 79, 80]):
        chunk = runner.forward(make_batch((1, start, end)), qkv[start:end])
        assert chunk.tobytes() == whole[start:end].tobytes()


class TestShortConv(op_suites.ShortConvSuite):
    @pytest.fixture(params=["float16", pytest.param("bfloat16", marks=exhaustive)])
    def subject(self, request):
        return subject(request.param)
