"""`cpu_offload_gb`: experts on the native kernels, and the rest on the GPU."""

import gc
import logging

import numpy as np
import pytest
import torch

pytest.importorskip("gguf")
pytest.importorskip("transformers")
pytest.importorskip("tokenmill.backends.cpu._native")

from benchmarks.transformers_families import largest_error
from tests.support.cuda import exhaustive, write_model
from tests.support.fake_graphs import FakeGraphPool
from tests.support.families import (
    CONFIGS,
    PROMPT,
    network_logprobs,
    open_llm,
    our_logprobs,
    prompt_logprobs,
    random_network,
    save,
)
from tokenmill import SamplingParams
from tokenmill.backends.torch.cuda import offload
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.config.machine import Machine
from tokenmill.errors import ConfigError

LAYER_BYTES = 4 * 8 * (3 * 64 * 128 + 128)
"""One layer's router and 8 experts, in float32."""
COMMON = {"device": "cuda", "dtype": "float32", "max_num_batched_tokens": 32}
SHORT = PROMPT[:10]


@pytest.fixture(scope="module")
def network():
    return random_network(CONFIGS["mixtral"]).requires_grad_(False)


@pytest.fixture(scope="module")
def model(network, tmp_path_factory):
    return save(network, tmp_path_factory.mktemp("mixtral"))


@pytest.fixture
def backends(monkeypatch):
    started, start = [], CudaBackend.start
    monkeypatch.setattr(
        CudaBackend, "start", lambda self, *a: started.append(self) or start(self, *a)
    )
    return started


def device_bytes(backend):
    return sum(tensor.nbytes for weight in backend.weights for tensor in weight.memory)


@pytest.mark.usefixtures("no_warm_up")
def test_whole_layers_leave_the_device_and_the_reply_stays(model, network, backends, monkeypatch):
    monkeypatch.setattr(offload, "_ROWS", 4)
    open_llm(model, enforce_eager=True, **COMMON).close()
    for asked, layers in ((LAYER_BYTES, 1), (LAYER_BYTES + 1, 2)):
        actual = our_logprobs(model, SHORT, cpu_offload_gb=asked / 2**30, **COMMON)
        np.testing.assert_allclose(actual, network_logprobs(network, SHORT), atol=1e-4)
        assert device_bytes(backends[0]) - device_bytes(backends[-1]) == layers * LAYER_BYTES
        assert f"the experts of {layers} of its layers on" in backends[-1].arithmetic


@exhaustive
@pytest.mark.parametrize(
    "config", [None, {"mode": 3, "cudagraph_mode": "FULL"}, {"mode": 2}], ids=str
)
def test_batches_match_and_only_pieces_are_captured(model, network, gpu, tmp_path, config, caplog):
    if gpu:
        gpu.pool = FakeGraphPool()
    config = config and config | {"cudagraph_capture_sizes": [1, 4], "cache_dir": str(tmp_path)}
    with open_llm(model, cpu_offload_gb=1, compilation_config=config, **COMMON) as llm:
        replays = gpu and gpu.pool.replays
        with torch.compiler.set_stance("fail_on_recompile"):
            assert largest_error(llm, network) < 1e-4
    has_pieces = bool(config) and config["mode"] == 3
    assert not gpu or (gpu.pool.replays > replays) == has_pieces
    assert ("cpu_offload_gb interrupts" in caplog.text) == ("cudagraph_mode" in (config or ()))


@exhaustive
@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize("case", ["gemma4-moe", "glm4-moe", "gpt-oss"])
def test_other_routers_and_shared_experts(tmp_path, case):
    network = random_network(CONFIGS[case])
    with open_llm(save(network, tmp_path), cpu_offload_gb=1, **COMMON) as llm:
        assert "the experts of" in llm.config.arithmetic
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": SHORT}, params, use_tqdm=False)
    np.testing.assert_allclose(prompt_logprobs(output), network_logprobs(network, SHORT), atol=1e-4)


@exhaustive
@pytest.mark.parametrize("options", [{"dtype": "auto"}, {"quantization": "int8"}], ids=str)
def test_narrow_weights_keep_their_bits_in_any_chunks(model, network, options):
    options = COMMON | options | {"cpu_offload_gb": 1, "deterministic": True}
    whole = our_logprobs(model, SHORT, **options)
    assert np.median(np.abs(whole - network_logprobs(network, SHORT))) < 0.05
    chunks = our_logprobs(model, SHORT, **options | {"max_num_batched_tokens": 3})
    np.testing.assert_array_equal(chunks, whole)


@pytest.mark.no_gpu
@pytest.mark.usefixtures("no_warm_up")
def test_a_model_that_is_too_large_fits_without_its_experts(model, network, gpu, monkeypatch):
    monkeypatch.setattr(CudaBackend, "spare_memory", lambda *_: 1 << 30)
    gpu.free = 4 * network.num_parameters() - LAYER_BYTES - 1
    for asked, left in ((0, "2 MiB"), (1e-9, "772 KiB")):
        with pytest.raises(ConfigError, match=f"too large.*cpu_offload_gb would move up to {left}"):
            open_llm(model, cpu_offload_gb=asked, **COMMON)
    hosts = set(offload._hosts)
    with open_llm(model, cpu_offload_gb=1, **COMMON):
        assert set(offload._hosts) - hosts
    gc.collect()
    assert not set(offload._hosts) - hosts

    monkeypatch.setattr(Machine, "available_memory", lambda self: 1 << 20)
    with pytest.raises(
        ConfigError, match="2 MiB of experts in host memory, but only 1 MiB is free"
    ):
        open_llm(model, cpu_offload_gb=1, **COMMON)


@pytest.mark.usefixtures("no_warm_up")
def test_it_says_when_nothing_can_move(model, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        open_llm(write_model(tmp_path), cpu_offload_gb=2, enforce_eager=True, **COMMON).close()
        open_llm(model, cpu_offload_gb=3, device="cpu").close()
    assert "cpu_offload_gb=2 has no effect: it moves only the experts" in caplog.text
    assert "cpu_offload_gb=3 has no effect: only an NVIDIA GPU" in caplog.text
    with pytest.raises(ConfigError, match="cpu_offload_gb must be from 0"):
        open_llm(model, cpu_offload_gb=-1)
