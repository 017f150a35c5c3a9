"""Gemma 4's GGUF files. Their plain keys describe the full layers, and `_swa` keys the others."""

from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject

FOLDED_SCALES = "expert_scales_are_folded"
"""A config key of our own. In NVFP4 files, each expert's scale is a factor of its weights."""

_BLOCK = {
    **GGUF_BLOCK,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{p}_exps": f"experts.{{}}.{p}_proj" for p in ("gate", "up", "down")},
}
_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def _config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    kinds, size = settings.layer_types(period=6), settings.count("attention.key_length_swa")
    sizes = {"sliding_attention": size, "full_attention": settings.head_dim}
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        settings.require(key, size)
    kv_heads = settings.per_layer("attention.head_count_kv", settings.heads)
    inner = settings.per_layer("feed_forward_length")
    theta = settings.number("rope.freq_base_swa", 1e4)
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    return {
        "layer_types": kinds,
        "sliding_window": settings.count("attention.sliding_window"),
        "per_layer_config": {
            str(layer): {"num_key_value_heads": kv_heads[layer], "head_dim": sizes[kind]}
            for layer, kind in enumerate(kinds)
        },
        "rope_parameters": {
            "full_attention": common["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": theta},
        },
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in settings.tensor_names,
        "num_kv_shared_layers": settings.count("attention.shared_kv_layers", 0, least=0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": settings.optional_count("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": common["vocab_size"],
        "enable_moe_block": settings.has_tensor("ffn_gate_inp.weight"),
        FOLDED_SCALES: not settings.has_tensor("ffn_down_exps.scale"),
        "num_experts": settings.optional_count("expert_count"),
        "top_k_experts": settings.optional_count("expert_used_count"),
        "moe_intermediate_size": settings.optional_count("expert_feed_forward_length"),
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
    }


GEMMA4_GGUF = GgufArchitecture(
    "gemma4", "gemma4_text", "Gemma4ForCausalLM", config=_config, block=_BLOCK, outer=_OUTER
)
