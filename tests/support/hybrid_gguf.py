"""Writes a hybrid model's tensors and metadata as llama.cpp's converter does."""

import re

import gguf
import numpy as np

from tests.support.families import DECODER, DELTA, GRANITE4, NEMOTRON, NEMOTRON_MOE, QWEN_MOE

SIZES = DECODER | {"max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 100.0}
# llama.cpp needs keys and values of one size. Three value heads to a key head make an order that
# is not its own inverse.
QWEN = SIZES | DELTA | {"linear_key_head_dim": 32, "linear_num_value_heads": 6}
QWEN_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2}
QWEN_KEYS |= {"ssm.time_step_rank": 6, "ssm.inner_size": 192, "full_attention_interval": 2}
QWEN_KEYS |= {"attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 8}
SECTIONS = {"rope.dimension_sections": [2, 1, 1, 0]}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
EXPERTS |= {"expert_shared_feed_forward_length": 128}
GRANITE = SIZES | GRANITE4 | {"layer_types": ["mamba", "attention"], "intermediate_size": 128}
GRANITE_KEYS = {"embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.125}
GRANITE_KEYS |= {"logit_scale": 2.0, "attention.head_count_kv": [0, 2]}
MAMBA_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.time_step_rank": 8}
MAMBA_KEYS |= {"ssm.inner_size": 256, "ssm.group_count": 1, "rope.scaling.finetuned": False}
NEMOTRON_H = SIZES | NEMOTRON | {"num_hidden_layers": 3}
NEMOTRON_KEYS = MAMBA_KEYS | {"ssm.inner_size": 192, "attention.head_count_kv": [0, 2, 0]}
NEMOTRON_KEYS |= {"attention.key_length": 16, "attention.value_length": 16}
NEMOTRON_KEYS |= {"attention.layer_norm_epsilon": 1e-5, "attention.layer_norm_rms_epsilon": None}
ROUTING = {"expert_weights_norm": True, "expert_weights_scale": 1.5, "moe_latent_size": 64}

# Transformers' config; the GGUF architecture and metadata.
CASES = {
    "qwen3.5": (QWEN | {"model_type": "qwen3_5_text"}, "qwen35", QWEN_KEYS | SECTIONS),
    "qwen3.5-moe": (
        QWEN | QWEN_MOE | {"model_type": "qwen3_5_moe_text"},
        "qwen35moe",
        QWEN_KEYS | SECTIONS | EXPERTS | {"feed_forward_length": None},
    ),
    "qwen3-next": (
        QWEN | QWEN_MOE | {"model_type": "qwen3_next"},
        "qwen3next",
        QWEN_KEYS | EXPERTS,
    ),
    "granite4-h": (
        GRANITE | {"model_type": "granitemoehybrid", "num_local_experts": 0},
        "granitehybrid",
        GRANITE_KEYS | MAMBA_KEYS | {"expert_count": 0},
    ),
    "granite4-h-moe": (
        GRANITE | {"model_type": "granitemoehybrid", "num_local_experts": 4, "mamba_n_groups": 2},
        "granitehybrid",
        GRANITE_KEYS | MAMBA_KEYS | EXPERTS | {"ssm.group_count": 2},
    ),
    "nemotron-h": (
        NEMOTRON_H | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "n_groups": 2},
        "nemotron_h",
        NEMOTRON_KEYS | {"feed_forward_length": [0, 0, 192], "ssm.group_count": 2},
    ),
    "nemotron-h-moe": (
        NEMOTRON_H
        | NEMOTRON_MOE
        | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E"}
        | {"n_routed_experts": 4, "moe_latent_size": 64},
        "nemotron_h_moe",
        NEMOTRON_KEYS | EXPERTS | ROUTING | {"feed_forward_length": [0, 0, 64]},
    ),
}

_DRAFT_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_DRAFT_NAMES |= {"norm": "shared_head_norm"}


def _tiled(values, axis=0):
    """From the value heads of one key head after another to the first of each, and so on."""
    heads = np.split(values, 6, axis)
    return np.concatenate([heads[index] for index in (0, 3, 1, 4, 2, 5)], axis)


def _qwen(name, tensor, reorders):
    name = name.replace("mtp.layers.0.", "model.layers.2.")
    if name.startswith("mtp."):
        name = f"blk.2.nextn.{_DRAFT_NAMES[name.split('.')[1]]}.weight"
    if name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if "qkvz" in name:
        parts = np.split(tensor.reshape(2, -1, 128), [32, 64, 160], axis=1)
        *qkv, gates = (part.reshape(-1, 128) for part in parts)
        return {name.replace("qkvz", "qkv"): np.concatenate(qkv), name.replace("qkvz", "z"): gates}
    if reorders and re.search(r"in_proj_qkv|conv1d", name):
        tensor = np.concatenate([tensor[:128], _tiled(tensor[128:])])
    elif reorders and re.search(r"in_proj_|A_log|dt_bias|out_proj", name):
        tensor = _tiled(tensor, axis=int("out_proj" in name))
    return {name: tensor}


def _mamba(name, tensor, config):
    if name.endswith((".A_log", ".D")):
        tensor = tensor[:, None]
    elif name.endswith(("mamba.norm.weight", "mixer.norm.weight")):
        tensor = tensor.reshape(config.get("n_groups", config.get("mamba_n_groups", 1)), -1)
    elif re.search("[qk]_proj", name):
        size = config.get("head_dim", 32)
        tensor = tensor.reshape(-1, 2, size // 2, 128).swapaxes(1, 2).reshape(-1, 128)
    elif found := re.search(r"layers\.(\d)\.(\w+)\.(input|output)_linear", name):
        layer, module, side = found.groups()
        shared = "_shexp" if config["num_local_experts"] else ""
        kind = shared if module == "shared_mlp" else "_exps"
        roles = ("gate", "up") if side == "input" else ("down",)
        parts = zip(roles, np.split(tensor, len(roles), -2), strict=True)
        return {f"blk.{layer}.ffn_{role}{kind}.weight": part for role, part in parts}
    return {name: tensor}


def convert(tensors, config, architecture):
    """The gguf package's table gives the names."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, tensors, converted = gguf.get_tensor_name_map(kind, 3), dict(tensors), {}
    for name in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(name.replace(".experts.0.", f".experts.{n}.")) for n in range(4)]
        stacked = name.replace(".experts.0.", ".experts.").replace("mixer.experts", "mlp.experts")
        tensors[stacked.replace("backbone", "model")] = np.stack(experts)
    for name, tensor in tensors.items():
        tensor = -np.exp(tensor) if name.endswith("A_log") else tensor
        tensor = tensor[:, 0] if name.endswith("conv1d.weight") else tensor
        name = name.replace("correction_bias", "correction.bias")
        if architecture.startswith("qwen"):
            parts = _qwen(name, tensor, reorders=architecture != "qwen3next")
        else:
            parts = _mamba(name, tensor, config)
        for own, part in parts.items():
            own = own.replace("dt_bias", "dt_proj.bias")
            own = own if own.startswith("blk.") else table.get_name(own, (".weight", ".bias"))
            assert own, name
            converted[own] = np.ascontiguousarray(part, np.float32)
    return converted
