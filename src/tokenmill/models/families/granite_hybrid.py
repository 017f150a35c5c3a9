"""Granite 4: Granite with Mamba-2 in any of its layers, and a shared MLP beside any experts."""

from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import MlpSpec, RotarySpec
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, SequentialBlock
from tokenmill.models.families import granite
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.mixers import mamba
from tokenmill.models.parts import FeedForward, Mixer
from tokenmill.models.weights import Weights, split

_ATTENDS = {"mamba": False, "attention": True, "linear_attention": False, "full_attention": True}
_SHARED = {"gate": "gate_proj", "up": "up_proj", "down": "output_linear"}


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    experts = settings.count("expert_count", 0, least=0)
    shared = "expert_shared_feed_forward_length" if experts else "feed_forward_length"
    kv_heads = settings.per_layer("attention.head_count_kv")
    has_rope = settings.flag("rope.scaling.finetuned", True)  # As llama.cpp reads this key
    return {
        **granite.gguf_multipliers(settings, common),
        "num_local_experts": experts,
        "num_experts_per_tok": settings.count("expert_used_count", 0, least=0),
        "shared_intermediate_size": settings.count(shared),
        "layer_types": ["attention" if count else "mamba" for count in kv_heads],
        "position_embedding_type": "rope" if has_rope else "nope",
        "mamba_n_heads": settings.count("ssm.time_step_rank"),
        "mamba_n_groups": settings.count("ssm.group_count"),
        "mamba_d_state": settings.count("ssm.state_size"),
        "mamba_d_conv": settings.count("ssm.conv_kernel"),
        "mamba_expand": settings.count("ssm.inner_size") // settings.count("embedding_length"),
        "mamba_conv_bias": settings.has_tensor("ssm_conv1d.bias"),
        "mamba_proj_bias": settings.has_tensor("ssm_in.bias"),
    }


class GraniteMoeHybrid(granite.GraniteMoe):
    defaults: ClassVar[JsonObject] = {**granite.GraniteMoe.defaults, "num_local_experts": 8}
    gguf = GgufArchitecture(
        "granitehybrid",
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        config=_gguf_config,
        block={
            **granite.GGUF_MOE_BLOCK,
            **mamba.gguf_block("mamba"),
            **{f"ffn_{part}": f"shared_mlp.{name}" for part, name in _SHARED.items()},
            **{f"ffn_{part}_shexp": f"shared_mlp.{name}" for part, name in _SHARED.items()},
        },
        interleaved_rotary=True,
        undo=mamba.GGUF_UNDO,
    )

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        self.config.require("normalization_function", "rmsnorm")
        mixer: Mixer
        if self.layer_type(index, _ATTENDS, by_default=False):
            mixer = self.self_attention(layer.under("self_attn"), index)
        else:
            mixer = self._mamba.read(layer.under("mamba"))
        return SequentialBlock(
            self.norm(layer, "input_layernorm", self.width),
            mixer,
            self.norm(layer, "post_attention_layernorm", self.width),
            self._feed_forward(layer, index),
        )

    def rotary(self, index: int) -> RotarySpec | None:
        rotates = self.config.choice(
            "position_embedding_type", {"rope": True, "nope": False}, "nope"
        )
        return super().rotary(index) if rotates else None

    def window(self, index: int) -> None:
        return None

    def _feed_forward(self, layer: Weights, index: int) -> FeedForward:
        shared = self._shared_mlp(layer.under("shared_mlp"))
        if not self.config.count("num_local_experts", 0, least=0):
            return shared
        return Experts(self.mlp(layer, index), shared)

    def _shared_mlp(self, mlp: Weights) -> Mlp:
        width, inner = self.width, self.config.count("shared_intermediate_size", 1024)
        if mlp.shape_of("gate_proj.weight"):  # GGUF has the halves apart.
            halves = [mlp.linear(module, inner, width) for module in ("gate_proj", "up_proj")]
            gate, up = mlp.as_parts_of("input_linear", halves)
        else:
            gate, up = split(mlp.linear("input_linear", 2 * inner, width), inner, inner)
        return Mlp(MlpSpec(gate, up, mlp.linear("output_linear", width, inner), self.activation()))

    @cached_property
    def _mamba(self) -> mamba.Mamba:
        config = self.config
        config.require("hidden_act", "silu", "swish")
        inner = config.count("mamba_expand", 2) * self.width
        heads, groups = config.count("mamba_n_heads", 128), config.count("mamba_n_groups", 1)
        if inner % heads:
            raise config.refuse("mamba_n_heads", f"a divisor of {inner}")
        if heads % groups:
            raise config.refuse("mamba_n_groups", f"a divisor of {heads}")
        config.require("mamba_d_head", "auto", inner // heads)
        return mamba.Mamba(
            width=self.width,
            heads=heads,
            head_dim=inner // heads,
            groups=groups,
            state_size=config.count("mamba_d_state", 256),
            taps=config.count("mamba_d_conv", 4),
            has_conv_bias=config.flag("mamba_conv_bias", True),
            has_linear_biases=config.flag("mamba_proj_bias"),
            eps=config.number("rms_norm_eps", 1e-6),
            step_range=mamba.read_step_range(config),
        )
