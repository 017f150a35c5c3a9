"""Towers, M-RoPE and DeepStack on the CUDA backend, against Transformers."""

import pytest

from tests.support.cuda import exhaustive
from tests.support.vision import ImageEngine, picture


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
