"""The GGUF files of Qwen3.5 and Qwen3-Next."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf import ssm
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings, Undo
from tokenmill.config.json import Json, JsonObject
from tokenmill.models.families.qwen_vl_gguf import mrope_config

_MLP = ("gate", "up", "down")
_BLOCK = {
    **{role: name for role, name in GGUF_BLOCK.items() if role != "ffn_norm"},
    "post_attention_norm": "post_attention_layernorm",
    **ssm.names("linear_attn"),
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _MLP},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _MLP},
}
_NEXTN = {
    **{role: f"mtp.layers.0.{name}" for role, name in _BLOCK.items()},
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}


def _config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    value_heads = settings.count("ssm.time_step_rank")
    rotated = settings.count("rope.dimension_count", settings.head_dim)
    config: dict[str, Json] = {
        **mrope_config(settings, common),
        # Also here, so that it outlives an override of `rope_parameters`.
        "partial_rotary_factor": rotated / settings.head_dim,
        "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
        "linear_num_key_heads": settings.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": settings.count("ssm.state_size"),
        "linear_value_head_dim": settings.count("ssm.inner_size") // value_heads,
        "layer_types": [
            "linear_attention" if f"blk.{i}.ssm_a" in settings.tensor_names else "full_attention"
            for i in range(settings.layers)
        ],
        "mtp_num_hidden_layers": settings.count("block_count") - settings.layers,
    }
    if settings.get("expert_count"):
        config |= {
            "num_experts": settings.count("expert_count"),
            "num_experts_per_tok": settings.count("expert_used_count"),
            "moe_intermediate_size": settings.count("expert_feed_forward_length"),
            "shared_expert_intermediate_size": settings.count("expert_shared_feed_forward_length"),
        }
    return config


def _head_order(settings: GgufSettings) -> list[int]:
    """Where each value head is. The file has the first of every key head, then the second ones."""
    heads, key_heads = settings.count("ssm.time_step_rank"), settings.count("ssm.group_count")
    if heads > settings.count("embedding_length"):  # A damaged count would take all memory.
        raise settings.refuse("ssm.time_step_rank", "the number of value heads")
    if heads % key_heads:
        raise settings.refuse("ssm.group_count", f"a divisor of {heads}")
    order: list[int] = np.arange(heads).reshape(-1, key_heads).T.ravel().tolist()
    return order


def _regrouped(tensor: StoredTensor, settings: GgufSettings, key: str) -> StoredTensor:
    """Restores the order of the value heads in a tensor's last rows, which `key` counts."""
    heads, rows, count = _head_order(settings), tensor.shape[0], settings.count(key)
    if count > rows or len(tensor.shape) > 2:
        raise ValueError
    if heads == sorted(heads):
        return tensor
    values = np.arange(rows - count, rows).reshape(len(heads), -1)[heads]
    return views.permuted_rows(tensor, [*range(rows - count), *values.ravel().tolist()])


def _regrouped_inputs(tensor: StoredTensor, settings: GgufSettings) -> StoredTensor:
    heads = _head_order(settings)
    return tensor if heads == sorted(heads) else views.permuted_columns(tensor, heads)


_by_head = partial(_regrouped, key="ssm.time_step_rank")
_by_value = partial(_regrouped, key="ssm.inner_size")

_UNDO: Mapping[str, Undo] = {
    "ssm_conv1d.weight": ssm.conv_weight,
    "ssm_a": ssm.log_rate,
    "ssm_norm.weight": ssm.flattened,  # This also keeps `shifted_norms` from it.
    "ffn_gate_inp_shexp.weight": lambda tensor, _: views.reshaped(tensor, 1, tensor.shape[-1]),
}
_UNDO_HEAD_ORDER: Mapping[str, Undo] = {
    **_UNDO,
    **dict.fromkeys(("attn_qkv.weight", "attn_gate.weight"), _by_value),
    **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias"), _by_head),
    "ssm_conv1d.weight": lambda tensor, file: ssm.conv_weight(_by_value(tensor, file), file),
    "ssm_a": lambda tensor, file: _by_head(ssm.log_rate(tensor, file), file),
    "ssm_out.weight": _regrouped_inputs,
}

_architecture = partial(
    GgufArchitecture, config=_config, block=_BLOCK, nextn=_NEXTN, shifted_norms=True
)
DENSE = _architecture("qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM", undo=_UNDO_HEAD_ORDER)
MOE = _architecture("qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", undo=_UNDO_HEAD_ORDER)
NEXT = _architecture("qwen3next", "qwen3_next", "Qwen3NextForCausalLM", undo=_UNDO)
