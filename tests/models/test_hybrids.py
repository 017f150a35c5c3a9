"""What is particular to the families with recurrent layers. `test_families` has the rest."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.families import (
    CONFIGS,
    PROMPT,
    QWEN_IMAGE_TOKENS,
    QWEN_VISION,
    network_logprobs,
    open_llm,
    our_logprobs,
    random_network,
    save,
)
from tests.support.packing import write_quantized
from tests.support.small_models import write_json
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import RecurrenceSpec
from tokenmill.backends.platforms import find_platform
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.sections import BackendConfig, Shard
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.registry import describe_model
from tokenmill.models.weights import find_all

HYBRIDS = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "granite4-h", "nemotron-h", "nemotron-h-latent"]


def describe(folder, config):
    write_json(folder / "config.json", config)
    return describe_model(open_checkpoint(str(folder), load_format="dummy"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("case", HYBRIDS)
def test_a_slowly_decaying_state_stays_right_for_4000_tokens(tmp_path, case, backend):
    network = random_network(CONFIGS[case] | {"max_position_embeddings": 4096})
    ids = np.random.default_rng(0).integers(4, 300, size=4000).tolist()

    def set_rates(low, high):
        for name, weight in network.named_parameters():
            if name.endswith("A_log"):
                weight.data.copy_(torch.linspace(low, high, len(weight)))

    set_rates(-3, -2)
    forgetful = network_logprobs(network, ids)
    set_rates(-11, -7)  # A state halves in 1,000 to 50,000 tokens.
    expected = network_logprobs(network, ids)
    assert abs(expected - forgetful)[-500:].mean() > 0.05
    options = {"backend": backend, "kv_cache_memory_bytes": 2**26, "max_num_batched_tokens": 700}
    difference = abs(our_logprobs(save(network, tmp_path), ids, **options) - expected)
    print(f"mean {difference.mean():.6f}, in the last 500 tokens {difference[-500:].mean():.6f}")
    assert max(difference.mean(), difference[-500:].mean()) <= 0.01


def test_the_published_layout_and_its_text_only_copy_load(tmp_path):
    """Published files have a vision tower, a draft head, and experts in two stacks."""
    config = {"model_type": "qwen3_5_moe", "text_config": CONFIGS["qwen3.5-moe"]}
    network = random_network(config | {"vision_config": QWEN_VISION, **QWEN_IMAGE_TOKENS})
    published = save(network, tmp_path / "published", save_original_format=False)
    tensors = load_file(file := tmp_path / "published/model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    head = {"mtp.fc.weight": np.ones((128, 256), np.float32)}
    save_file(tensors | head, file, {"format": "pt"})
    ours = our_logprobs(published)
    assert abs(ours - network_logprobs(network)).mean() <= 0.01

    text_only = AutoModelForCausalLM.from_pretrained(published)
    assert type(text_only).__name__ == "Qwen3_5MoeForCausalLM"
    assert (our_logprobs(save(text_only, tmp_path / "text")) == ours).all()


def test_a_fine_tune_whose_names_are_nested_thrice_loads(family, tmp_path):
    """Many published fine-tunes of Qwen3.5 were saved so."""
    model = family("qwen3.5-multimodal")[1]
    copy, once = shutil.copytree(model, tmp_path / "nested"), "language_model."
    tensors = load_file(file := copy / "model.safetensors")
    save_file({name.replace(once, 3 * once): t for name, t in tensors.items()}, file)
    assert f"model.{3 * once}norm.weight" in load_file(file)
    assert (our_logprobs(str(copy)) == our_logprobs(model)).all()


def test_quantization_may_be_declared_in_the_text_config(family, tmp_path):
    packed, _ = write_quantized(family("qwen3.5-multimodal")[1], tmp_path, "fp8")
    expected, file = our_logprobs(packed), tmp_path / "packed/config.json"
    config = json.loads(file.read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    write_json(file, config)
    assert (our_logprobs(packed, quantization="fp8") == expected).all()


@pytest.mark.parametrize("case", ["qwen3.5", "nemotron-h"])
def test_the_last_state_embeds(family, case):
    network, model = family(case)
    with open_llm(model, runner="pooling", max_num_batched_tokens=32) as llm:
        (output,) = llm.embed([PROMPT], use_tqdm=False)
    with torch.inference_mode():
        last = network.model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    np.testing.assert_allclose(output.outputs.embedding, last / last.norm(), atol=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_quantization_spares_the_steps_and_betas(family, backend):
    spec, tables = describe_model(open_checkpoint(family("qwen3.5")[1])), []

    def build(ops):
        tables.append(ops.weights.table if backend == "torch" else ops._packer.weights)
        return spec.build(ops, Shard())

    find_platform("cpu", backend).load(BackendConfig("auto", "int4", 1), build, Alone())
    encodings = {source.name: w.encoding for w in tables[0] for source in w.sources}
    found = [
        encodings[name] for m in "abz" for name in encodings if f"0.linear_attn.in_proj_{m}" in name
    ]
    assert found == ["float32", "float32", "int4"]


def test_stages_take_equal_work_from_unequal_blocks(tmp_path):
    """An MLP block has four times the weights of an attention block."""
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "*" * 16 + "-" * 12}
    spec = describe(tmp_path, config | {"vocab_size": 256})
    sizes = [sum(t.nbytes for t in spec.tensors(Shard(stage, 4))) for stage in range(4)]
    assert max(sizes) < 1.1 * min(sizes)


def test_ranks_must_hold_whole_norm_groups_unless_there_is_one(tmp_path):
    config = CONFIGS["nemotron-h"]
    describe(tmp_path, config | {"n_groups": 1}).check_split(1, 4)
    with pytest.raises(ConfigError, match=r"the 2 groups in which .* work are 1, 2$"):
        describe(tmp_path, config | {"n_groups": 2}).check_split(1, 4)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"time_step_limit": [0.0, math.inf]}, (0, math.inf)),
        ({"time_step_limit": [0.001, {"__float__": "Infinity"}]}, (0.001, math.inf)),
        ({"time_step_limit": [0, None]}, (0, math.inf)),
        ({"mamba_dt_limit": [0.5, 2]}, (0.5, 2)),
    ],
    ids=str,
)
def test_each_spelling_of_the_step_limit_is_read(tmp_path, keys, expected):
    stack = describe(tmp_path, CONFIGS["nemotron-h"] | keys).stack
    assert {spec.step_range for spec in find_all(RecurrenceSpec, stack)} == {expected}


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen3.5", "layer_types", ["linear_attention", "sliding_attention", "full_attention"]),
        ("qwen3.5", "linear_num_key_heads", 3),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "hidden_act", "gelu"),
        ("qwen3.5-moe", "norm_topk_prob", False),
        ("granite4-h", "position_embedding_type", "alibi"),
        ("granite4-h", "normalization_function", "layernorm"),
        ("granite4-h", "mamba_d_head", 16),
        ("granite4-h", "mamba_n_groups", 3),
        ("granite4-h", "time_step_limit", [1.0, 0.5]),
        ("nemotron-h", "time_step_limit", ["0", "inf"]),
        ("nemotron-h", "hybrid_override_pattern", "M-X"),
        ("nemotron-h", "mamba_hidden_act", "relu"),
        ("nemotron-h", "sliding_window", 64),
        ("nemotron-h", "intermediate_size", [64, 128]),
        ("nemotron-h-latent", "n_shared_experts", 2),
    ],
    ids=str,
)
def test_a_key_that_cannot_be_honoured_is_named(tmp_path, case, key, value):
    with pytest.raises(CheckpointError) as refusal:
        describe(tmp_path, CONFIGS[case] | {key: value})
    assert f"{key!r} in the config is {value!r}" in str(refusal.value)
