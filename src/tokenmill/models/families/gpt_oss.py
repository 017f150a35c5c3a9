"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import ClampedSwiglu, MixtureSpec, MlpSpec, Projection
from tokenmill.checkpoints import views
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block
from tokenmill.models.families.llama import Llama
from tokenmill.models.families.mistral import gguf_experts
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.gguf import expert_names
from tokenmill.models.feedforward.layouts import read_expert_mlps
from tokenmill.models.feedforward.routers import read_router
from tokenmill.models.rotary import Rotary, read_rotary, rope_section
from tokenmill.models.weights import Weights, permute_outputs

_YARN: JsonObject = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    rope = Settings("", common).section("rope_parameters")
    settings.require("rope.freq_base_swa", rope.get("rope_theta"))
    # The published files are older than this key, and the model was trained without truncation.
    truncate = settings.flag("rope.scaling.yarn_truncate", False)
    return {
        **gguf_experts(settings, common),
        "intermediate_size": settings.count("expert_feed_forward_length"),
        "sliding_window": settings.count("attention.sliding_window"),
        "layer_types": settings.layer_types(period=2),
        "rope_parameters": {**rope.values, "truncate": truncate},
    }


class GptOss(Llama):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "num_experts_per_tok": 4,
    }
    gguf = GgufArchitecture(
        "gpt-oss",
        "gpt_oss",
        "GptOssForCausalLM",
        config=_gguf_config,
        block={
            **GGUF_BLOCK,
            **expert_names(router="router"),
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
        },
        undo={"attn_sinks.weight": lambda vector, settings: vector},
    )

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        attention = layer.under("self_attn")
        sinks = attention.tensor("sinks", self.heads)
        return self.sequential(
            layer, index, replace(self.self_attention(attention, index), sinks=sinks)
        )

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, by_default=index % 2 == 0)

    @cached_property
    def rope(self) -> Rotary:
        rope = rope_section(self.config)
        return read_rotary(
            self.config, self.head_dim, rope if rope.values else rope.with_values(_YARN)
        )

    def mlp(self, layer: Weights, index: int) -> Experts:
        config, mixture = self.config, layer.under("mlp")
        count = config.count("num_experts", config.count("num_local_experts", 128))
        inner = config.count("intermediate_size")
        if mixture.shape_of("experts.gate_up_proj"):
            experts = _unstack(mixture.under("experts"), count, self.width, inner)
        else:
            experts = read_expert_mlps(mixture, count, self.width, inner, "silu", bias=True)
        router = read_router(config, mixture, "router", count, renormalize=True, bias=True)
        clamped = ClampedSwiglu(
            config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
        )
        return Experts(MixtureSpec(router, experts, clamped))


def _unstack(stacks: Weights, count: int, width: int, inner: int) -> list[MlpSpec]:
    """Each stack is [experts, inputs, outputs], and the outputs of gates and ups alternate."""

    def projections(name: str, inputs: int, outputs: int) -> list[Projection]:
        weights = stacks.tensor(name, count, inputs, outputs)
        biases = stacks.tensor(f"{name}_bias", count, outputs)
        return [
            Projection(
                views.transposed(views.item(weights, index)),
                views.reshaped(views.rows(biases, range(index, index + 1)), outputs),
            )
            for index in range(count)
        ]

    gates, ups = range(0, 2 * inner, 2), range(1, 2 * inner, 2)
    fused, downs = (
        projections("gate_up_proj", width, 2 * inner),
        projections("down_proj", inner, width),
    )
    return [
        MlpSpec(permute_outputs(both, gates), permute_outputs(both, ups), down, "silu")
        for both, down in zip(fused, downs, strict=True)
    ]
