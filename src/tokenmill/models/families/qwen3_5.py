"""Qwen3.5 and its successors: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import NormSpec, Projection, RecurrenceSpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import SequentialBlock, feed_forward
from tokenmill.models.draft_head import DraftHeadSpec
from tokenmill.models.families.llama import Llama
from tokenmill.models.heads import HeadSpec
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.mixers.recurrence import Recurrence, read_taps
from tokenmill.models.parts import FeedForward, Mixer
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.weights import Weights, split, split_interleaved

_ATTENDS = {"linear_attention": False, "full_attention": True}


class Qwen35(Llama):
    """Of a multimodal checkpoint, only the text model is loaded.

    A text has the same position on all three axes of M-RoPE, which is then plain rotary.
    """

    defaults: ClassVar[JsonObject] = {
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
    }
    has_head_norms = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        self._multimodal = "text_config" in config.values
        if self._multimodal:
            text, key = config.section("text_config"), "tie_word_embeddings"
            config = text.with_values({key: config.flag(key) or text.flag(key)})
        super().__init__(config, weights)
        config = self.config
        config.require("attn_output_gate", True)
        for key in ("hidden_act", "output_gate_type"):
            config.require(key, "silu", "swish")
        self.key_heads = config.count("linear_num_key_heads", 16)
        self.value_heads = config.count("linear_num_value_heads", 32)
        self.key_dim = config.count("linear_key_head_dim", 128)
        self.value_dim = config.count("linear_value_head_dim", 128)
        if self.value_heads % self.key_heads:
            raise config.refuse("linear_num_key_heads", f"a divisor of {self.value_heads}")

    def body(self) -> Weights:
        if self._multimodal:
            return self.weights.body("model.language_model", "language_model", "model")
        # The text-only class saves a model under the names that it was loaded from.
        body, nested = super().body(), "language_model"
        return replace(body, prefix=f"{body.prefix}{nested}.") if nested in body else body

    def decoder_layer(self, layer: Weights, index: int) -> SequentialBlock:
        by_default = (index + 1) % self.config.count("full_attention_interval", 4) == 0
        if self.layer_type(index, _ATTENDS, by_default):
            return self.attention_layer(layer, index)
        return self._block(layer, index, self._delta_net(layer.under("linear_attn")))

    def attention_layer(self, layer: Weights, index: int) -> SequentialBlock:
        """A block with attention, whatever `layer_types` says. A draft head has one too."""
        return self._block(layer, index, self.self_attention(layer.under("self_attn"), index))

    def mtp_head(self, embedding: StoredTensor, head: HeadSpec) -> DraftHeadSpec:
        mtp, width = self.mtp_weights("mtp", "fc.weight"), self.width
        self.config.require("mtp_use_dedicated_embeddings", False)
        return DraftHeadSpec.multi_token(
            embedding,
            (
                self.norm(mtp, "pre_fc_norm_embedding", width),
                self.norm(mtp, "pre_fc_norm_hidden", width),
            ),
            mtp.linear("fc", width, 2 * width),
            self.attention_layer(mtp.under("layers.0"), self.num_layers),
            self.norm(mtp, "norm", width),
            head,
        )

    def self_attention(self, attention: Weights, index: int) -> Attention:
        size, bias = self.head_dim, self.config.flag("attention_bias")
        fused = attention.linear("q_proj", 2 * self.heads * size, self.width, bias)
        queries, gate = split_interleaved(fused, size, size)
        keys, values = (
            attention.linear(module, self.kv_heads * size, self.width, bias)
            for module in ("k_proj", "v_proj")
        )
        spec, output = self.attention(attention, index), self.output(attention)
        return Attention([queries, keys, values], spec, output, self.rotary(index), gate=gate)

    def delta_projections(self, mixer: Weights) -> Sequence[Projection]:
        """In the order that `Recurrence` takes."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return [
            *split(mixer.linear("in_proj_qkv", 2 * keys + values, self.width), keys, keys, values),
            mixer.linear("in_proj_z", values, self.width),
            mixer.linear("in_proj_a", self.value_heads, self.width),
            mixer.linear("in_proj_b", self.value_heads, self.width),
        ]

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        return feed_forward(self.mlp(layer, index))

    def norm(self, parent: Weights, module: str, width: int) -> NormSpec:
        norm = super().norm(parent, module, width)
        return replace(norm, weight=views.plus_one(norm.weight))

    def window(self, index: int) -> None:
        return None

    @cached_property
    def rope(self) -> Rotary:
        return read_rotary(self.config, self.head_dim, partial=True)

    def _block(self, layer: Weights, index: int, mixer: Mixer) -> SequentialBlock:
        return SequentialBlock(
            self.norm(layer, "input_layernorm", self.width),
            mixer,
            self.norm(layer, "post_attention_layernorm", self.width),
            self.feed_forward(layer, index),
        )

    def _delta_net(self, mixer: Weights) -> Recurrence:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        taps = self.config.count("linear_conv_kernel_dim", 4)
        spec = RecurrenceSpec(
            "delta",
            self.value_heads,
            self.key_heads,
            self.key_dim,
            self.value_dim,
            conv_weights=read_taps(mixer, taps, keys, keys, values),
            conv_biases=(),
            log_rate=mixer.tensor("A_log", self.value_heads),
            step_bias=mixer.tensor("dt_bias", self.value_heads),
            norm=super().norm(mixer, "norm", self.value_dim),  # The one norm without the added 1
            norm_group=self.value_dim,
        )
        output = mixer.linear("out_proj", self.width, values)
        return Recurrence(self.delta_projections(mixer), spec, output)
