"""`kv_cache_dtype`: which cache an engine gets, and how much it holds."""

import logging

import numpy as np
import pytest

from tests.support.families import write_family
from tokenmill import LLM, EngineArgs, SamplingParams
from tokenmill.backends.cpu import _native
from tokenmill.errors import ConfigError

SMALL = {"num_threads": 1, "kv_cache_memory_bytes": 2**20}


@pytest.mark.parametrize(
    ("name", "ours"),
    [("fp8", "int8"), ("fp8_e4m3", "int8"), ("fp8_e5m2", "int8"), ("bfloat16", "float16")],
)
def test_vllms_names_choose_our_type_of_that_width(name, ours):
    assert EngineArgs("m", kv_cache_dtype=name).kv_cache_dtype == ours


def test_another_name_is_refused_with_the_choices():
    with pytest.raises(ConfigError, match=r"kv_cache_dtype must be one of .*'int8'.* got 'nvfp4'"):
        EngineArgs("m", kv_cache_dtype="nvfp4")


@pytest.mark.parametrize(
    ("instruction_set", "options", "is_integer"),
    [
        ("avx2", {}, True),
        ("avx2", {"quantization": "int8"}, True),
        ("avx2", {"dtype": "float32"}, False),
        ("avx2", {"dtype": "float32", "kv_cache_dtype": "int16"}, True),
        ("avx2", {"kv_cache_dtype": "float16"}, False),
        ("portable", {}, False),
    ],
)
def test_the_default_is_the_fastest_that_the_weights_precision_allows(
    tiny_model, monkeypatch, instruction_set, options, is_integer
):
    if instruction_set not in _native.instruction_sets():
        pytest.skip(f"this CPU has no {instruction_set}")
    monkeypatch.setenv("TOKENMILL_CPU_ISA", instruction_set)
    with LLM(tiny_model, **SMALL, **options) as llm:
        assert ("int16 keys and values" in llm.config.arithmetic) == is_integer


def test_a_size_holds_the_same_tokens_at_16_bits_and_twice_as_many_at_8(tiny_model):
    def blocks(name):
        with LLM(tiny_model, kv_cache_dtype=name, **SMALL) as llm:
            return llm.config.scheduler.num_blocks

    assert blocks("int8") == 2 * blocks("int16") == 2 * blocks("float16")


def test_eight_bits_with_their_scales_take_half_the_memory():
    ratio = _native.block_bytes(_native.CacheFormat.INT8, 64) / (2 * 16 * 64 * 2)
    assert ratio == 0.5 + 1 / 64


def test_eight_bits_in_the_cache_err_less_than_eight_bits_in_the_weights(tiny_model):
    def logprobs(**options):
        with LLM(tiny_model, **options, **SMALL) as llm:
            prompt, params = list(range(300, 500)), SamplingParams(max_tokens=1, prompt_logprobs=0)
            [output] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        scored = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        return np.array([top[id_].logprob for id_, top in scored])

    exact = logprobs(dtype="float32")
    by_cache = np.abs(logprobs(kv_cache_dtype="int8") - exact).mean()
    assert 0 < by_cache < np.abs(logprobs(quantization="int8") - exact).mean()


def test_other_backends_refuse_integers_and_say_that_they_ignore_floats(tiny_model, caplog):
    with pytest.raises(ConfigError, match="or the native CPU kernels; remove kv_cache_dtype"):
        LLM(tiny_model, backend="torch", kv_cache_dtype="fp8")
    with caplog.at_level(logging.WARNING):
        LLM(tiny_model, backend="torch", kv_cache_dtype="float16", **SMALL).close()
    assert "kv_cache_dtype='float16' has no effect" in caplog.text


def test_a_model_with_convolutions_refuses_eight_bits(tmp_path):
    with pytest.raises(ConfigError, match=r"convolutions .* remove kv_cache_dtype"):
        LLM(write_family(tmp_path, "lfm2"), kv_cache_dtype="int8")
