"""Mistral is Llama with a sliding window, and Mixtral adds experts."""

from typing import ClassVar

from tokenmill.backends.ops import ExpertsSpec
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject
from tokenmill.models.families.llama import Llama
from tokenmill.models.feedforward.experts import read_experts
from tokenmill.models.weights import Weights


class Mistral(Llama):
    defaults: ClassVar[JsonObject] = {
        **Llama.defaults,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, by_default=True)


def gguf_experts(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {
        "num_local_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
    }


class Mixtral(Mistral):
    defaults: ClassVar[JsonObject] = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    }
    gguf = GgufArchitecture(
        "llama",
        "mixtral",
        "MixtralForCausalLM",
        config=gguf_experts,
        block={
            **GGUF_BLOCK,
            "ffn_gate_inp": "block_sparse_moe.gate",
            "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
            "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
            "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
        },
        interleaved_rotary=True,
        only_with="expert_count",
    )

    def mlp(self, layer: Weights, index: int) -> ExpertsSpec:
        config = self.config
        return read_experts(
            config,
            layer.under("mlp" if "mlp.gate" in layer else "block_sparse_moe"),
            router="gate",
            count=config.count("num_local_experts", config.count("num_experts", 8)),
            inner=config.count("intermediate_size"),
            activation=self.activation(),
            renormalize=True,
        )
