"""Ministral 3 and Devstral 2, and the text model of Mistral's checkpoints that also take images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from tokenmill.backends.ops import Ops, T
from tokenmill.checkpoints.gguf.architecture import GgufArchitecture, GgufSettings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block
from tokenmill.models.families.mistral import Mistral
from tokenmill.models.families.text_half import TextHalf
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import Step
from tokenmill.models.rotary import rope_section
from tokenmill.models.weights import Weights, sensitive

_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_SMALL_3: JsonObject = {
    "vocab_size": 131_072,
    "hidden_size": 5120,
    "intermediate_size": 32_768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}


@dataclass(frozen=True, kw_only=True)
class ScaledQueryAttention(Attention):
    """Queries grow with the logarithm of their position, by `Ops.position_scale`."""

    beta: float
    period: int

    def build_qkv(self, ops: Ops[T]) -> Callable[[T, Step[T]], T]:
        queries, rest = ops.linear(self.qkv[0]), ops.linear(self.qkv[1], sensitive(self.qkv[2]))
        scale, concat = ops.position_scale(self.beta, self.period), ops.concat()

        def layer(x: T, step: Step[T]) -> T:
            slots = step.batch.lora_slots
            return concat([scale(queries(x, slots), step.batch), rest(x, slots)])

        return layer


def _gguf_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    length = settings.count("context_length")
    rope = Settings(settings.source, common).section("rope_parameters").values
    more: JsonObject = {
        _BETA: settings.optional_number("attention.temperature_scale"),
        _ORIGINAL: settings.count("rope.scaling.original_context_length", length),
        "mscale": 1.0,
        "mscale_all_dim": settings.optional_number("rope.scaling.yarn_log_multiplier"),
    }
    return {"rope_parameters": {**rope, **more}}


class Ministral3(Mistral):
    defaults: ClassVar[JsonObject] = {
        **Mistral.defaults,
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            _ORIGINAL: 16_384,
            _BETA: 0.1,
        },
    }
    gguf = GgufArchitecture(
        "mistral3",
        "ministral3",
        "Ministral3ForCausalLM",
        config=_gguf_config,
        interleaved_rotary=True,
    )

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        spec, rope = self.block(layer, index), rope_section(self.config)
        if not (beta := rope.scalar(_BETA, float, 0.0)):
            return spec.as_block()
        mixer = ScaledQueryAttention(
            spec.qkv,
            spec.attention,
            spec.output,
            spec.rotary,
            beta=beta,
            period=rope.count(_ORIGINAL),
        )
        return replace(spec.as_block(), mixer=mixer)


class Mistral3(TextHalf, Ministral3):
    """The multimodal class. Small 3.1 and 3.2 have Mistral's text model, later ones Ministral's."""

    defaults: ClassVar[JsonObject] = {}

    def __init__(self, config: Settings, weights: Weights) -> None:
        text = config.with_defaults({"text_config": _SMALL_3}).section("text_config")
        kinds = {"mistral": Mistral.defaults, "ministral3": Ministral3.defaults}
        text = text.with_defaults(text.choice("model_type", kinds, "mistral"))
        super().__init__(config.with_values({"text_config": text.values}), weights)
