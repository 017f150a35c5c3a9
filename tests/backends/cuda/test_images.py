"""Towers, M-RoPE and DeepStack on the CUDA backend, against Transformers."""

import pytest
import torch

from tests.support.cuda import exhaustive
from tests.support.vision import ImageEngine, picture
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.errors import ConfigError


@exhaustive
@pytest.mark.parametrize(
    "case", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe"]
)
def test_qwen_matches_transformers(tmp_path, gpu, case):
    pytest.importorskip("transformers")
    from tests.support.draft_heads import Mtp
    from tests.support.qwen_vl import distance, network_of, write_qwen

    options = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 8}
    options |= {"max_model_len": 24, "compilation_config": {"cudagraph_capture_sizes": [1]}}
    options |= {"kv_cache_memory_bytes": 1 << 22}
    model = write_qwen(tmp_path, case)
    if case == "qwen3.5":  # Its draft head has M-RoPE too.
        Mtp(network_of(case)).randomize().add_to(model)
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
    with ImageEngine(model, device="cuda", **options) as engine:
        assert distance(case, engine, "a{}b", [picture(24, 16)], max_tokens=3) < 0.01
    assert gpu is None or gpu.pool.replays


@pytest.fixture
def start(tmp_path, monkeypatch, no_warm_up):
    """Starts a tiny Qwen3-VL without caches, and gives the bytes that its KV cache would have."""
    pytest.importorskip("transformers")
    from tests.support.qwen_vl import write_qwen

    model, sizes, real = write_qwen(tmp_path, "qwen3-vl"), [], CudaBackend.start

    def start_small(backend, limits, num_blocks):
        sizes.append(num_blocks * backend.block_bytes)
        return real(backend, limits, 1)

    def cache_bytes(**options):
        sizes.clear()
        options |= {"device": "cuda", "enforce_eager": True, "kv_cache_memory_bytes": None}
        with ImageEngine(model, gpu_memory_utilization=0.25, **options):
            return sizes[0]

    monkeypatch.setattr(CudaBackend, "start", start_small)
    return cache_bytes


@pytest.mark.no_gpu
def test_the_largest_image_comes_out_of_the_engines_share(start, gpu):
    gpu.step_bytes = 1 << 29
    patches, tokens = 4 * 2048, 2048
    scratch, uploaded = patches * 2 * 144 * 2, 4 * patches * (48 + 144)
    embeddings = 4 * tokens * 4 * 128  # What the text model uploads
    taken = start(language_model_only=True, max_num_batched_tokens=tokens)
    taken -= start(max_num_batched_tokens=tokens)
    expected = gpu.step_bytes + (256 << 20) + scratch + uploaded + embeddings
    assert taken == pytest.approx(expected, abs=1 << 16)


@pytest.mark.no_gpu
def test_a_lack_of_memory_names_max_pixels_only_if_the_tower_is_the_cause(start, gpu, monkeypatch):
    cure = "room for an image of 2,048 tokens.*max_pixels"
    gpu.step_bytes = 1 << 30
    with pytest.raises(ConfigError, match=f"no memory is left.*{cure}"):
        start()
    gpu.step_bytes = 2 << 30
    with pytest.raises(ConfigError, match=r"no memory is left.*'int8'$"):
        start()

    def rehearse(backend, forward, inputs, *rest):
        if any(given.name == "pixels" for given in inputs):
            raise torch.OutOfMemoryError

    gpu.step_bytes = 0
    monkeypatch.setattr(CudaBackend, "_rehearse", rehearse)
    with pytest.raises(ConfigError, match=f"trying the largest step.*{cure}"):
        start()
