"""Quantized checkpoints through the whole engine, against Transformers on the same weights."""

import itertools
import logging
import re
from unittest import mock

import gguf
import pytest
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from tests.support.coded import OWN_GRIDS, ggml_blocks
from tests.support.families import (
    CONFIGS,
    network_logprobs,
    open_llm,
    our_logprobs,
    random_network,
    save,
)
from tests.support.models import llama_tensors
from tests.support.packing import METHODS, write_quantized
from tests.support.rounding import assert_only_rounding_differs, network_scores, our_scores
from tests.support.small_models import CONFIG, gguf_tensors, write_gguf
from tokenmill.backends.weights import WeightTable
from tokenmill.checkpoints import QuantizedMatrix, open_checkpoint
from tokenmill.config.sections import Shard
from tokenmill.models.registry import describe_model


def check(model, folder, method, is_hybrid=False):
    packed, twin = write_quantized(model, folder, method)
    network = AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager")
    expected = network_logprobs(network)
    assert abs(our_logprobs(packed, backend="torch") - expected).mean() <= 0.01
    native = our_logprobs(packed)
    assert (our_logprobs(packed, max_num_batched_tokens=13) == native).all()
    with open_llm(packed) as llm:
        ours = our_scores(llm)
    rounding = assert_only_rounding_differs(ours, network, method)
    # This also sees a fault in a few tokens. Rounding alone costs up to 0.034, give or take 0.002.
    # In these hybrids it costs up to twice that, so their limit follows the modelled rounding.
    limit = max(1.5 * rounding, 0.01) if is_hybrid else 0.05
    assert abs(ours - network_scores(network)).mean() <= limit
    for tensor in describe_model(open_checkpoint(packed)).tensors(Shard(rank=1, num_ranks=2)):
        if (
            "_proj" in tensor.name
            and len(tensor.shape) == 2
            and not re.search("_[ab].w", tensor.name)
        ):
            assert isinstance(tensor.read(), QuantizedMatrix) == ("fp" not in method), tensor.name


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", ["llama-biases", "phi3", "qwen3-moe"])
def test_a_quantized_model_scores_like_its_floats(family, tmp_path, case, method):
    check(family(case)[1], tmp_path, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "case",
    [
        "qwen3.5-multimodal",
        "qwen3.5-moe",
        "qwen3-next",
        "granite4",
        "nemotron-h",
        "nemotron-h-latent",
    ],
)
def test_a_quantized_hybrid_scores_like_its_floats(family, tmp_path, case, method):
    check(family(case)[1], tmp_path, method, is_hybrid=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_hybrid_whose_steps_and_betas_are_quantized_too(tmp_path, method):
    """As in published GPTQ files of Qwen3.5. It takes eight heads to fill a packed word."""
    network = random_network(CONFIGS["qwen3.5"] | {"linear_num_value_heads": 8})
    check(save(network, tmp_path / "floats"), tmp_path, method, is_hybrid=True)
    stored = load_file(tmp_path / "packed/model.safetensors")
    assert "model.layers.0.linear_attn.in_proj_a.qweight" in stored


@pytest.mark.slow
@pytest.mark.parametrize("method", ["w8a8", "fp8"])
def test_a_hybrid_with_stacked_experts_in_bytes(family, tmp_path, method):
    check(family("granite4-h")[1], tmp_path, method, is_hybrid=True)


@pytest.mark.parametrize("method", ["w8a8", "fp8"])
@pytest.mark.parametrize("version_4", [True, False])
def test_stacked_experts_in_bytes(family, tmp_path, version_4, method):
    network, _ = family("granite-moe")
    check(save(network, tmp_path / "floats", save_original_format=version_4), tmp_path, method)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["awq", "fp8"])
@pytest.mark.parametrize("case", ["lfm2-moe", "qwen2-moe", "glm4-moe", "minimax-m2"])
def test_quantized_mixtures_score_like_their_floats(family, tmp_path, case, method):
    packed, twin = write_quantized(family(case)[1], tmp_path, method)
    network = AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager")
    assert abs(our_logprobs(packed, backend="torch") - network_logprobs(network)).mean() <= 0.01
    with open_llm(packed) as llm:
        assert_only_rounding_differs(our_scores(llm), network, method)


def test_a_gguf_file_that_mixes_types(tmp_path, caplog):
    config = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    mixed, names = gguf_tensors(llama_tensors(config), config), [*OWN_GRIDS, "IQ2_S", "Q4_K"]
    twin, kinds = dict(mixed), itertools.cycle(names)
    for seed, (name, tensor) in enumerate(twin.items()):
        if tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType[next(kinds)]
            mixed[name] = ggml_blocks(kind.name, *tensor.shape, seed=seed, largest=0.125), kind
            twin[name] = gguf.dequantize(*mixed[name])
    mixed, twin = (
        write_gguf(tmp_path / f"{index}.gguf", tensors, config=config)
        for index, tensors in enumerate((mixed, twin))
    )
    expected = our_logprobs(twin, backend="torch")
    assert abs(our_logprobs(mixed, backend="torch") - expected).max() <= 1e-4
    caplog.set_level(logging.INFO, "tokenmill")
    native = our_logprobs(mixed, weight_cache=str(tmp_path))
    assert abs(native - expected).mean() <= 0.05
    # These names are part of the keys of stored KV entries.
    assert all(name.lower() in caplog.text for name in names[:-1])
    with mock.patch.object(WeightTable, "fill", side_effect=AssertionError("the cache was missed")):
        options = {"max_num_batched_tokens": 13, "num_threads": 2, "weight_cache": str(tmp_path)}
        assert (our_logprobs(mixed, **options) == native).all()
