"""No option is dropped silently."""

import dataclasses
import logging

import pytest

from tests.support.families import ENCODER_CONFIGS, random_network, save
from tokenmill import LLM, EngineArgs
from tokenmill.engine.options import check_stored_quantization, resolve_options
from tokenmill.errors import ConfigError
from tokenmill.models.registry import describe_model, open_supported

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def resolve(model, caplog, **options):
    """The resolved options, and the warnings."""
    with caplog.at_level(logging.WARNING, "tokenmill"):
        args, spec = EngineArgs(model, **options), describe_model(open_supported(model))
        return resolve_options(args, model, spec), caplog.messages


@pytest.mark.parametrize(
    ("dropped", "others", "cause"),
    [
        ({"async_scheduling": True}, {"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"gpu_memory_utilization": 0.5}, {"device": "cpu"}, "kv_cache_memory_bytes"),
        ({"max_loras": 2}, {}, "enable_lora"),
        ({"max_lora_rank": 64}, {}, "enable_lora"),
        ({"tokenizer": "other"}, {"skip_tokenizer_init": True}, "skip_tokenizer_init"),
        ({"revision": "v2"}, {}, "not from a hub"),
        ({"dtype": "float32"}, {"quantization": "int8", "device": "cpu"}, "quantization"),
    ],
)
def test_an_option_without_effect_is_named_with_the_cause(
    tiny_model, caplog, dropped, others, cause
):
    assert resolve(tiny_model, caplog, **others)[1] == []
    ((name, value),) = dropped.items()
    _, (warning,) = resolve(tiny_model, caplog, **dropped, **others)
    assert warning.startswith(f"{name}={value!r} has no effect")
    assert cause in warning


def test_a_capped_option_is_named_with_its_cap(tiny_model, caplog):
    assert resolve(tiny_model, caplog, max_num_batched_tokens=32)[1] == []
    _, warnings = resolve(tiny_model, caplog, max_num_seqs=64, max_num_batched_tokens=32)
    assert warnings == ["max_num_seqs=64 is capped at 32 by max_num_batched_tokens"]


def test_a_hub_model_takes_a_revision_without_a_warning(tiny_model, caplog):
    spec = describe_model(open_supported(tiny_model))
    resolve_options(EngineArgs("owner/model", revision="v2"), "owner/model", spec)
    resolve_options(EngineArgs(tiny_model, revision="v2", tokenizer="owner/model"), "m", spec)
    assert caplog.messages == []


def test_an_option_that_is_honoured_gets_no_warning(tiny_model, caplog):
    options = {"async_scheduling": True, "enable_lora": True, "max_loras": 2, "max_num_seqs": 8}
    options |= {"backend": "torch", "device": "cpu", "dtype": "half", "quantization": "int8"}
    resolved, warnings = resolve(tiny_model, caplog, **options)
    assert (resolved.async_scheduling, resolved.worker.backend.dtype) == (True, "float16")
    assert warnings == []


def test_quantization_may_name_how_the_checkpoint_is_stored(tiny_model, caplog):
    plain = open_supported(tiny_model)
    awq = dataclasses.replace(plain, config={"quantization_config": {"quant_method": "AWQ"}})
    resolved, warnings = resolve(tiny_model, caplog, quantization="awq")
    assert (resolved, warnings) == (resolve(tiny_model, caplog)[0], [])
    check_stored_quantization(EngineArgs("m", quantization="awq_marlin"), awq)
    assert "quantization='awq' has no effect" in caplog.text
    with pytest.raises(ConfigError, match="is stored as 'awq'"):
        check_stored_quantization(EngineArgs("m", quantization="gptq"), awq)
    with pytest.raises(ConfigError, match="is not quantized; 'int8'"):
        LLM(tiny_model, quantization="fp8")


def test_an_encoder_names_the_token_budget_that_it_raises(tmp_path, caplog):
    from transformers import AutoModel

    model = save(random_network(ENCODER_CONFIGS["bert"], AutoModel), tmp_path)
    resolved, (warning,) = resolve(model, caplog, max_num_batched_tokens=64)
    assert resolved.limits.max_num_batched_tokens == 512
    assert warning.startswith("max_num_batched_tokens=64 has no effect")


def test_async_scheduling_works_under_speculation(tiny_model, caplog):
    with LLM(tiny_model, async_scheduling=True, speculative_config=NGRAM) as llm:
        assert llm.config.scheduler.runs_ahead
    assert not any("async_scheduling" in message for message in caplog.messages)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_only_a_gpu_quantizes_to_fp8(tiny_model, caplog, backend):
    plain, options = open_supported(tiny_model), {"device": "cpu", "backend": backend}
    with pytest.raises(ConfigError, match="'fp8' on an NVIDIA GPU"):
        check_stored_quantization(EngineArgs("m", quantization="fp8", **options), plain)
    draft = {"model": tiny_model, "num_speculative_tokens": 2, "quantization": "fp8"}
    with pytest.raises(ConfigError, match="'fp8' needs an NVIDIA GPU"):
        resolve(tiny_model, caplog, speculative_config=draft, **options)


def test_on_a_gpu_fp8_compresses_floats_and_confirms_an_fp8_checkpoint(tiny_model):
    def stored_as(method):
        return dataclasses.replace(plain, config={"quantization_config": {"quant_method": method}})

    plain, args = open_supported(tiny_model), EngineArgs("m", quantization="fp8", device="cuda")
    assert check_stored_quantization(args, plain).quantization == "fp8"
    assert check_stored_quantization(args, stored_as("fp8")).quantization is None
    with pytest.raises(ConfigError, match="is stored as 'awq'"):
        check_stored_quantization(args, stored_as("awq"))
