"""OLMo 2 and 3: norms after attention and the MLP instead of before, and over all heads at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tokenmill.backends.ops import NormSpec, RotarySpec, T
from tokenmill.checkpoints.gguf.architecture import GGUF_BLOCK, GgufArchitecture, GgufSettings
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, BlockBuilder, Layer, Stream, feed_forward
from tokenmill.models.families.llama import Llama
from tokenmill.models.parts import FeedForward, Mixer, Step
from tokenmill.models.rotary import Rotary, read_rotary, rope_section
from tokenmill.models.weights import Weights

_GGUF_BLOCK = {
    **{name: module for name, module in GGUF_BLOCK.items() if "layernorm" not in module},
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class OutputNormBlock(Block):
    mixer: Mixer
    mixer_norm: NormSpec
    mlp: FeedForward
    mlp_norm: NormSpec

    leaves_update: ClassVar[bool] = False

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        mixer, finish_mixer = builder.mixer(self.mixer), builder.sum_ranks(self.mixer_norm)
        mlp, finish_mlp = self.mlp.build(builder.ops), builder.sum_ranks(self.mlp_norm)
        add = builder.ops.add

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            update, x = mixer(stream.residual, step, stream.residual)
            x = add(finish_mixer(update), x)
            return Stream(add(finish_mlp(mlp(x, builder.lora_slots(step))), x))

        return layer


class Olmo2(Llama):
    defaults: ClassVar[JsonObject] = {**Llama.defaults, "vocab_size": 50_304, "rms_norm_eps": 1e-5}
    gguf = GgufArchitecture("olmo2", "olmo2", "Olmo2ForCausalLM", block=_GGUF_BLOCK)

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        return OutputNormBlock(
            self.wide_norm_attention(layer.under("self_attn"), index),
            self.norm(layer, "post_attention_layernorm", self.width),
            feed_forward(self.mlp(layer, index)),
            self.norm(layer, "post_feedforward_layernorm", self.width),
        )


def _gguf_olmo3_config(settings: GgufSettings, common: JsonObject) -> JsonObject:
    return {
        "sliding_window": settings.count("attention.sliding_window"),
        "layer_types": settings.layer_types(period=4),
        "rope_theta": settings.number("rope.freq_base_swa", settings.number("rope.freq_base", 1e4)),
    }


class Olmo3(Olmo2):
    """Three layers in four have a sliding window, and only the others scale their rotation."""

    defaults: ClassVar[JsonObject] = {**Olmo2.defaults, "sliding_window": 4096}
    gguf = GgufArchitecture(
        "olmo2",
        "olmo3",
        "Olmo3ForCausalLM",
        config=_gguf_olmo3_config,
        block=_GGUF_BLOCK,
        only_with="attention.sliding_window",
    )

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, (index + 1) % 4 > 0)

    @cached_property
    def _rotaries(self) -> tuple[Rotary, Rotary]:
        """For full and for sliding layers. Older configs have one section, for the full ones."""
        config, rope = self.config, rope_section(self.config)
        by_kind = config.section("rope_parameters")
        full, sliding = by_kind.section("full_attention"), by_kind.section("sliding_attention")
        if not rope.values.keys() <= {"full_attention", "sliding_attention"}:
            full = full.with_values(rope.values)
        theta: JsonObject = {
            "rope_theta": config.number("rope_theta", rope.number("rope_theta", 5e5))
        }
        return (
            read_rotary(config, self.head_dim, full.with_defaults(theta)),
            read_rotary(config, self.head_dim, sliding.with_defaults(theta)),
        )

    @cached_property
    def rope(self) -> Rotary:
        return self._rotaries[0]

    def rotary(self, index: int) -> RotarySpec:
        return self._rotaries[self.window(index) is not None].spec
