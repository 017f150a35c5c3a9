"""GLM-4.5 to 4.7: DeepSeek V3's mixture of experts, on ordinary attention with partial rotary."""

from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import MlpSpec
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.families.nextn import WithNextn, gguf_nextn
from tokenmill.models.feedforward.experts import Experts, read_grouped_experts
from tokenmill.models.feedforward.gguf import GROUPED_NAMES, grouped_config
from tokenmill.models.feedforward.layouts import read_mlp
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.weights import Weights

_GGUF_BLOCK = {**GGUF_BLOCK, **GROUPED_NAMES, "post_attention_norm": "post_attention_layernorm"}


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {
        **grouped_config(settings),
        "attention_bias": settings.has_tensor("attn_q.bias"),
        "use_qk_norm": settings.has_tensor("attn_q_norm.weight"),
        "partial_rotary_factor": 1.0,  # Unless `rope_parameters` has another.
    }


class Glm4Moe(WithNextn):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 151_552,
        "hidden_size": 4096,
        "intermediate_size": 10_944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    }
    gguf = GgufArchitecture(
        "glm4moe",
        "glm4_moe",
        "Glm4MoeForCausalLM",
        config=_gguf_config,
        block=_GGUF_BLOCK,
        nextn=gguf_nextn(_GGUF_BLOCK),
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        self.has_head_norms = self.config.flag("use_qk_norm")

    def attention_biases(self) -> tuple[bool, bool]:
        return self.config.flag("attention_bias"), False

    def window(self, index: int) -> None:
        return None

    @cached_property
    def rope(self) -> Rotary:
        return read_rotary(self.config, self.head_dim, partial=True)

    def mlp(self, layer: Weights, index: int) -> MlpSpec | Experts:
        config, mlp = self.config, layer.under("mlp")
        if index < config.count("first_k_dense_replace", 1, least=0):
            return read_mlp(mlp, self.width, config.count("intermediate_size"), self.activation())
        return read_grouped_experts(config, mlp, self.activation())
