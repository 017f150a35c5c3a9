"""What llama.cpp's converter did to each family's config and tensor names, in reverse."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenmill.checkpoints.gguf.header import Metadata
from tokenmill.config.json import Json, JsonObject

_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_BLOCK = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GEMMA_BLOCK = _BLOCK | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PHI3_BLOCK = _BLOCK | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
# `{}` stands for an expert's number.
_MIXTRAL_BLOCK = _BLOCK | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_QWEN3_MOE_BLOCK = _BLOCK | {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
}
_GRANITE_MOE_BLOCK = _BLOCK | {
    "ffn_gate_inp": "block_sparse_moe.router",
    **{
        f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{part}_proj"
        for part in ("gate", "up", "down")
    },
}
_GPT2_OUTER = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
# The converter transposed these, and they stay so: quantized groups lie along rows.
_GPT2_BLOCK = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


@dataclass(frozen=True)
class Settings:
    """The metadata under an architecture's name."""

    metadata: Metadata
    architecture: str

    def size(self, key: str, default: int | None = None) -> int:
        key = f"{self.architecture}.{key}"
        value = self.metadata.get(key, int) or default
        if value is None or value < 0:
            raise self.metadata.error(f"{key} must be a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        key = f"{self.architecture}.{key}"
        value = self.metadata.get(key, float) or default
        return self.metadata.require(key, float) if value is None else value

    @property
    def layers(self) -> int:
        return self.size("block_count")

    @property
    def heads(self) -> int:
        return self.size("attention.head_count")

    @property
    def kv_heads(self) -> int:
        return self.size("attention.head_count_kv", self.heads)

    @property
    def head_size(self) -> int:
        return self.size("attention.key_length", self.size("embedding_length") // self.heads)


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    config: Callable[[Settings, JsonObject], JsonObject] = lambda settings, common: {}
    """The keys that it adds to the common ones, or replaces."""
    block: Mapping[str, str] = field(default_factory=lambda: _BLOCK)
    outer: Mapping[str, str] = field(default_factory=lambda: _OUTER)
    """The tensors outside the blocks."""
    layers: str = "model.layers"
    paired_rotary: bool = False
    """Query and key rows were reordered so that rotary pairs are neighbours."""
    shifted_norms: bool = False
    """Norm weights are stored with Gemma's 1 already added."""


def _granite(settings: Settings, common: JsonObject) -> JsonObject:
    return {
        "embedding_multiplier": settings.number("embedding_scale", 1.0),
        "residual_multiplier": settings.number("residual_scale", 1.0),
        "attention_multiplier": settings.number("attention.scale", settings.head_size**-0.5),
        "logits_scaling": settings.number("logit_scale", 1.0),
    }


def _gemma(settings: Settings, period: int, layers_of_27b: int) -> dict[str, Json]:
    # GGUF omits the query scale, which differs from the head size in the 27B models alone.
    by_width = settings.size("embedding_length") // settings.heads
    window = settings.size("attention.sliding_window", 0)
    return {
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": (
            by_width if settings.layers == layers_of_27b else settings.head_size
        ),
        "sliding_window": window or None,
        "layer_types": [
            "sliding_attention" if window and (layer + 1) % period else "full_attention"
            for layer in range(settings.layers)
        ],
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 0.0) or None,
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0.0) or None,
    }


def _gemma2(settings: Settings, common: JsonObject) -> JsonObject:
    return _gemma(settings, 2, 46)


def _gemma3(settings: Settings, common: JsonObject) -> JsonObject:
    local_theta = settings.number("rope.freq_base_swa", 1e4)
    local: JsonObject = {"rope_type": "default", "rope_theta": local_theta}
    rope = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    period = settings.size("attention.sliding_window_pattern", 6)
    return _gemma(settings, period, 62) | {"rope_parameters": rope}


def _phi3(settings: Settings, common: JsonObject) -> JsonObject:
    context = settings.size("context_length")
    return {
        "sliding_window": settings.size("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": settings.size(
            "rope.scaling.original_context_length", context
        ),
    }


def _smollm3(settings: Settings, common: JsonObject) -> JsonObject:
    return {"no_rope_layers": [int(layer % 4 != 3) for layer in range(settings.layers)]}


def _mixtral(settings: Settings, common: JsonObject) -> JsonObject:
    return {
        "num_local_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
    }


def _granite_moe(settings: Settings, common: JsonObject) -> JsonObject:
    return {**_granite(settings, common), **_mixtral(settings, common)}


def _gpt2(settings: Settings, common: JsonObject) -> JsonObject:
    return {
        "n_inner": common["intermediate_size"],
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


def _qwen3_moe(settings: Settings, common: JsonObject) -> JsonObject:
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


_FAMILIES = {
    "llama": Family("llama", "LlamaForCausalLM", paired_rotary=True),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": Family("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3_moe, _QWEN3_MOE_BLOCK),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", _gemma2, _GEMMA_BLOCK, shifted_norms=True),
    "gemma3": Family("gemma3_text", "Gemma3ForCausalLM", _gemma3, _GEMMA_BLOCK, shifted_norms=True),
    "phi3": Family("phi3", "Phi3ForCausalLM", _phi3, _PHI3_BLOCK),
    "granite": Family("granite", "GraniteForCausalLM", _granite, paired_rotary=True),
    "granitemoe": Family(
        "granitemoe", "GraniteMoeForCausalLM", _granite_moe, _GRANITE_MOE_BLOCK, paired_rotary=True
    ),
    "gpt2": Family("gpt2", "GPT2LMHeadModel", _gpt2, _GPT2_BLOCK, _GPT2_OUTER, "transformer.h"),
    "smollm3": Family("smollm3", "SmolLM3ForCausalLM", _smollm3, paired_rotary=True),
}
_MIXTRAL = Family("mixtral", "MixtralForCausalLM", _mixtral, _MIXTRAL_BLOCK, paired_rotary=True)


def find_family(settings: Settings) -> Family:
    if settings.architecture == "llama" and settings.size("expert_count", 0):
        return _MIXTRAL
    if settings.architecture not in _FAMILIES:
        raise settings.metadata.error(
            f"its architecture {settings.architecture!r} is not one of {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[settings.architecture]
