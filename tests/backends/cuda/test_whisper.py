"""Whisper on the CUDA backend, against the reference backend."""

import pytest

from tests.support.cuda import exhaustive
from tests.support.speech import warble, write_whisper
from tokenmill import LLM, TranscriptionParams

COMMON = {"dtype": "float32", "num_threads": 1, "kv_cache_memory_bytes": 2**20, "max_num_seqs": 2}
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [2, 8]}, "max_num_batched_tokens": 24}


@exhaustive
@pytest.mark.parametrize("options", [GRAPHS, {**GRAPHS, "deterministic": True}])
def test_transcripts(tmp_path, options):
    sizes = {"max_source_positions": 20, "encoder_layers": 1, "d_model": 32}
    model, recordings = write_whisper(tmp_path, **sizes), [warble(0.4), warble(0.3, seed=1)]
    params = [TranscriptionParams(timestamps=each, max_tokens=5) for each in (True, False)]
    results = []
    for where in ({"device": "cuda", **options}, {"device": "cpu", "backend": "torch"}):
        with LLM(model, **COMMON, **where) as llm:
            results.append([s for t in llm.transcribe(recordings, params) for s in t.segments])
    for actual, expected in zip(*results, strict=True):
        assert actual.token_ids == expected.token_ids
        assert actual.avg_logprob == pytest.approx(expected.avg_logprob, abs=1e-4)
