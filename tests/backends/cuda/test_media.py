"""Images on the CUDA backend."""

import numpy as np
import pytest

from tests.backends.media_suite import MediaSuite
from tests.support.cuda import exhaustive, subject
from tests.support.fake_graphs import FakeGraphPool


@pytest.mark.usefixtures("no_warm_up")
class TestOps(MediaSuite):
    context, is_invariant = 70, False

    @pytest.fixture(
        params=[
            pytest.param(subject("float16"), id="float16"),
            pytest.param(subject("bfloat16", deterministic=True), id="invariant", marks=exhaustive),
        ]
    )
    def subject(self, request):
        return request.param


@pytest.mark.parametrize("mode", [0, pytest.param(3, marks=exhaustive)])
def test_a_reply_about_an_image_matches_and_decodes_in_graphs(gpu, tmp_path, mode):
    pytest.importorskip("PIL")
    from tests.support.vision import ImageEngine, picture, scores_of, write_smolvlm

    def scores(**options):
        options |= {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 12}
        options |= {"mm_processor_kwargs": {"do_image_splitting": False}}
        with ImageEngine(model, kv_cache_memory_bytes=1 << 20, **options) as engine:
            return np.array(
                scores_of(*engine.run(engine.request("Hi {}?", picture(), max_tokens=3)))
            )

    if gpu and mode:
        gpu.pool = FakeGraphPool()  # Inductor's C++ kernels cannot be recorded
    model = write_smolvlm(tmp_path / "model", bytes_only=True)
    config = {"mode": mode, "cudagraph_capture_sizes": [1, 12], "cache_dir": str(tmp_path)}
    actual = scores(device="cuda", compilation_config=config)
    np.testing.assert_allclose(actual, scores(device="cpu", backend="torch"), atol=0.01)
    assert gpu is None or mode or gpu.pool.replays >= 2


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=exhaustive) for case in ("gemma3", "E2B", "31B", "unified")]
)
def test_gemma_matches_transformers(gpu, no_warm_up, tmp_path, case):
    pytest.importorskip("transformers")
    from tests.support.gemma_vision import Gemma
    from tests.support.vision import ImageEngine, picture, scores_of

    model, image = Gemma(case, tmp_path), picture(180, 10)  # In Gemma 4, one row of 35 tokens.
    options = {"device": "cuda", "dtype": "float32", "max_num_seqs": 1, "max_model_len": 48}
    options |= {"compilation_config": {"mode": 0, "cudagraph_capture_sizes": [1]}}
    options |= {"max_num_batched_tokens": 48}
    with ImageEngine(tmp_path, kv_cache_memory_bytes=1 << 20, **options) as engine:
        request = engine.request("Hi {}?", image, max_tokens=3, prompt_logprobs=0)
        tokens, logprobs = zip(*scores_of(*engine.run(request)), strict=True)
    expected = model.logprobs(model.inputs("Hi {}?", image), tokens[-3:])
    np.testing.assert_allclose(logprobs, expected, atol=0.01)
    assert gpu is None or gpu.pool.replays >= 2
