import json
import logging
import math

import pytest

from tests.support.models import TINY_LLAMA
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.platform import CpuPlatform
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.machine import Machine
from tokenmill.engine.startup import start_engine
from tokenmill.errors import ConfigError


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_model_len": 4096}, "max_model_len is 4096.*at most 2048"),
        ({"max_model_len": -2}, "max_model_len must be"),
        ({"max_num_seqs": -1}, "max_num_seqs must be"),
        ({"kv_cache_memory_bytes": 100}, "one block takes 4096"),
        ({"kv_cache_memory_bytes": 2**55}, "bytes of memory are available"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization must be from 0.01 to 1"),
        (
            {"kv_transfer_config": {"kv_connector": "disk"}, "enable_prefix_caching": False},
            "kv_transfer_config needs enable_prefix_caching",
        ),
    ],
)
def test_an_impossible_option_is_named(tiny_model, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        LLM(tiny_model, **options)


def test_an_unknown_instruction_set_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CPU_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"'mmx'.*portable"):
        LLM(tiny_model)


def test_the_cache_and_the_threads_follow_the_machine(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(CpuPlatform, "free_memory", lambda self, config: 2**30)
    monkeypatch.setattr(Machine, "available_memory", lambda self: 200 * 4096)
    monkeypatch.setattr(Machine, "num_threads", lambda self: 3)
    with caplog.at_level(logging.INFO, "tokenmill"):
        engine = start_engine(EngineArgs(tiny_model), open_checkpoint(tiny_model))
    assert engine.stats().num_blocks == 100
    assert "3 threads" in caplog.text
    assert "up to 1601 tokens" in caplog.text


@pytest.mark.parametrize(("blocks", "length"), [(2, 33), (200, 2048)])
def test_a_length_of_minus_one_is_the_longest_that_fits(tiny_model, blocks, length):
    with LLM(tiny_model, max_model_len=-1, kv_cache_memory_bytes=blocks * 4096) as llm:
        prompt = {"prompt_token_ids": [300] * (length - 3)}
        (output,) = llm.generate(prompt, SamplingParams(max_tokens=99, ignore_eos=True))
    assert (llm.model_config.max_model_len, len(output.outputs[0].token_ids)) == (length, 3)


def test_unlimited_logprobs_are_the_whole_distribution(tiny_model):
    with LLM(tiny_model, max_logprobs=-1) as llm:
        (output,) = llm.generate("Hi", SamplingParams(max_tokens=1, logprobs=-1, detokenize=False))
    scores = output.outputs[0].logprobs[0].values()
    assert sorted(score.rank for score in scores) == list(range(1, 49153))
    assert math.fsum(math.exp(score.logprob) for score in scores) == pytest.approx(1, abs=1e-4)


def test_a_model_too_large_for_memory_says_what_would_fit(tmp_path, monkeypatch):
    llama_70b = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | llama_70b | heads))
    monkeypatch.setattr(Machine, "available_memory", lambda self: 64 * 2**30)
    with pytest.raises(ConfigError) as refusal:
        LLM(tmp_path, load_format="dummy")
    # 68.85 billion weights
    assert "need about 128.3 GiB, and 64.0 GiB of memory is free" in str(refusal.value)
    assert "'int8' would need 68.0 GiB; quantization='int4' would need 41.7" in str(refusal.value)
    for options in ({"dtype": "float"}, {"device": "cpu", "backend": "torch"}):
        with pytest.raises(ConfigError, match=r"need about 256\.5 GiB"):
            LLM(tmp_path, load_format="dummy", **options)


def test_the_log_does_not_make_the_default_weights_sound_quantized(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(CpuBackend, "arithmetic", "avx2 kernels, int16 weights")
    caplog.set_level("INFO", "tokenmill")
    with LLM(tiny_model, device="cpu", num_threads=1) as llm:
        assert "int16" in llm.config.arithmetic  # Stored keys hold it.
    assert "avx2 kernels, 16-bit weights" in caplog.text
