"""DeepSeek V3 and its kin: what their checkpoints have beyond those of other families."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.families import CONFIGS, network_logprobs, our_logprobs
from tests.support.packing import write_quantized
from tests.support.small_models import gguf_tensors, write_gguf, write_json
from tokenmill.checkpoints import QuantizedMatrix, open_checkpoint
from tokenmill.config.sections import Shard
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import describe_model, open_supported

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def as_gguf(network, model, *, is_split):
    """The tensors and metadata that llama.cpp's converter writes, or wrote before it split."""
    config, tensors = network.config, load_file(Path(model) / "model.safetensors")
    heads, key_dim, rank = config.num_attention_heads, config.qk_nope_head_dim, config.kv_lora_rank
    for name in list(tensors):
        if ".experts.0." in name:
            names = [
                name.replace(".experts.0.", f".experts.{n}.")
                for n in range(config.n_routed_experts)
            ]
            tensors[name.replace(".experts.0.", ".experts.")] = np.stack([*map(tensors.pop, names)])
        elif name.endswith("correction_bias"):
            tensors[name.replace("_bias", ".bias")] = tensors.pop(name)
        elif "kv_b_proj" in name and is_split:
            keys, values = np.split(tensors.pop(name).reshape(heads, -1, rank), [key_dim], axis=1)
            tensors[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2).copy()
            tensors[name.replace("kv_b", "v_b")] = values.copy()
    sizes = {"key_length": key_dim + config.qk_rope_head_dim, "value_length": config.v_head_dim}
    if is_split:
        sizes = {f"{key}_mla": size for key, size in sizes.items()} | {"head_count_kv": 1}
        sizes |= {"key_length": rank + config.qk_rope_head_dim, "value_length": rank}
    sizes |= {"q_lora_rank": config.q_lora_rank or 0, "kv_lora_rank": rank}
    keys = {f"attention.{key}": size for key, size in sizes.items()} | {
        "rope.dimension_count": config.qk_rope_head_dim,
        "leading_dense_block_count": 1,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": True,
        "expert_gating_func": 2,
    }
    rope = config.rope_parameters
    if rope["rope_type"] == "yarn":
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
            "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
        }
    plain = config.to_dict() | {"rope_theta": rope["rope_theta"]}

    def write(path, tensors, **changes):
        metadata = {f"{{}}.{key}": value for key, value in (keys | changes).items()}
        return write_gguf(path, tensors, metadata, plain, "deepseek2")

    return gguf_tensors(tensors, plain, "deepseek2", pair_rotary=False), write


@pytest.mark.parametrize(
    ("case", "is_split"), [("deepseek-v3", True), ("deepseek-v3", False), ("glm4-moe-lite", True)]
)
def test_a_gguf_file_keeps_its_logprobs(family, tmp_path, case, is_split):
    network, model = family(case)
    tensors, write = as_gguf(network, model, is_split=is_split)
    changes = {}
    if case == "glm4-moe-lite":  # Its files have a draft head's block, and no gating function.
        tensors |= {name.replace("blk.1.", "blk.2."): t for name, t in tensors.items()}
        changes = {"block_count": 3, "nextn_predict_layers": 1, "expert_gating_func": None}
    path, expected = write(tmp_path / "m.gguf", tensors, **changes), network_logprobs(network)
    assert abs(our_logprobs(path, backend="torch") - expected).mean() <= 1e-4
    assert abs(our_logprobs(path) - expected).mean() <= 0.01


def test_each_heads_matrices_keep_the_grid_of_a_gguf_file(family, tmp_path):
    floats, write = as_gguf(*family("deepseek-v3"), is_split=True)
    stacks = [name for name in floats if name.endswith(("k_b.weight", "v_b.weight"))]
    packed = {name: (gguf.quantize(floats[name], Q8_0), Q8_0) for name in stacks}
    path = write(tmp_path / "packed.gguf", floats | packed)
    twin = write(tmp_path / "twin.gguf", floats | {n: gguf.dequantize(*packed[n]) for n in stacks})
    tensors = describe_model(open_supported(path)).tensors(Shard(rank=1, num_ranks=2))
    assert sum(isinstance(tensor.read(), QuantizedMatrix) for tensor in tensors) == 2 * len(stacks)
    expected = our_logprobs(twin, backend="torch")
    assert np.array_equal(our_logprobs(path, backend="torch"), expected)
    # The integer kernels round activations to 8 bits.
    assert abs(our_logprobs(path) - expected).mean() <= 0.05


def test_other_models_in_deepseeks_gguf_architecture_are_refused(family, tmp_path):
    tensors, write = as_gguf(*family("deepseek-v3"), is_split=True)
    unbiased = {name: tensor for name, tensor in tensors.items() if "exp_probs_b" not in name}
    for given, changes, cause in [
        (unbiased, {"expert_gating_func": None}, "DeepSeek V2 is not supported"),
        (tensors, {"expert_gating_func": 1}, "expert_gating_func"),
        (tensors, {"attention.temperature_scale": 0.1}, "temperature_scale"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            open_supported(write(tmp_path / "m.gguf", given, **changes))


def test_a_published_checkpoint_has_fp8_blocks_and_a_layer_that_is_not_run(family, tmp_path):
    packed, twin = map(Path, write_quantized(family("deepseek-v3")[1], tmp_path, "fp8"))
    with (packed / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    assert header["model.layers.0.self_attn.kv_b_proj.weight"]["dtype"] == "F8_E4M3"
    tensors = load_file(twin / "model.safetensors")
    tensors |= {name.replace("layers.1.", "layers.2."): t for name, t in tensors.items()}
    save_file(tensors, twin / "model.safetensors")
    expected = our_logprobs(str(twin), backend="torch")
    for backend in ("cpu", "torch"):
        assert abs(our_logprobs(str(packed), backend=backend) - expected).mean() <= 0.01


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("deepseek-v3", "num_key_value_heads", 2),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("deepseek-v3", "qk_rope_head_dim", 7),
        ("deepseek-v3", "scoring_func", "softmax"),
        ("glm4-moe-lite", "mlp_layer_types", ["dense"]),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(tmp_path, case, key, value):
    write_json(tmp_path / "config.json", CONFIGS[case] | {key: value})
    with pytest.raises(CheckpointError, match=key):
        describe_model(open_checkpoint(str(tmp_path), load_format="dummy"))
