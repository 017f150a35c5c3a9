"""MiniMax-M2: experts with sigmoid scores, and query and key norms over all heads at once."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import MixtureSpec, SigmoidScores
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block
from tokenmill.models.families.llama import Llama
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.gguf import expert_names, sigmoid_config
from tokenmill.models.feedforward.layouts import read_expert_mlps
from tokenmill.models.feedforward.routers import read_router
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.weights import Weights

_FIXED: JsonObject = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "routed_scaling_factor": 1.0,
    "shared_intermediate_size": 0,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
}
"""Transformers has no other value for these keys, though other implementations do."""


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return sigmoid_config(settings, "num_local_experts")


class MiniMaxM2(Llama):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 200_064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196_608,
        "rope_theta": 5e6,
        "num_experts_per_tok": 8,
    }
    gguf = GgufArchitecture(
        "minimax-m2",
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        config=_gguf_config,
        block={**GGUF_BLOCK, **expert_names(), "exp_probs_b.bias": "mlp.e_score_correction_bias"},
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        for key, value in _FIXED.items():
            self.config.require(key, value)

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        return self.sequential(
            layer, index, self.wide_norm_attention(layer.under("self_attn"), index)
        )

    def attention_biases(self) -> tuple[bool, bool]:
        return False, False

    def window(self, index: int) -> None:
        return None

    @cached_property
    def rope(self) -> Rotary:
        share = self.config.count("rotary_dim", self.head_dim) / self.head_dim
        config = self.config.with_defaults({"partial_rotary_factor": share})
        return read_rotary(config, self.head_dim, partial=True)

    def mlp(self, layer: Weights, index: int) -> Experts:
        config = self.config
        mixture = layer.under("mlp" if "mlp.gate" in layer else "block_sparse_moe")
        count = config.count("num_experts", config.count("num_local_experts", 256))
        router = read_router(config, mixture, "gate", count, renormalize=True)
        scores = SigmoidScores(mixture.tensor("e_score_correction_bias", count))
        inner = config.count("intermediate_size")
        experts = read_expert_mlps(mixture, count, self.width, inner, self.activation())
        return Experts(MixtureSpec(replace(router, sigmoid=scores), experts))
