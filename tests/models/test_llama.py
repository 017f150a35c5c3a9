"""Logprobs against float32 Transformers, and what a wrong config or tensor is told."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import TINY_LLAMA, llama_tensors, write_llama
from tokenmill import LLM, SamplingParams
from tokenmill.errors import CheckpointError

TEXT = """A paged cache stores keys and values in small blocks, so that a request needs no \
contiguous memory. When two prompts begin alike, they can point at the same blocks.

def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

Question: A baker sells 48 rolls in the morning and half as many after noon. How many is that?
Answer: 48 / 2 = 24, and 48 + 24 = 72. Übrigens: 今日は良い天気ですね。 The river rose through the \
night, and by dawn the lower meadow, where the horses usually stood, was a sheet of grey water.
"""


def transformers_logprobs(model, ids):
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        logprobs = network(torch.tensor([ids])).logits[0].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].numpy()


def our_logprobs(model, ids, **options):
    with LLM(model, **options) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": ids}, params, use_tqdm=False)
    rows = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([row[token].logprob for token, row in rows])


@pytest.fixture(scope="module")
def smol_reference(smol_model):
    with LLM(smol_model) as llm:
        ids = llm.get_tokenizer().encode(TEXT * 2)
    return ids, transformers_logprobs(smol_model, ids)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16"}, {"backend": "torch"}], ids=["auto", "bfloat16", "torch"]
)
def test_smollm2_matches_transformers(smol_model, smol_reference, options):
    ids, expected = smol_reference
    difference = abs(our_logprobs(smol_model, ids, **options) - expected)
    assert difference.mean() <= 0.01
    assert difference.max() <= 0.1


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": False},
        {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "head_dim": 10}
        | {"num_key_value_heads": 1, "num_hidden_layers": 1},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    ],
    ids=["untied", "odd", "linear", "llama3", "parameters"],
)
def test_configs_match_transformers(tmp_path, changes):
    model = write_llama(tmp_path, **changes)
    ids = np.random.default_rng(0).integers(49152, size=150).tolist()
    difference = abs(our_logprobs(model, ids) - transformers_logprobs(model, ids))
    assert difference.mean() <= 0.01
    assert difference.max() <= 0.1


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported.*Llama"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ({"num_hidden_layers": 3}, r"'model.layers.2.input_layernorm.weight' is missing"),
        ({"intermediate_size": 128}, r"gate_proj.weight' has shape \(160, 64\).*\(128, 64\)"),
        ({"hidden_size": "64"}, "'hidden_size' in the config is '64'"),
        ({"hidden_act": "relu"}, "'hidden_act'"),
        ({"attention_bias": True}, "'attention_bias'"),
        ({"num_key_value_heads": 3}, "'num_key_value_heads'"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'rope_type' in the config is 'spiral'"),
        ({"rope_scaling": {"type": "linear"}}, "'factor' in the config is missing"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tiny_model, tmp_path, changes, complaint):
    for file in Path(tiny_model).iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | changes))
    with pytest.raises(CheckpointError, match=complaint):
        LLM(tmp_path)


@pytest.mark.parametrize("names", [["lm_head"], ["lm_head", "model.embed_tokens"]], ids=str)
def test_tied_embeddings_load_under_either_name(tiny_model, tmp_path, names):
    tensors = llama_tensors(TINY_LLAMA)
    table = tensors.pop("model.embed_tokens.weight")
    tensors |= {f"{name}.weight": table.copy() for name in names}
    ids = list(range(100, 120))
    assert (
        our_logprobs(write_llama(tmp_path, tensors), ids) == our_logprobs(tiny_model, ids)
    ).all()
