"""The check of a first start passes right kernels, names wrong ones, and is done once."""

import contextlib
import logging
import re
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from tests.support.cuda import exhaustive, left_unwritten, write_model
from tests.support.fake_gpu import INTERPRETED
from tokenmill import LLM
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.backends.torch.cuda.ops import TritonKernels
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.cuda.tuning import check
from tokenmill.backends.torch.cuda.tuning.case import Reference, rowwise
from tokenmill.backends.torch.cuda.tuning.store import Store
from tokenmill.backends.torch.kernels import Kernels
from tokenmill.backends.torch.weights.loading import Matrix, quantize
from tokenmill.errors import KernelError

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 2, "max_model_len": 16}
SIZES = {"max_num_seqs": 3, "max_num_batched_tokens": 12, "max_model_len": 64}
SIZES = SIZES if INTERPRETED else {"max_num_batched_tokens": 512}
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [2]}}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 4}
MODELS = {
    "llama": ("llama", {}),
    "deterministic": ("qwen3", {"deterministic": True}),
    "int4 and adapters": ("llama-biases", {"quantization": "int4", **LORA}),
    "int8 in float16": ("gemma2", {"quantization": "int8", "dtype": "float16"}),
    "fp8": ("qwen3-moe-mixed", {"quantization": "fp8"}),
    "fp8, deterministic": ("llama", {"quantization": "fp8", "deterministic": True}),
    "8-bit cache": ("qwen3", {"kv_cache_dtype": "fp8", "dtype": "float16"}),
    "8-bit latents": ("deepseek-v3", {"kv_cache_dtype": "fp8"}),
    "float32": ("gpt2", {"dtype": "float32", "logprobs_mode": "processed_logprobs"}),
    "experts and sinks": ("gpt-oss", {}),
    "latents": ("deepseek-v3", {"deterministic": True, **LORA}),
    "delta rule": ("qwen3-next", {"deterministic": True}),
    "mamba": ("granite4-h", {}),
    "convolution": ("lfm2-biases", {}),
    "encoder": ("mpnet", {"deterministic": True, "pooler_config": {"pooling_type": "MEAN"}}),
    "tower": ("qwen3-vl", {"max_model_len": 24}),
    "whisper": ("whisper", {"max_num_batched_tokens": 24, "max_model_len": 16}),
}


@pytest.fixture(autouse=True)
def _checking(gpu, own_cache, monkeypatch):
    monkeypatch.delenv(check.SKIP)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def write(folder, family):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("gguf")
    from tests.support import families, qwen_vl, speech

    if family == "whisper":
        return speech.write_whisper(folder, max_source_positions=20, encoder_layers=1, d_model=32)
    if family == "qwen3-vl":
        return qwen_vl.write_qwen(folder, family)
    if config := families.ENCODER_CONFIGS.get(family):
        return families.save(families.random_network(config, transformers.AutoModel), folder)
    return families.write_family(folder, family)


def start(model, **options):
    common = {"device": "cuda", "num_threads": 1, "kv_cache_memory_bytes": 1 << 22}
    return LLM(model, **common | SMALL | GRAPHS | options)


@contextlib.contextmanager
def watching(watch):
    """`watch(name, launch, arguments, constants)` takes the place of each Triton launch."""
    run = InterpretedFunction.run

    def watched(kernel, *args, **kwargs):
        watch(kernel.fn.__name__, lambda: run(kernel, *args, **kwargs), args, kwargs)

    with mock.patch.object(InterpretedFunction, "run", watched):
        yield


def corrupting(kernel):
    """It stores zeros in place of its floats or else its integers, and ones in place of zeros."""

    def watch(name, launch, args, _):
        before = [(x, x.clone()) for x in args if name == kernel and isinstance(x, torch.Tensor)]
        launch()
        changes = [(x, (x != old) & (x == x)) for x, old in before]
        floats = [(x, at) for x, at in changes if x.is_floating_point() and at.any()]
        for x, at in floats or changes:
            x.masked_fill_(at, 0 if x[at].any() else 1)

    return watching(watch)


@contextlib.contextmanager
def noting_checks():
    """Yields each Triton kernel that the cases launch, with the ops whose cases do."""
    ops, run = {}, check._Checker.run

    def noted(checker, judge):
        def watch(name, launch, *_):
            ops.setdefault(name, set()).add(judge.call.name)
            launch()

        with watching(watch):
            run(checker, judge)

    with mock.patch.object(check._Checker, "run", noted):
        yield ops


@pytest.mark.no_gpu
@pytest.mark.usefixtures("no_warm_up")
def test_a_warm_start_checks_nothing_and_other_options_only_what_is_new(model, gpu, caplog):
    def checked_ops(**options):
        with noting_checks() as ops:
            start(model, **options).close()
        return set().union(*ops.values())

    with caplog.at_level(logging.INFO, "tokenmill"):
        assert checked_ops(max_num_batched_tokens=1) >= {"attention", "sampling"}
    assert re.search(r"Checking \d+ ops against the reference.* a fake GPU", caplog.text)
    assert checked_ops(max_num_batched_tokens=1) == set()
    assert checked_ops(max_num_batched_tokens=1, logprobs_mode="raw_logits") == {"sampling"}


@exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_right_kernels_pass_and_the_check_launches_all_that_serving_does(name, tmp_path, own_cache):
    (family, options), served = MODELS[name], set()
    with watching(lambda name, launch, *_: (served.add(name), launch())), noting_checks() as ops:
        start(write(tmp_path, family), **SIZES | options).close()
    assert len(list(own_cache.glob("*/passed/*"))) > 3
    # A model that pools warms the sampling kernels up, but never uses them.
    assert served <= set(ops) or (family == "mpnet" and "_pool" in ops)


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("llama", "sampling|penalties"),
        ("llama", "attention"),
        ("llama", "norm|add_norm|gated_product|product_norm_gated"),
        ("int4 and adapters", "product|gated|add_deltas"),
        ("experts and sinks", "mixture"),
        ("latents", "latent_attention"),
        ("delta rule", "recurrence"),
        ("convolution", "short_conv"),
        ("encoder", "pool"),
        ("whisper", "cross_attention|write_cache"),
    ],
)
def test_each_triton_kernel_of_an_op_is_caught_if_it_is_wrong(name, chosen, tmp_path):
    (family, options), runs = MODELS[name], []
    with mock.patch.object(check._Checker, "run", lambda *args: runs.append(args)):
        start(write(tmp_path, family), **SIZES | {"max_num_batched_tokens": 8} | options).close()
    runs = [(checker, judge) for checker, judge in runs if judge.call.name in chosen.split("|")]
    assert runs
    for checker, judge in {judge.call.name: (checker, judge) for checker, judge in runs}.values():
        with torch.inference_mode(), noting_checks() as kernels:
            checker.run(judge)
        assert kernels
        for kernel in kernels:
            named = f"the kernel `{judge.call.name}` fails its check on a fake GPU"
            with (
                torch.inference_mode(),
                corrupting(kernel),
                pytest.raises(KernelError, match=named),
            ):
                checker.run(judge)


@pytest.fixture
def only(monkeypatch, no_warm_up):
    """Puts a function in the place of the first norm, and checks no other op."""

    def replace(function):
        def norm(self, x, norm):
            return function(Kernels().norm(x, norm))

        run = check._Checker.run
        monkeypatch.setattr(TritonKernels, "norm", rowwise("x")(norm))
        monkeypatch.setattr(check._Checker, "run", lambda c, j: j.call.name == "norm" and run(c, j))
        monkeypatch.setattr(CudaBackend, "_capture_all", lambda *_: {})

    return replace


def last_number(change):
    return lambda y: torch.cat([y.flatten()[:-1], change(y.flatten()[-1:])]).view_as(y)


def by_batch(y):
    return y * (1 + 2**-7 * (len(y) == 1))


def crash_alone(y):
    return y if len(y) > 1 else 1 / 0


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda y: y * 1.1, r"\(2 rows\): its output is off by (9|10)\.\d% .* 6\.2% is allowed"),
        (last_number(lambda x: x + 0.5), "its output is off by"),
        (last_number(lambda x: x * torch.nan), "its output is not finite"),
        (left_unwritten, "its output is not finite"),
        (by_batch, r"\(1 row\): a row has other bits than in a batch of another size"),
        (crash_alone, r"\(1 row\): ZeroDivisionError"),
    ],
)
def test_a_fault_is_named_and_not_recorded(model, only, own_cache, fault, complaint):
    only(fault)
    named = rf"the kernel `norm` fails its check.*{complaint}.*norm\(x=bfloat16.*{check.SKIP}=1"
    with pytest.raises(KernelError, match=named):
        start(model, deterministic=True)
    assert not list(own_cache.glob("*/passed/*"))


def test_a_kernel_that_cannot_run_is_named_and_so_are_tuned_tiles(model, only, gpu):
    only(lambda y: 1 / 0)
    Store(gpu or CUDA.open(0)).add_tiles({"launch": "tile"})
    with pytest.raises(KernelError, match=r"`norm` does not run: ZeroDiv.*move .*tiles.json away"):
        start(model)


@pytest.mark.no_gpu
def test_a_crash_that_the_device_reports_later_names_its_own_kernel(model, only, gpu):
    def crash(y):
        gpu.mark = lambda: mock.Mock(side_effect=RuntimeError("an illegal memory access"))
        return y

    only(crash)
    with pytest.raises(KernelError, match=r"`norm` does not run: .*illegal memory access"):
        start(model)


def test_a_reference_that_cannot_run_is_named_with_the_way_out(model, only, monkeypatch):
    only(lambda y: y)
    monkeypatch.setattr(Reference, "norm", lambda *_: 1 / 0)
    with pytest.raises(KernelError, match=rf"`norm` cannot be checked.*ZeroDiv.*{check.SKIP}=1"):
        start(model)


def test_bits_may_depend_on_the_batch_unless_deterministic(model, only, own_cache):
    only(by_batch)
    start(model).close()
    with pytest.raises(KernelError, match="other bits"):
        start(model, deterministic=True)


@pytest.mark.slow
@pytest.mark.no_gpu
def test_tensor_cores_that_round_by_the_tile_have_a_way_out(model, monkeypatch):
    def round_by_tile(name, launch, args, constants):
        launch()
        if name == "_product" and constants["ROWS"] == 16:
            args[0].view(torch.int16).bitwise_xor_(1)

    options = {"deterministic": True, "max_num_batched_tokens": 17}
    complaint = r"`product`.*other bits.*try TOKENMILL_ONE_MATMUL_TILE=1"
    with watching(round_by_tile):
        with monkeypatch.context() as patch:
            patch.setenv("TOKENMILL_ONE_MATMUL_TILE", "1")
            start(model, **options).close()
        with pytest.raises(KernelError, match=complaint):  # That pass does not count here.
            start(model, **options)


@pytest.mark.no_gpu
def test_a_wrong_replay_is_named(model, only, gpu, monkeypatch):
    only(lambda y: y)
    capture = gpu.pool.capture

    def forgetful(run):
        replay, result = capture(run)
        return lambda: (replay(), result.zero_()), result

    monkeypatch.setattr(gpu.pool, "capture", forgetful)
    start(model, enforce_eager=True, compilation_config=None).close()
    with pytest.raises(KernelError, match=r"`norm`.*replayed from a graph"):
        start(model)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "change", ["name", *(pytest.param(c, marks=pytest.mark.slow) for c in ("triton", "source"))]
)
def test_a_pass_holds_for_one_gpu_and_version(model, only, gpu, monkeypatch, change):
    gain = [1]
    only(lambda y: y * gain[0])
    start(model).close()
    gain[0] = 2
    start(model).close()
    if change == "name":
        gpu.name = "another GPU"
    elif change == "triton":
        monkeypatch.setattr("triton.__version__", "3.6.1")
    else:
        monkeypatch.setattr("tokenmill.backends.torch.cuda.tuning.store._source_digest", str)
    with pytest.raises(KernelError):
        start(model)


def test_a_cache_that_cannot_be_written_costs_only_time(model, only, tmp_path, caplog):
    only(lambda y: y)
    (tmp_path / "cache").write_text("a file")
    start(model).close()
    assert "Every start will repeat the check" in caplog.text


def test_the_reference_decodes_a_large_matrix_in_slices():
    matrix, x, bias = quantize(torch.randn(9000, 64), 4), torch.randn(2, 64), torch.randn(9000)
    with mock.patch.object(Matrix, "dense", autospec=True, side_effect=Matrix.dense) as dense:
        actual = Reference().product(x, matrix, bias)
    assert dense.call_count == 2
    torch.testing.assert_close(actual, x @ matrix.dense(torch.float32).T + bias)
