"""Gemma 2 and 3: norms of `1 + weight` around attention and the MLP, and sliding windows."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.batch import MEDIA_ENDS
from tokenmill.backends.ops import Activation, AttentionSpec, NormSpec, RotarySpec, Sight
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, BlockSpec
from tokenmill.models.families.llama import Llama
from tokenmill.models.families.text_half import TextHalf
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.heads import HeadSpec
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.towers import gemma3
from tokenmill.models.towers.tower import Tower
from tokenmill.models.weights import Weights

_GGUF_BLOCK = {
    **GGUF_BLOCK,
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _gguf_config(settings: GgufSettings, period: int, layers_of_27b: int) -> JsonObject:
    # GGUF omits the query scale, which differs from the head size in the 27B models alone.
    by_width = settings.count("embedding_length") // settings.heads
    is_27b = settings.layers == layers_of_27b
    window = settings.optional_count("attention.sliding_window")
    return {
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": by_width if is_27b else settings.head_dim,
        "sliding_window": window,
        "layer_types": [
            "sliding_attention" if window and (layer + 1) % period else "full_attention"
            for layer in range(settings.layers)
        ],
        "attn_logit_softcapping": settings.optional_number("attn_logit_softcapping"),
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
    }


class Gemma2(Llama):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    gguf = GgufArchitecture(
        "gemma2",
        "gemma2",
        "Gemma2ForCausalLM",
        config=lambda settings, common: _gguf_config(settings, period=2, layers_of_27b=46),
        block=_GGUF_BLOCK,
        shifted_norms=True,
    )

    def stack(self) -> DecoderSpec:
        self.config.require("use_bidirectional_attention", False)
        stack = super().stack()
        return replace(stack, embedding=replace(stack.embedding, scale=self.width**0.5))

    def block(self, layer: Weights, index: int) -> BlockSpec:
        block = super().block(layer, index)
        return replace(
            block,
            attention_output_norm=block.mlp_norm,
            mlp_norm=self.norm(layer, "pre_feedforward_layernorm", self.width),
            mlp_output_norm=self.norm(layer, "post_feedforward_layernorm", self.width),
        )

    def norm(self, parent: Weights, module: str, width: int) -> NormSpec:
        norm = super().norm(parent, module, width)
        return replace(norm, weight=views.plus_one(norm.weight))

    def attention(self, attention: Weights, index: int) -> AttentionSpec:
        return replace(
            super().attention(attention, index),
            scale=self.config.number("query_pre_attn_scalar") ** -0.5,
            soft_cap=self.config.optional_number("attn_logit_softcapping"),
        )

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, index % 2 == 0)

    def activation(self) -> Activation:
        return self.config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")

    def head(self, embedding: StoredTensor) -> HeadSpec:
        soft_cap = self.config.optional_number("final_logit_softcapping")
        return replace(super().head(embedding), soft_cap=soft_cap)


def _gguf_gemma3_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    local_theta = settings.number("rope.freq_base_swa", 1e4)
    local: JsonObject = {"rope_type": "default", "rope_theta": local_theta}
    rope = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    period = settings.count("attention.sliding_window_pattern", 6)
    return {**_gguf_config(settings, period, layers_of_27b=62), "rope_parameters": rope}


class Gemma3(TextHalf, Gemma2):
    defaults: ClassVar[JsonObject] = {
        **Gemma2.defaults,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
    }
    gguf = GgufArchitecture(
        "gemma3",
        "gemma3_text",
        "Gemma3ForCausalLM",
        config=_gguf_gemma3_config,
        block=_GGUF_BLOCK,
        shifted_norms=True,
    )
    projectors = (gemma3.PROJECTOR,)
    has_head_norms = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        # Transformers reads this key but does not apply it, so no answer is known to be right.
        self.config.require("attn_logit_softcapping", None)

    def tower(self) -> Tower | None:
        return self._tower

    @cached_property
    def _tower(self) -> Tower | None:
        return self.optional_tower(gemma3.read_tower)

    def decoder_layer(self, layer: Weights, index: int) -> BlockSpec | Block:
        """In every layer, an image's tokens see each other."""
        block = self.block(layer, index)
        if self._tower is None:
            return block
        attention = self.self_attention(layer.under("self_attn"), index)
        return replace(block.as_block(), mixer=replace(attention, sight=Sight(ends=MEDIA_ENDS)))

    def window(self, index: int) -> int | None:
        period = self.config.count("sliding_window_pattern", 6)
        return self.sliding_window(index, (index + 1) % period > 0)

    @cached_property
    def rope(self) -> Rotary:
        by_kind = self.config.section("rope_parameters")
        if by_kind.values.keys() - {"full_attention", "sliding_attention"}:
            raise self.config.refuse("rope_parameters", "a section for each kind of layer")
        scaling = self.config.section("rope_scaling").values
        rope = by_kind.section("full_attention").with_values(scaling)
        return read_rotary(self.config, self.head_dim, rope)

    @cached_property
    def _local_rope(self) -> Rotary:
        rope = self.config.section("rope_parameters").section("sliding_attention")
        theta = self.config.number("rope_local_base_freq", 10_000.0)
        return read_rotary(self.config, self.head_dim, rope.with_defaults({"rope_theta": theta}))

    def rotary(self, index: int) -> RotarySpec:
        return (self._local_rope if self.window(index) else self.rope).spec
