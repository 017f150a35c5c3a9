"""Granite is Llama with four multipliers, and GraniteMoE adds experts."""

from dataclasses import replace

from tokenmill.backends.ops import AttentionSpec, ExpertsSpec
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject
from tokenmill.models.families.llama import Llama
from tokenmill.models.families.mistral import gguf_experts
from tokenmill.models.feedforward.experts import read_experts
from tokenmill.models.heads import HeadSpec
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.weights import Weights

GGUF_MOE_BLOCK = {
    **GGUF_BLOCK,
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.gate_proj",
    "ffn_up_exps": "block_sparse_moe.experts.{}.up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.{}.down_proj",
}


def gguf_multipliers(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {
        "embedding_multiplier": settings.number("embedding_scale", 1.0),
        "residual_multiplier": settings.number("residual_scale", 1.0),
        "attention_multiplier": settings.number("attention.scale", settings.head_dim**-0.5),
        "logits_scaling": settings.number("logit_scale", 1.0),
    }


class Granite(Llama):
    gguf = GgufArchitecture(
        "granite", "granite", "GraniteForCausalLM", config=gguf_multipliers, interleaved_rotary=True
    )

    def stack(self) -> DecoderSpec:
        stack, number = super().stack(), self.config.number
        embedding = replace(stack.embedding, scale=number("embedding_multiplier", 1.0))
        return replace(
            stack, embedding=embedding, residual_scale=number("residual_multiplier", 1.0)
        )

    def attention(self, attention: Weights, index: int) -> AttentionSpec:
        scale = self.config.number("attention_multiplier", 1.0)
        return replace(super().attention(attention, index), scale=scale)

    def head(self, embedding: StoredTensor) -> HeadSpec:
        return replace(super().head(embedding), scale=1 / self.config.number("logits_scaling", 1.0))


def _gguf_moe_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {**gguf_multipliers(settings, common), **gguf_experts(settings, common)}


class GraniteMoe(Granite):
    gguf = GgufArchitecture(
        "granitemoe",
        "granitemoe",
        "GraniteMoeForCausalLM",
        config=_gguf_moe_config,
        block=GGUF_MOE_BLOCK,
        interleaved_rotary=True,
    )

    def mlp(self, layer: Weights, index: int) -> ExpertsSpec:
        mixture = layer.under("block_sparse_moe")
        return read_experts(
            self.config.with_defaults({"num_experts_per_tok": 2}),
            mixture,
            router="router" if "router.weight" in mixture else "router.layer",
            count=self.config.count("num_local_experts", 8),
            inner=self.config.count("intermediate_size"),
            activation=self.activation(),
            renormalize=True,
        )
