"""LFM2 and LFM2.5, in which most layers have a short convolution in place of attention."""

from typing import ClassVar

from tokenmill.backends.ops import MlpSpec, NormSpec, Projection, ShortConvSpec
from tokenmill.checkpoints import views
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, SequentialBlock, feed_forward
from tokenmill.models.families.llama import Llama
from tokenmill.models.mixers.short_conv import ShortConv
from tokenmill.models.parts import Mixer
from tokenmill.models.weights import Weights, split

_NORMS = {"norm": "embedding_norm", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
_OLDER_KEYS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
"""Where a config has both spellings, the older one wins."""


class Lfm2(Llama):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 65_536,
        "hidden_size": 2560,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "block_ffn_dim_multiplier": 1.0,
    }
    has_head_norms = True

    def __init__(self, config: Settings, weights: Weights) -> None:
        older = {
            new: config.values[old] for old, new in _OLDER_KEYS.items() if old in config.values
        }
        super().__init__(config.with_values(older), weights)

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        mixer: Mixer
        if self._attends(index):
            mixer = self.self_attention(layer.under("self_attn"), index)
        else:
            mixer = self._short_conv(layer.under("conv"))
        return SequentialBlock(
            self.norm(layer, "operator_norm", self.width),
            mixer,
            self.norm(layer, "ffn_norm", self.width),
            feed_forward(self.mlp(layer, index)),
        )

    def norm(self, parent: Weights, module: str, width: int) -> NormSpec:
        eps = self.config.number("norm_eps", 1e-5)
        return parent.rms_norm(_NORMS.get(module, module), width, eps)

    def output(self, attention: Weights) -> Projection:
        return attention.linear("out_proj", self.width, self.heads * self.head_dim)

    def attention_biases(self) -> tuple[bool, bool]:
        return False, False

    def window(self, index: int) -> None:
        return None

    def mlp(self, layer: Weights, index: int) -> MlpSpec:
        config, inner = self.config, self.config.count("intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            inner = 2 * inner // 3
            if multiplier := config.optional_number("block_ffn_dim_multiplier"):
                inner = int(multiplier * inner)
                inner += -inner % config.count("block_multiple_of", 256)
        gate, up = (layer.linear(f"feed_forward.{m}", inner, self.width) for m in ("w1", "w3"))
        return MlpSpec(gate, up, layer.linear("feed_forward.w2", self.width, inner), "silu")

    def _attends(self, index: int) -> bool:
        config, kinds = self.config, self.config.get("layer_types")
        if kinds is None:
            listed = config.get("full_attn_idxs") is not None
            return not listed or index in config.integers("full_attn_idxs")
        known = ("conv", "full_attention")
        if isinstance(kinds, list) and len(kinds) == self.num_layers and kinds[index] in known:
            return bool(kinds[index] == "full_attention")
        raise config.refuse("layer_types", "conv or full_attention for each layer")

    def _short_conv(self, conv: Weights) -> ShortConv:
        width, taps = self.width, self.config.count("conv_L_cache", 3)
        has_bias = self.config.flag("conv_bias")
        weight = views.reshaped(conv.tensor("conv.weight", width, 1, taps), width, taps)
        return ShortConv(
            split(conv.linear("in_proj", 3 * width, width, has_bias), width, width, width),
            ShortConvSpec(weight, conv.tensor("conv.bias", width) if has_bias else None),
            conv.linear("out_proj", width, width, has_bias),
        )
