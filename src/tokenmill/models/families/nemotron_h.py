"""Nemotron-H and Nemotron 3. Each block has one part: Mamba-2, attention, an MLP or experts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Literal, TypeAlias, assert_never

from tokenmill.backends.ops import Activation, MixtureSpec, NormSpec
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import Json, JsonObject
from tokenmill.models.blocks import Block, FeedForwardBlock, MixerBlock
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import ACTIVATIONS
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.latent import LatentExperts
from tokenmill.models.feedforward.layouts import read_expert_mlps, read_mlp
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.feedforward.routers import read_grouped_router
from tokenmill.models.mixers import mamba
from tokenmill.models.parts import FeedForward
from tokenmill.models.stack import DecoderSpec
from tokenmill.models.weights import Weights

_Kind: TypeAlias = Literal["mamba", "attention", "mlp", "moe"]

_LETTERS: Mapping[str, _Kind] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_NAMES: Mapping[str, _Kind] = {
    **{kind: kind for kind in _LETTERS.values()},
    "linear_attention": "mamba",
    "full_attention": "attention",
}
_ALIASES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
}

_GGUF_BLOCK = {
    "attn_norm": "norm",
    **mamba.gguf_block("mixer"),
    **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
    "attn_output": "mixer.o_proj",
    **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_exps": f"mixer.experts.{{}}.{part}_proj" for part in ("up", "down")},
    **{f"ffn_{part}_shexp": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_GGUF_NEXTN = {
    # The file has one block for the draft head's two: its attention, and its experts.
    **{r: f"mtp.layers.{int(not r.startswith('attn'))}.{name}" for r, name in _GGUF_BLOCK.items()},
    **{f"nextn.{name}": f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "post_attention_norm": "mtp.layers.1.norm",
    "nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
}


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    experts, heads = settings.optional_count("expert_count"), settings.count("ssm.time_step_rank")
    sizes = map(settings.per_layer, ("attention.head_count_kv", "feed_forward_length"))
    config: dict[str, Json] = {
        "layers_block_type": [
            ("moe" if experts else "mlp") if inner else "attention" if kv_heads else "mamba"
            for kv_heads, inner in zip(*sizes, strict=True)
        ],
        "layer_norm_epsilon": common["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": settings.count("ssm.inner_size") // heads,
        "n_groups": settings.count("ssm.group_count"),
        "ssm_state_size": settings.count("ssm.state_size"),
        "conv_kernel": settings.count("ssm.conv_kernel"),
        "use_conv_bias": settings.has_tensor("ssm_conv1d.bias"),
        "use_bias": settings.has_tensor("ssm_in.bias"),
    }
    if experts:
        shared = settings.count("expert_shared_feed_forward_length")
        config |= {
            "n_routed_experts": experts,
            "num_experts_per_tok": settings.count("expert_used_count"),
            "moe_intermediate_size": settings.count("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": shared,
            "moe_latent_size": settings.optional_count("moe_latent_size"),
            "n_group": settings.count("expert_group_count", 1),
            "topk_group": settings.count("expert_group_used_count", 1),
            "norm_topk_prob": settings.flag("expert_weights_norm"),
            "routed_scaling_factor": settings.number("expert_weights_scale", 1.0),
        }
    return config


class NemotronH(Llama):
    """Its attention has no rotary, whatever a config's `rope_theta` says."""

    defaults: ClassVar[JsonObject] = {
        "vocab_size": 131_072,
        "hidden_size": 4096,
        "intermediate_size": 21_504,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    }
    gguf = GgufArchitecture(
        "nemotron_h",
        "nemotron_h",
        "NemotronHForCausalLM",
        aliases=("nemotron_h_moe",),
        config=_gguf_config,
        block=_GGUF_BLOCK,
        outer={
            "token_embd": "backbone.embeddings",
            "output_norm": "backbone.norm_f",
            "output": "lm_head",
        },
        layers="backbone.layers",
        interleaved_rotary=True,
        undo=mamba.GGUF_UNDO,
        nextn=_GGUF_NEXTN,
    )

    def __init__(self, config: Settings, weights: Weights) -> None:
        config = config.with_aliases(_ALIASES)
        self._kinds = _read_kinds(config)
        head_dim = config.count("head_dim", config.count("attention_head_dim", 128))
        config = config.with_values({"num_hidden_layers": len(self._kinds), "head_dim": head_dim})
        super().__init__(config, weights)

    def stack(self) -> DecoderSpec:
        body = self.weights.body("model", "backbone")
        return DecoderSpec(
            self.config.count("max_position_embeddings"),
            EmbeddingSpec(self.token_table(body, "embeddings", self.width)),
            [self.decoder_layer(body.under(f"layers.{i}"), i) for i in range(self.num_layers)],
            self.norm(body, "norm_f", self.width),
        )

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        norm, part = self.norm(layer, "norm", self.width), layer.under("mixer")
        match kind := self._kinds[index]:
            case "mamba":
                return MixerBlock(norm, self._mamba.read(part))
            case "attention":
                return MixerBlock(norm, self.self_attention(part, index))
            case "mlp":
                return FeedForwardBlock(
                    norm, self._mlp(part, self.config.count("intermediate_size"))
                )
            case "moe":
                return FeedForwardBlock(norm, self._experts(part))
        assert_never(kind)

    def norm(self, parent: Weights, module: str, width: int) -> NormSpec:
        return parent.rms_norm(module, width, self._eps)

    def rotary(self, index: int) -> None:
        return None

    def window(self, index: int) -> None:
        self.config.require("sliding_window", None)

    def attention_biases(self) -> tuple[bool, bool]:
        self.config.require("attention_bias", False)  # Transformers reads it, and makes none.
        return False, False

    def activation(self) -> Activation:
        return self.config.choice("mlp_hidden_act", ACTIVATIONS, "relu2")

    def _mlp(self, mlp: Weights, inner: int) -> Mlp:
        bias = self.config.flag("mlp_bias")
        return Mlp(read_mlp(mlp, self.width, inner, self.activation(), gated=False, bias=bias))

    def _experts(self, mixture: Weights) -> FeedForward:
        config, width = self.config, self.width
        config.require("n_shared_experts", 1)
        count, latent = (
            config.count("n_routed_experts", 8),
            config.optional_count("moe_latent_size"),
        )
        sizes = latent or width, config.count("moe_intermediate_size", 7688)
        routed = MixtureSpec(
            read_grouped_router(config, mixture, count),
            read_expert_mlps(mixture, count, *sizes, self.activation(), gated=False),
        )
        inner = config.count("moe_shared_expert_intermediate_size", 7688)
        shared = self._mlp(mixture.under("shared_experts"), inner)
        if latent is None:
            return Experts(routed, shared)
        bias = config.flag("mlp_bias")
        down = mixture.linear("fc1_latent_proj", latent, width, bias)
        up = mixture.linear("fc2_latent_proj", width, latent, bias)
        return LatentExperts(down, Experts(routed), up, shared)

    @property
    def _eps(self) -> float:
        return self.config.number("layer_norm_epsilon", 1e-5)

    @cached_property
    def _mamba(self) -> mamba.Mamba:
        config = self.config
        config.require("mamba_hidden_act", "silu", "swish")
        heads, groups = config.count("mamba_num_heads", 128), config.count("n_groups", 8)
        if heads % groups:
            raise config.refuse("n_groups", f"a divisor of {heads}")
        return mamba.Mamba(
            width=self.width,
            heads=heads,
            head_dim=config.count("mamba_head_dim", 64),
            groups=groups,
            state_size=config.count("ssm_state_size", 128),
            taps=config.count("conv_kernel", 4),
            has_conv_bias=config.flag("use_conv_bias", True),
            has_linear_biases=config.flag("use_bias"),
            eps=self._eps,
            step_range=mamba.read_step_range(config),
        )


def _read_kinds(config: Settings) -> Sequence[_Kind]:
    """As in Transformers, they overrule `num_hidden_layers`."""
    if config.get("layers_block_type") is None:
        key, meanings = "hybrid_override_pattern", _LETTERS
        names = list(config.text(key, "ME*-"))
    else:
        key, meanings = "layers_block_type", _NAMES
        names = config.items(key, str)
    if not names or not set(names) <= set(meanings):
        raise config.refuse(key, f"{' or '.join(map(repr, meanings))} for each layer")
    return [meanings[name] for name in names]
