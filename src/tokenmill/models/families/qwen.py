"""Qwen2 and 2.5 have biases on queries, keys and values. Qwen3 has norms on queries and keys.

Each has a form with experts.
"""

from dataclasses import replace
from typing import ClassVar

from tokenmill.backends.ops import ExpertsSpec, MlpSpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject
from tokenmill.models.families.llama import Llama
from tokenmill.models.feedforward.experts import read_experts, with_gated_shared_expert
from tokenmill.models.feedforward.gguf import expert_names, shared_expert_names
from tokenmill.models.parts import FeedForward
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.weights import Weights


class _Qwen(Llama):
    defaults: ClassVar[JsonObject] = {
        **Llama.defaults,
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def stack(self) -> DecoderSpec:
        # Within its first chunk, dual chunk attention is plain attention.
        stack, chunks = super().stack(), self.config.section("dual_chunk_attention_config")
        keys = ("chunk_size", "original_max_position_embeddings")
        limit = min(chunks.count(key, stack.context_length) for key in keys)
        return replace(stack, context_length=min(stack.context_length, limit))

    def window(self, index: int) -> int | None:
        if not self.config.flag("use_sliding_window"):
            return None
        return self.sliding_window(index, index >= self.config.count("max_window_layers", least=0))


class Qwen2(_Qwen):
    gguf = GgufArchitecture("qwen2", "qwen2", "Qwen2ForCausalLM")

    def attention_biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(_Qwen):
    defaults: ClassVar[JsonObject] = {**_Qwen.defaults, "head_dim": 128}
    gguf = GgufArchitecture("qwen3", "qwen3", "Qwen3ForCausalLM")
    has_head_norms = True


class _QwenMoe(_Qwen):
    def mlp(self, layer: Weights, index: int) -> MlpSpec | ExpertsSpec | FeedForward:
        config = self.config
        count = config.count("num_local_experts", config.count("num_experts", 128, 0), least=0)
        skipped = (index + 1) % config.count("decoder_sparse_step", 1)
        if not count or skipped or index in config.integers("mlp_only_layers"):
            return super().mlp(layer, index)
        return read_experts(
            config,
            layer.under("mlp"),
            router="gate",
            count=count,
            inner=config.count("moe_intermediate_size", 768),
            activation=self.activation(),
            renormalize=config.flag("norm_topk_prob"),
        )


def _gguf_qwen2_moe_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    """Early files give neither the width of the experts nor that of the shared one."""
    top_k, inner = settings.count("expert_used_count"), settings.count("feed_forward_length")
    shared = settings.count("expert_shared_feed_forward_length", inner)
    return {
        "num_experts": settings.count("expert_count"),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": settings.count("expert_feed_forward_length", inner // top_k),
        "shared_expert_intermediate_size": shared,
        "qkv_bias": settings.has_tensor("attn_q.bias"),
    }


class Qwen2Moe(_QwenMoe):
    """Also Qwen1.5-MoE. A shared expert stands beside the routed ones."""

    defaults: ClassVar[JsonObject] = {
        **_Qwen.defaults,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    }
    gguf = GgufArchitecture(
        "qwen2moe",
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        config=_gguf_qwen2_moe_config,
        block={
            **GGUF_BLOCK,
            **expert_names(),
            **shared_expert_names("mlp.shared_expert"),
            "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        },
        undo={"ffn_gate_inp_shexp.weight": lambda row, _: views.reshaped(row, 1, row.shape[-1])},
    )

    def attention_biases(self) -> tuple[bool, bool]:
        return self.config.flag("qkv_bias", True), False

    def window(self, index: int) -> int | None:
        if not self.config.flag("use_sliding_window"):
            return None
        is_early = index < self.config.count("max_window_layers", least=0)
        return self.sliding_window(index, is_early and index % 2 == 0)

    def mlp(self, layer: Weights, index: int) -> MlpSpec | ExpertsSpec | FeedForward:
        mlp = super().mlp(layer, index)
        if isinstance(mlp, ExpertsSpec):
            return with_gated_shared_expert(self.config, layer.under("mlp"), mlp)
        return mlp


def gguf_qwen3_moe_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {
        "num_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "moe_intermediate_size": settings.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


class Qwen3Moe(_QwenMoe, Qwen3):
    defaults: ClassVar[JsonObject] = {
        **_Qwen.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
    }
    gguf = GgufArchitecture(
        "qwen3moe",
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        config=gguf_qwen3_moe_config,
        block={**GGUF_BLOCK, **expert_names()},
    )

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, True) if self.config.flag("use_sliding_window") else None
