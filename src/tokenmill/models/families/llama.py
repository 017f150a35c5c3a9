"""Llama 2 and 3, and SmolLM2. Most other decoders override a method or two of `Llama`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, TypeVar

from tokenmill.backends.ops import (
    Activation,
    AttentionSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    Projection,
    RotarySpec,
)
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, BlockSpec, SequentialBlock, feed_forward
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.family import ACTIVATIONS, Family
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.mixers.wide_norm_attention import WideNormAttention
from tokenmill.models.parts import FeedForward, Mixer
from tokenmill.models.rotary import Rotary, read_rotary
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.weights import Weights

_V = TypeVar("_V")

_SLIDES = {"full_attention": False, "sliding_attention": True}


class Llama(Family):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }
    gguf = GgufArchitecture("llama", "llama", "LlamaForCausalLM", interleaved_rotary=True)
    has_head_norms = False
    """Whether each head's queries and keys are normalized."""

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config, weights)
        config = self.config
        self.width = config.count("hidden_size")
        self.num_layers = config.count("num_hidden_layers")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise config.refuse("num_key_value_heads", f"a divisor of {self.heads}")

    def stack(self) -> DecoderSpec:
        body = self.body()
        embedding = EmbeddingSpec(self.token_table(body, "embed_tokens", self.width))
        return DecoderSpec(
            embedding=embedding,
            blocks=[
                self.decoder_layer(body.under(f"layers.{i}"), i) for i in range(self.num_layers)
            ],
            final_norm=self.norm(body, "norm", self.width),
            context_length=self.rope.context_length,
            long_after=self.rope.long_after,
        )

    def body(self) -> Weights:
        return self.weights.body("model")

    def decoder_layer(self, layer: Weights, index: int) -> BlockSpec | Block:
        """Override this for a block that is not attention followed by an MLP."""
        return self.block(layer, index)

    def self_attention(self, attention: Weights, index: int) -> Attention:
        """The attention of `block`, as a part for another kind of block."""
        spec = self.attention(attention, index)
        return Attention(self.qkv(attention), spec, self.output(attention), self.rotary(index))

    def wide_norm_attention(self, attention: Weights, index: int) -> WideNormAttention:
        """Likewise, where `q_norm` and `k_norm` span all heads."""
        return WideNormAttention(
            self.qkv(attention),
            self.attention(attention, index),
            self.output(attention),
            self.rotary(index),
            query_norm=self.norm(attention, "q_norm", self.heads * self.head_dim),
            key_norm=self.norm(attention, "k_norm", self.kv_heads * self.head_dim),
        )

    def sequential(self, layer: Weights, index: int, mixer: Mixer) -> SequentialBlock:
        """The norms and the MLP of `block`, around another mixer."""
        return SequentialBlock(
            self.norm(layer, "input_layernorm", self.width),
            mixer,
            self.norm(layer, "post_attention_layernorm", self.width),
            feed_forward(self.mlp(layer, index)),
        )

    def block(self, layer: Weights, index: int) -> BlockSpec:
        attention = layer.under("self_attn")
        return BlockSpec(
            attention_norm=self.norm(layer, "input_layernorm", self.width),
            qkv=self.qkv(attention),
            attention=self.attention(attention, index),
            rotary=self.rotary(index),
            output=self.output(attention),
            mlp_norm=self.norm(layer, "post_attention_layernorm", self.width),
            mlp=self.mlp(layer, index),
        )

    def norm(self, parent: Weights, module: str, width: int) -> NormSpec:
        return parent.rms_norm(module, width, self.config.number("rms_norm_eps", 1e-6))

    def qkv(self, attention: Weights) -> Sequence[Projection]:
        heads = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        bias, _ = self.attention_biases()
        return [attention.linear(m, n * self.head_dim, self.width, bias) for m, n in heads.items()]

    def output(self, attention: Weights) -> Projection:
        _, bias = self.attention_biases()
        return attention.linear("o_proj", self.width, self.heads * self.head_dim, bias)

    def attention_biases(self) -> tuple[bool, bool]:
        """Whether queries, keys and values have one, and whether the output has."""
        return self.config.flag("attention_bias"), self.config.flag("attention_bias")

    def attention(self, attention: Weights, index: int) -> AttentionSpec:
        size = self.head_dim
        return AttentionSpec(
            self.heads,
            self.kv_heads,
            size,
            scale=size**-0.5,
            window=self.window(index),
            query_norm=self.norm(attention, "q_norm", size) if self.has_head_norms else None,
            key_norm=self.norm(attention, "k_norm", size) if self.has_head_norms else None,
        )

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, by_default=False)

    def sliding_window(self, index: int, by_default: bool) -> int | None:
        """The config's window if the layer slides, which `layer_types` decides if it is there."""
        slides = self.layer_type(index, _SLIDES, by_default)
        return self.config.optional_count("sliding_window") if slides else None

    def layer_type(self, index: int, meanings: Mapping[str, _V], by_default: _V) -> _V:
        """What the layer's name in `layer_types` means."""
        kinds = self.config.get("layer_types")
        if kinds is None:
            return by_default
        kind = kinds[index] if isinstance(kinds, list) and len(kinds) == self.num_layers else None
        if isinstance(kind, str) and kind in meanings:
            return meanings[kind]
        raise self.config.refuse("layer_types", f"{' or '.join(meanings)} for each layer")

    @cached_property
    def rope(self) -> Rotary:
        return read_rotary(self.config, self.head_dim)

    def rotary(self, index: int) -> RotarySpec | None:
        return self.rope.spec

    def activation(self) -> Activation:
        return self.config.choice("hidden_act", ACTIVATIONS, "silu")

    def mlp(self, layer: Weights, index: int) -> MlpSpec | ExpertsSpec | FeedForward:
        inner, bias = self.config.count("intermediate_size"), self.config.flag("mlp_bias")
        return MlpSpec(
            gate=layer.linear("mlp.gate_proj", inner, self.width, bias),
            up=layer.linear("mlp.up_proj", inner, self.width, bias),
            down=layer.linear("mlp.down_proj", self.width, inner, bias),
            activation=self.activation(),
        )
