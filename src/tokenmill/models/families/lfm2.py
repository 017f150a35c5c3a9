"""LFM2, LFM2.5 and their mixtures of experts. Most layers mix tokens by a short convolution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from tokenmill.backends.ops import (
    MixtureSpec,
    MlpSpec,
    NormSpec,
    Projection,
    ShortConvSpec,
    SigmoidScores,
)
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, SequentialBlock, feed_forward
from tokenmill.models.families.llama import Llama
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.gguf import expert_names, sigmoid_config
from tokenmill.models.feedforward.layouts import read_expert_mlps
from tokenmill.models.feedforward.routers import read_router
from tokenmill.models.mixers.short_conv import ShortConv
from tokenmill.models.parts import Mixer
from tokenmill.models.weights import Weights, split

_NORMS = {"norm": "embedding_norm", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    settings.require("attention.sliding_window", None)
    kv_heads = settings.per_layer("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "conv_L_cache": settings.count("shortconv.l_cache"),
        "norm_eps": common["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _unsqueezed(taps: StoredTensor, settings: GgufSettings) -> StoredTensor:
    return views.reshaped(taps, taps.shape[0], 1, taps.shape[-1])


_GGUF = GgufArchitecture(
    "lfm2",
    "lfm2",
    "Lfm2ForCausalLM",
    config=_gguf_config,
    block={
        "attn_norm": "operator_norm",
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
        "attn_output": "self_attn.out_proj",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
    },
    outer={
        "token_embd": "model.embed_tokens",
        "token_embd_norm": "model.embedding_norm",
        "output": "lm_head",
    },
    undo={"shortconv.conv.weight": _unsqueezed},
)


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
    gguf = _GGUF
    has_head_norms = True
    older_keys: ClassVar[Mapping[str, str]] = {
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
    }
    """Where a config has both spellings, the older one wins."""

    def __init__(self, config: Settings, weights: Weights) -> None:
        super().__init__(config.with_aliases(self.older_keys), weights)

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

    def mlp(self, layer: Weights, index: int) -> MlpSpec | Experts:
        config, inner = self.config, self.config.count("intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            inner = 2 * inner // 3
            if multiplier := config.optional_number("block_ffn_dim_multiplier"):
                inner = int(multiplier * inner)
                inner += -inner % config.count("block_multiple_of", 256)
        return self._dense(layer, inner)

    def _dense(self, layer: Weights, inner: int) -> MlpSpec:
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


def _gguf_moe_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {
        **_gguf_config(settings, common),
        **sigmoid_config(settings, "num_experts"),
        "num_dense_layers": settings.count("leading_dense_block_count", 0, least=0),
        "use_expert_bias": settings.has_tensor("exp_probs_b.bias"),
    }


class Lfm2Moe(Lfm2):
    defaults: ClassVar[JsonObject] = {
        **Lfm2.defaults,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "num_experts_per_tok": 4,
    }
    older_keys: ClassVar[Mapping[str, str]] = {"tie_embedding": "tie_word_embeddings"}
    gguf = GgufArchitecture(
        "lfm2moe",
        "lfm2_moe",
        "Lfm2MoeForCausalLM",
        config=_gguf_moe_config,
        block={
            **_GGUF.block,
            **expert_names("feed_forward"),
            "exp_probs_b.bias": "feed_forward.expert_bias",
        },
        outer=_GGUF.outer,
        undo=_GGUF.undo,
    )

    def mlp(self, layer: Weights, index: int) -> MlpSpec | Experts:
        config, mixture = self.config, layer.under("feed_forward")
        if index < config.count("num_dense_layers", 2, least=0):
            return self._dense(layer, config.count("intermediate_size"))
        count, inner = config.count("num_experts", 32), config.count("moe_intermediate_size", 1792)
        renormalize = config.flag("norm_topk_prob", True)
        bias = (
            mixture.tensor("expert_bias", count) if config.flag("use_expert_bias", True) else None
        )
        router = replace(
            read_router(config, mixture, "gate", count, renormalize=renormalize),
            sigmoid=SigmoidScores(bias, eps=1e-6),
            scale=config.number("routed_scaling_factor", 1.0),
        )
        return Experts(
            MixtureSpec(router, read_expert_mlps(mixture, count, self.width, inner, "silu"))
        )
