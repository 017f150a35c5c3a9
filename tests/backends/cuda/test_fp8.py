"""Matmuls in FP8, against NumPy and `ml_dtypes`."""

import logging
import re

import numpy as np
import pytest
import torch

from tests.backends.cuda.test_engine import SIZES, answers, on_cpu, on_gpu
from tests.backends.op_suites import mixture, unit_inputs
from tests.checkpoints.test_quantized import open_sample
from tests.support.cuda import exhaustive, subject, write_model
from tests.support.fake_gpu import INTERPRETED, SPECS
from tests.support.fake_graphs import FakeGraphPool
from tests.support.fp8 import E4M3, E5M2, fp8_tensor, random_fp8, rounded
from tests.support.ops import (
    error,
    linear,
    make_adapter,
    make_batch,
    normal,
    projection,
    stored,
    tokens,
    weights,
)
from tests.support.small_models import small_tokenizer
from tokenmill import SamplingParams
from tokenmill.backends.batch import NONE
from tokenmill.backends.ops import ExpertsSpec, MlpSpec, Projection
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.backends.torch.cuda.kernels.matmul import product
from tokenmill.backends.torch.cuda.kernels.matmul.fp8 import round_inputs
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.cuda.tuning.tiles import attach
from tokenmill.backends.torch.weights.fp8 import rounded_inputs
from tokenmill.checkpoints import views
from tokenmill.config.sections import AdapterLimits

pytestmark = pytest.mark.usefixtures("no_warm_up")
EXACT, BFLOAT16 = subject("float32"), subject("bfloat16")
SUMS = 1e-3
"""The error of the tensor cores' sums. That of rounding the inputs is 26 times as large."""


@pytest.fixture
def device(gpu):
    device = CUDA.open(0)
    if device.specs.capability < 89:
        pytest.skip("needs FP8 tensor cores")
    return device


def matmul(*tensors):
    return linear(lambda ops: ops.linear(*map(Projection, tensors)))


def uneven(rows, inputs, dtype="float32"):
    """Rows and columns of very different sizes, as a trained model has."""
    x = normal(rows, inputs) * np.exp(3 * normal(rows, 1) + normal(1, inputs))
    return torch.from_numpy(x).to(getattr(torch, dtype)).float().numpy()


def worst_row(actual, expected):
    return max(map(error, actual, expected))


def test_every_bfloat16_input_is_rounded_to_the_nearest_or_the_even_code(device):
    every = (np.arange(0x3900, 0x43E1, dtype=np.uint32) << 16).view(np.float32)  # 2**-13 to 448
    numbers = np.resize(np.concatenate([every, -every]), (44, 127))
    x = np.hstack([numbers, np.full((44, 1), 448, np.float32)]).reshape(2, -1)
    codes, scales = round_inputs(torch.from_numpy(x).to(device.place, torch.bfloat16), 128)
    assert codes.view(torch.uint8).cpu().numpy().tobytes() == x.astype(E4M3).tobytes()
    assert scales.tolist() == [[1] * 22] * 2


@pytest.mark.parametrize("group", [128, 592])
def test_the_kernel_and_the_reference_choose_the_same_grid(device, group):
    x = uneven(4, 592, "bfloat16")
    x[1], x[2, :128], x[3, 0] = 0, 0, 2.0**127
    codes, scales = round_inputs(torch.from_numpy(x).to(device.place, torch.bfloat16), group)
    found = codes.float() * scales.repeat_interleave(group, dim=1)[:, :592]
    np.testing.assert_allclose(found.cpu(), rounded(x, group), rtol=1e-6)
    np.testing.assert_allclose(rounded_inputs(torch.from_numpy(x), 1), rounded(x, 128), rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "inputs", "scale_group", "input_group"),
    [
        (1, 1104, None, 128),  # Split over the inputs, of which the last group is short.
        (3, 384, 128, 128),
        (20, 192, 64, 64),
        (2, 96, 32, 32),
        pytest.param(2, 512, 256, 128, marks=exhaustive),
        pytest.param(257, 256, 128, 128, marks=exhaustive),  # Rounded by a launch of its own.
    ],
)
def test_a_checkpoint_multiplies_rounded_inputs(device, rows, inputs, scale_group, input_group):
    parts = [random_fp8(35, inputs, scale_group, seed) for seed in range(2)]
    backend, runner = EXACT._start(matmul(*parts), inputs, (), None, {})
    x, matrix = uneven(rows, inputs), np.vstack([part.read_float32() for part in parts])
    actual = runner.forward(tokens(rows), x)
    assert worst_row(actual, rounded(x, input_group) @ matrix.T) < SUMS
    assert error(actual, x @ matrix.T) > 5 * SUMS
    assert "e4m3 (W8A8) weights" in backend.arithmetic

    (weight,), read = backend.weights, [part.coded.read() for part in parts]
    codes, scales = (tensor.view(torch.uint8).cpu().numpy().tobytes() for tensor in weight.memory)
    assert codes == b"".join(each.codes.tobytes() for each in read)
    assert scales == b"".join(each.scales.values.tobytes() for each in read)


@pytest.mark.parametrize(
    ("name", "has_fp8_inputs"),
    [("fp8", False), ("fp8-blocks", False), ("fp8-transformers", True), ("mxfp8", True)],
)
def test_layers_that_the_formats_own_libraries_packed(device, tmp_path, name, has_fp8_inputs):
    (tmp_path / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
    tensors = open_sample(tmp_path, name)
    weight, matrix = tensors["layer.weight"], tensors["expected"].read()
    inputs, group = matrix.shape[1], weight.coded.format.group_size
    backend, runner = EXACT._start(matmul(weight), inputs, (), None, {})
    x = uneven(3, inputs)
    expected = (rounded(x, group) if has_fp8_inputs else x) @ matrix.T
    assert worst_row(runner.forward(tokens(3), x), expected) < SUMS
    assert ("W8A8" in backend.arithmetic) == has_fp8_inputs


def test_a_long_sum_loses_nothing_to_the_tensor_cores(device):
    """With terms of one sign, which a sum of 14 bits would soon drop."""
    tensor = fp8_tensor(abs(normal(8, 4096) * 64).astype(E4M3), np.ones((8, 1)))
    x, runner = abs(normal(1, 4096)), EXACT.start(matmul(tensor), 4096, deterministic=True)
    assert error(runner.forward(tokens(1), x), rounded(x, 128) @ tensor.read_float32().T) < 2 * SUMS


def test_floats_get_a_scale_for_each_row(device):
    matrix, x = uneven(40, 200), normal(3, 200)
    matrix[7] = 0
    part = projection(matrix, bias=True)
    runner = EXACT.start(linear(lambda ops: ops.linear(part)), 200, quantization="fp8")
    expected = rounded(x, 128) @ rounded(matrix, 200).T + part.bias.read_float32()
    assert worst_row(runner.forward(tokens(3), x).T, expected.T) < 3 * SUMS


@pytest.mark.parametrize("group", [None, pytest.param(128, marks=exhaustive)])
def test_a_deterministic_row_has_the_same_bits_in_any_batch_and_tile(device, monkeypatch, group):
    build, x = matmul(random_fp8(40, 256, group)), uneven(33, 256)
    runner, firsts = BFLOAT16.start(build, 256, deterministic=True), []
    monkeypatch.setattr(product, "round_inputs", lambda *a: firsts.append(a) or round_inputs(*a))
    alone = runner.forward(tokens(1), x[-1:])
    x[0, 5], x[1, 5] = np.nan, np.inf
    for index in range(4):
        attach(device.place, device.specs, lambda _, tiles, index=index: index % len(tiles))
        assert runner.forward(tokens(33), x)[-1:].tobytes() == alone.tobytes()
    assert 0 < len(firsts) < 4


@pytest.mark.parametrize(
    ("rows", "outputs", "group", "options", "is_cublas"),
    [
        pytest.param(257, 32, None, {}, True, marks=exhaustive),
        pytest.param(256, 32, None, {}, False, marks=exhaustive),
        pytest.param(257, 24, None, {}, False, marks=exhaustive),
        pytest.param(257, 32, 128, {}, False, marks=exhaustive),
        pytest.param(257, 32, None, {"deterministic": True}, False, marks=exhaustive),
        (3, 32, None, {}, True),
    ],
)
def test_cublas_gets_many_rows(device, monkeypatch, rows, outputs, group, options, is_cublas):
    calls, multiply = [], torch._scaled_mm

    def checked(a, b, a_scales, b_scales, bias, **settings):
        """What PyTorch requires on a GPU, and not on a CPU."""
        assert (a.stride(), b.stride()) == ((a.shape[1], 1), (1, len(b)))
        assert (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
        assert all(s.dtype == torch.float32 and s.is_contiguous() for s in (a_scales, b_scales))
        assert bias.dtype == settings["out_dtype"] == torch.bfloat16
        calls.append(settings["use_fast_accum"])
        return multiply(a, b, a_scales, b_scales, bias, **settings)

    monkeypatch.setattr(torch, "_scaled_mm", checked)
    part = Projection(random_fp8(outputs, 256, group), stored(weights(outputs)))
    runner = BFLOAT16.start(linear(lambda ops: ops.linear(part)), 256, **options)
    if rows < 256:  # As `tokenmill tune` might choose.
        attach(device.place, device.specs, lambda _, tiles: tiles.index("'cuBLAS'"))
    x = uneven(rows, 256, "bfloat16")
    expected = rounded(x, 256 if is_cublas else 128) @ part.weight.read_float32().T
    actual = runner.forward(tokens(rows), x)
    assert error(actual, expected + part.bias.read_float32()) < BFLOAT16.product_bound
    assert set(calls) == ({False} if is_cublas else set())


@pytest.mark.parametrize("rows", [4, pytest.param(48, marks=exhaustive)])
def test_experts(device, rows):
    parts = [Projection(random_fp8(128, 128, 64, seed)) for seed in range(9)]
    mlps, router = [MlpSpec(*parts[first::3], "relu") for first in range(3)], weights(3, 128)
    x, expected = unit_inputs(rows, 128), np.zeros((rows, 128))
    scores = np.exp(x @ router.T)
    scores[np.arange(rows), scores.argmin(axis=1)] = 0
    for shares, mlp in zip(scores.T / scores.sum(axis=1), mlps, strict=True):
        gate, up, down = (part.weight.read_float32().T for part in (mlp.gate, mlp.up, mlp.down))
        inner = np.maximum(rounded(x, 64) @ gate, 0) * (rounded(x, 64) @ up)
        expected += shares[:, None] * (rounded(inner, 64) @ down)
    runner = EXACT.start(mixture(ExpertsSpec(stored(router), mlps, 2, True)), 128)
    # The first sums' errors tip a few inner values to the next code.
    assert error(runner.forward(tokens(rows), x), expected) < 10 * SUMS


def test_ranks_that_cut_a_block_still_multiply_in_fp8(device):
    whole, x = random_fp8(16, 384, 128), uneven(2, 384)
    total = sum(
        EXACT.start(matmul(views.columns(whole, span)), 192).forward(tokens(2), x[:, span].copy())
        for span in (range(192), range(192, 384))
    )
    assert worst_row(total, rounded(x, 64) @ whole.read_float32().T) < SUMS


def test_an_adapter_gets_the_inputs_before_they_are_rounded(device):
    part, x = projection(weights(20, 128), module="part"), unit_inputs(2, 128)
    build, adapter = linear(lambda ops: ops.linear(part)), make_adapter(4, part)
    runner = EXACT.start(build, 128, quantization="fp8", adapters=AdapterLimits(1, 4))
    runner.load_adapter(0, adapter)
    expected = rounded(x, 128) @ rounded(part.weight.read_float32(), 128).T
    expected[0] += adapter.deltas["part"].up @ adapter.deltas["part"].down @ x[0]
    actual = runner.forward(make_batch((0, 0, 1), (1, 0, 1), slots=[0, NONE]), x)
    assert worst_row(actual, expected) < SUMS


@pytest.mark.parametrize(("kind", "rounds_inputs"), [(E4M3, False), (E5M2, True)])
def test_weight_only_matrices_give_every_code_exactly(kind, rounds_inputs):
    floats = np.arange(256, dtype="u1").view(kind).reshape(16, 16)
    floats[~np.isfinite(floats)] = 0
    tensor = fp8_tensor(np.tile(floats, 2), np.full((16, 1), 0.25), rounds_inputs)
    backend, runner = BFLOAT16._start(matmul(tensor), 32, (), None, {})
    actual = runner.forward(tokens(16), np.eye(16, 32, dtype=np.float32))
    assert np.array_equal(actual, floats.astype(np.float32).T / 4)
    assert "W8A8" not in backend.arithmetic


@pytest.mark.no_gpu
@pytest.mark.parametrize("capability", [80, 89])
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_older_gpus_run_weight_only_and_say_so(gpu, caplog, capability, quantization):
    gpu.specs, x = SPECS[capability], normal(2, 128)
    tensor = stored(weights(16, 128)) if quantization else random_fp8(16, 128)
    with caplog.at_level(logging.WARNING):
        backend, runner = EXACT._start(
            matmul(tensor), 128, (), None, {"quantization": quantization}
        )
    matrix = rounded(tensor.read_float32(), 128) if quantization else tensor.read_float32()
    is_old = capability == 80
    assert error(runner.forward(tokens(2), x), (x if is_old else rounded(x, 128)) @ matrix.T) < SUMS
    assert ("FP8 is weight-only" in caplog.text, "W8A8" in backend.arithmetic) == (
        is_old,
        not is_old,
    )


@pytest.fixture
def backends(monkeypatch):
    started, start = [], CudaBackend.start
    monkeypatch.setattr(CudaBackend, "start", lambda b, *a: started.append(b) or start(b, *a))
    return started


def prompt_logprobs(llm):
    params = SamplingParams(max_tokens=1, logprobs=0, prompt_logprobs=0)
    return np.array(answers(llm, [list(range(10, 18))], params)[1][:7])


def assert_near(actual, expected):
    """Against the logprobs' spread. The median forgives a token that gets another expert."""
    assert 0 < np.median(abs(actual - expected)) < 0.15 * np.std(expected)


@exhaustive
def test_a_model_stays_near_its_floats_and_may_be_compiled(device, backends, tmp_path):
    model, options = write_model(tmp_path), {"quantization": "fp8", "dtype": "bfloat16"}
    plain = prompt_logprobs(on_gpu(model, **options))
    assert "e4m3 (W8A8) weights, int8 weights" in backends[0].arithmetic
    assert_near(plain, prompt_logprobs(on_cpu(model)))
    if INTERPRETED:
        device.pool = FakeGraphPool()  # Inductor's C++ kernels cannot be recorded
    config = SIZES | {"mode": 3, "cache_dir": str(tmp_path / "compiled")}
    compiled = prompt_logprobs(on_gpu(model, compilation_config=config, **options))
    assert_near(compiled, prompt_logprobs(on_cpu(model)))


@exhaustive
@pytest.mark.parametrize("case", ["qwen3-moe-mixed", "deepseek-v3"])
def test_a_mixture_stored_in_blocks(device, backends, tmp_path, case):
    pytest.importorskip("gguf")
    from tests.support.families import write_family
    from tests.support.packing import write_quantized

    packed, twin = write_quantized(write_family(tmp_path / "floats", case), tmp_path, "fp8")
    actual = prompt_logprobs(on_gpu(packed, quantization="fp8"))
    stacks = [w.memory[0] for w in backends[0].weights if w.memory[0].ndim == 3]
    assert {stack.dtype for stack in stacks} == {torch.float8_e4m3fn}
    assert_near(actual, prompt_logprobs(on_cpu(twin)))


@exhaustive
def test_experts_on_the_cpu_get_8_bit_integers(device, backends, tmp_path):
    pytest.importorskip("gguf")
    pytest.importorskip("tokenmill.backends.cpu._native")
    from tests.support.families import write_family

    model = write_family(tmp_path, "mixtral")
    llm = on_gpu(model, quantization="fp8", cpu_offload_gb=1e-6, compilation_config=None)
    assert re.search("W8A8.* experts of 1 of its layers on .*int8", backends[0].arithmetic)
    assert_near(prompt_logprobs(llm), prompt_logprobs(on_cpu(model)))
