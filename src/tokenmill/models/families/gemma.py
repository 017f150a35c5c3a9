"""Gemma 2 and 3: norms of `1 + weight` on both sides of each half, and mostly local attention."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.specs import Activation, AttentionSpec, NormSpec, RotarySpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.decoder import DecoderSpec
from tokenmill.models.endings import HeadSpec
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.settings import Settings
from tokenmill.models.weights import Weights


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


class Gemma3(Gemma2):
    """A multimodal checkpoint gives its text model."""

    defaults: ClassVar[JsonObject] = {
        **Gemma2.defaults,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
    }
    has_head_norms = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        self._multimodal = "text_config" in config.values
        if self._multimodal:
            tied = config.flag("tie_word_embeddings", True)
            config = config.section("text_config").with_values({"tie_word_embeddings": tied})
            if "language_model.model" in weights:  # Its name before Transformers 4.52
                weights = replace(weights, prefix="language_model.")
        super().__init__(config, weights)
        # Transformers reads this key but does not apply it, so no answer is known to be right.
        self.config.require("attn_logit_softcapping", None)

    def body(self) -> Weights:
        if self._multimodal:
            return self.weights.body("model.language_model", "language_model", "model")
        return super().body()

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
