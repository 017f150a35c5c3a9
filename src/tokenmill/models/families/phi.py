"""Phi-3, Phi-3.5 and Phi-4: Mistral with fused projections, and often long or partial rotary."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import MlpSpec, Projection
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject
from tokenmill.models.families.llama import Llama
from tokenmill.models.families.mistral import Mistral
from tokenmill.models.rotary import Rotary, read_rotary, rope_section
from tokenmill.models.weights import Weights, split


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    original = settings.count(
        "rope.scaling.original_context_length", settings.count("context_length")
    )
    window = settings.optional_count("attention.sliding_window")
    return {"sliding_window": window, "original_max_position_embeddings": original}


class Phi3(Mistral):
    defaults: ClassVar[JsonObject] = {
        **Llama.defaults,
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    gguf = GgufArchitecture(
        "phi3",
        "phi3",
        "Phi3ForCausalLM",
        config=_gguf_config,
        block={**GGUF_BLOCK, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    )

    def qkv(self, attention: Weights) -> Sequence[Projection]:
        widths = [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]
        return split(attention.linear("qkv_proj", sum(widths), self.width), *widths)

    @cached_property
    def rope(self) -> Rotary:
        rope = rope_section(self.config)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # longrope's first names
            rope = rope.with_values({"rope_type": "longrope"})
        return read_rotary(self.config, self.head_dim, rope, partial=True)

    def mlp(self, layer: Weights, index: int) -> MlpSpec:
        inner = self.config.count("intermediate_size")
        gate, up = split(layer.linear("mlp.gate_up_proj", 2 * inner, self.width), inner, inner)
        down = layer.linear("mlp.down_proj", self.width, inner)
        return MlpSpec(gate, up, down, self.activation())
