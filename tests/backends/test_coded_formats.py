"""Coded weights on the native kernels and in PyTorch, against their own libraries' floats."""

import numpy as np
import pytest

from tests.backends.op_suites import mixture, unit_inputs
from tests.backends.test_same_bits import assert_rows_stand_alone
from tests.support.coded import FP8, OTHER_TYPES, OWN_GRIDS, coded, coded_projection
from tests.support.ops import (
    Subject,
    error,
    linear,
    make_batch,
    normal,
    projection,
    quantized,
    stored,
    tokens,
    weights,
)
from tokenmill.backends.ops import ExpertsSpec, MlpSpec, Projection
from tokenmill.backends.torch.backend import load_on_cpu
from tokenmill.backends.torch.kernels import Kernels
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.weights import check_replacement
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Reader, StoredTensor
from tokenmill.checkpoints.coded import CodedMatrix, CodedReader, Scales
from tokenmill.errors import CheckpointError

NATIVE, TORCH = Subject(), Subject(load_on_cpu, {"dtype": "float32"})
MAIN = [*OWN_GRIDS, *FP8]
EVERY = [*MAIN, *OTHER_TYPES]
either = pytest.mark.parametrize("subject", [NATIVE, TORCH], ids=["native", "torch"])


def product(*tensors):
    return linear(lambda ops: ops.linear(*map(Projection, tensors)))


def load(subject, build, width, **options):
    return subject._start(build, width, (), None, options)


def held_bytes(backend):
    return sum(memory.nbytes for weight in backend.weights for memory in weight.memory)


def read_back(subject, tensor):
    def build(ops):
        layer = ops.embedding(tensor)
        return lambda batch, x: layer(batch.token_ids)

    rows = tensor.shape[0]
    return subject.start(build).forward(make_batch((0, 0, rows), token_ids=range(rows)), None)


def product_bound(name):
    """Rounding Gaussian activations to 8 bits costs 0.0054. 8-bit floats leave them as they are."""
    return 2e-6 if name in FP8 else 8e-3


@pytest.mark.usefixtures("instruction_set")
class TestEachInstructionSet:
    @pytest.mark.parametrize("name", EVERY)
    def test_every_weight_is_exact(self, name):
        tensor, floats = coded(name, 37, 768)
        assert np.array_equal(read_back(NATIVE, tensor), floats)

    @pytest.mark.parametrize("name", ["MXFP4", "IQ4_XS", "Q2_K", "E4M3"])
    def test_a_share_may_end_within_a_slice(self, name):
        (tensor, floats), x = coded(name, 37, 512), normal(19, 144)
        runner = NATIVE.start(product(views.columns(tensor, range(208, 352))), 144)
        assert error(runner.forward(tokens(19), x), x @ floats[:, 208:352].T) < product_bound(name)

    @pytest.mark.parametrize("name", EVERY)
    def test_products(self, name):
        (first, a), (second, b), x = coded(name, 48, 768), coded(name, 21, 768, 1), normal(19, 768)
        actual = NATIVE.start(product(first, second), 768).forward(tokens(19), x)
        assert error(actual, x @ np.vstack([a, b]).T) < product_bound(name)

    @pytest.mark.parametrize("name", [*OWN_GRIDS, "E4M3", "IQ2_S"])
    def test_a_row_has_the_same_bits_in_any_batch(self, name):
        assert_rows_stand_alone(NATIVE, product(coded(name, 40, 512)[0]), normal(50, 512))

    @pytest.mark.parametrize("name", [*OWN_GRIDS, "IQ3_S", "IQ2_S"])
    def test_extreme_levels_do_not_overflow(self, name):
        like = coded(name, 2, 256)[0].coded.read()
        levels, x = np.array(like.format.levels), np.outer([1, -1], np.ones(256)).astype("f4")
        codes = np.array([[levels.argmin()], [levels.argmax()]], np.uint8).repeat(256, axis=1)
        ones = Scales(np.ones_like(like.scales.values), like.scales.factors)
        matrix = CodedMatrix(like.format, codes, ones, like.offsets)
        reader = Reader.of_codes(CodedReader(like.format, lambda: matrix))
        runner = NATIVE.start(product(StoredTensor("extreme", (2, 256), 0, reader)), 256)
        assert error(runner.forward(tokens(2), x), x @ matrix.dequantize().T) < 2e-4

    @pytest.mark.parametrize(
        ("gate", "up", "encoding"),
        [
            ("IQ4_XS", "IQ4_XS", "iq4_xs"),
            ("E4M3", "E4M3", "e4m3"),
            ("IQ4_XS", "MXFP4", "iq4_xs/mxfp4"),
            ("Q2_K", "NVFP4", "q2_k/nvfp4"),
            ("Q2_K", "TQ2_0", "q2_k/tq2_0"),
            (4, "Q3_K", "int4/q3_k"),
            ("Q2_K", 6, "q2_k/int6"),
            (5, "NVFP4", "int5/nvfp4"),
            ("E4M3", "MXFP4", "int16"),
        ],
    )
    def test_a_gate_and_an_up_projection_may_differ(self, gate, up, encoding):
        parts = [
            coded_projection(kind, 37, 256, seed)
            if isinstance(kind, str)
            else projection(quantized(kind, 32, True, 37, 256))
            for seed, kind in enumerate((gate, up))
        ]
        build, x = linear(lambda ops: ops.gated_linear(*parts, "silu")), unit_inputs(9, 256)
        backend, runner = load(NATIVE, build, 256)
        assert [weight.encoding for weight in backend.weights] == [encoding]
        expected = NATIVE.reference(build, 256).forward(tokens(9), x)
        assert error(runner.forward(tokens(9), x), expected) < 2 * product_bound("")


@pytest.mark.parametrize("name", EVERY)
def test_every_weight_is_exact_in_pytorch(name):
    tensor, floats = coded(name, 37, 768)
    assert np.array_equal(read_back(TORCH, tensor), floats)


@either
@pytest.mark.parametrize("name", EVERY)
def test_memory_stays_near_the_files_size(subject, name):
    tensor, floats = coded(name, 512, 2048)
    held = held_bytes(load(subject, product(tensor), 2048)[0])
    if name in OTHER_TYPES:
        assert 8 * held <= 4.8 * floats.size
    else:
        assert tensor.nbytes <= held <= OWN_GRIDS.get(name, 1.25) * tensor.nbytes


@either
@pytest.mark.parametrize("name", [*OWN_GRIDS, "E4M3"])
def test_a_share_keeps_its_codes(subject, name):
    tensor, floats = coded(name, 24, 768)
    runs = floats.reshape(24, 6, 128)
    for view, expected in [
        (views.columns(tensor, range(384, 768)), floats[:, 384:]),
        (views.columns(tensor, range(208, 288)), floats[:, 208:288]),
        (views.permuted_columns(tensor, [1, 5, 0, 3, 2, 4]), runs[:, [1, 5, 0, 3, 2, 4]]),
        (views.rows(views.permuted_rows(tensor, range(1, 24, 2)), range(2, 9)), floats[5:19:2]),
    ]:
        assert view.coded.format == view.coded.read().format
        assert np.array_equal(read_back(subject, view), expected.reshape(view.shape))
    odd = views.columns(tensor, range(8, 48))
    assert odd.coded is None
    assert np.array_equal(odd.read(), floats[:, 8:48])


def mixed_experts(*names):
    mlps = [
        MlpSpec(*(coded_projection(name, 256, 256, 3 * index + i) for i in range(3)), "silu")
        for index, name in enumerate(names)
    ]
    return ExpertsSpec(stored(weights(len(names), 256)), mlps, 2, True)


@either
@pytest.mark.parametrize("names", [["MXFP4"] * 3, ["Q2_K"] * 3, ["E4M3", "NVFP4", "IQ4_XS"]])
def test_experts(subject, names):
    spec, x = mixed_experts(*names), unit_inputs(12, 256)
    floats = [
        MlpSpec(*(projection(part.weight.read()) for part in (m.gate, m.up, m.down)), "silu")
        for m in spec.experts
    ]
    expected = NATIVE.reference(mixture(ExpertsSpec(spec.router, floats, 2, True)), 256)
    backend, runner = load(subject, mixture(spec), 256)
    bound = 3 * product_bound("") if subject is NATIVE else 2e-6
    assert error(runner.forward(tokens(12), x), expected.forward(tokens(12), x)) < bound
    if subject is NATIVE or len(set(names)) == 1:
        assert held_bytes(backend) < 9 * 256 * 256


@either
@pytest.mark.parametrize("name", ["MXFP4", "NVFP4", "Q2_K", "E4M3"])
def test_a_refill_takes_only_the_same_format(subject, name):
    old, new, x = coded(name, 20, 256)[0], coded(name, 20, 256, 1)[0], normal(3, 256)
    backend, runner = load(subject, product(old), 256)
    backend.weights.update({old.name: new})
    expected = subject.start(product(new), 256).forward(tokens(3), x)
    for other in (stored(weights(20, 256)), coded("IQ4_NL", 20, 256)[0]):
        with pytest.raises(CheckpointError, match="not quantized as the one that it replaces"):
            check_replacement(old.name, old, other, None)
    assert np.array_equal(runner.forward(tokens(3), x), expected)


@either
def test_quantization_replaces_only_8_bit_floats(subject):
    build = product(coded("E4M3", 16, 256)[0], coded("MXFP4", 16, 256)[0])
    kept, asked = (load(subject, build, 256, quantization=q)[0].arithmetic for q in (None, "int8"))
    assert all(name in kept for name in ("e4m3", "mxfp4"))
    assert [name in asked for name in ("e4m3", "mxfp4", "int8")] == [False, True, True]


@pytest.mark.parametrize(("last", "count"), [(None, 2), ("E4M3", 1)])
def test_pytorch_joins_codes_beside_exact_projections(last, count):
    small = [coded(last, 4, 256, seed)[0] if last else stored(weights(4, 256)) for seed in range(2)]
    parts = [coded_projection("E4M3", 16, 256, seed) for seed in range(2)]
    parts += [Projection(tensor, role="exact") for tensor in small]
    x, build = normal(3, 256), linear(lambda ops: ops.linear(*parts))
    backend, runner = load(TORCH, build, 256)
    assert sum(memory.shape[1:] == (256,) for w in backend.weights for memory in w.memory) == count
    expected = x @ np.vstack([part.weight.read_float32() for part in parts]).T
    assert error(runner.forward(tokens(3), x), expected) < 2e-6


def test_a_device_that_knows_only_the_released_matrix_gets_no_other():
    import torch

    seen = []

    class Released(Kernels):
        def product(self, x, matrix, bias=None):
            values, scales, _, _ = matrix
            seen.append(scales)
            return x @ values.T

        def experts(self, x, experts):
            seen.extend(stack.scales for stack in (experts.gate, experts.up, experts.down))
            return super().experts(x, experts)

    ops, (tensor, floats) = TorchOps(torch.float32, kernels=Released()), coded("MXFP4", 8, 256)
    x = normal(2, 256)
    actual = ops.linear(Projection(tensor))(torch.tensor(x), torch.full((2,), -1))
    assert error(actual.numpy(), x @ floats.T) < 1e-6
    ops.experts(mixed_experts("MXFP4", "MXFP4"))(torch.tensor(x))
    assert seen == [None] * 4


def test_lookups_trace_as_one_graph():
    import torch

    ops, (tensor, floats) = TorchOps(torch.float32), coded("Q2_K", 256, 256)
    embed, project = ops.embedding(tensor), ops.linear(Projection(tensor))
    mix = ops.experts(mixed_experts("MXFP4", "MXFP4"))

    def forward(ids):
        y = project(embed(ids), ids)
        return y, mix(y / 100)

    ids = torch.tensor([3, 7, 200])
    y, mixed = torch.compile(forward, backend="eager", fullgraph=True, dynamic=True)(ids)
    assert error(y.numpy(), floats[[3, 7, 200]] @ floats.T) < 1e-6
    assert torch.equal(mixed, forward(ids)[1])
