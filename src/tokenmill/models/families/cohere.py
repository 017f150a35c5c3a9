"""Cohere's Command R and Aya, whose attention and MLP read one norm and run in parallel.

Cohere 2, as in Command R7B and Command A, rotates only in its sliding-window layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from tokenmill.backends.ops import NormSpec, Projection, RotarySpec, T
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.json import JsonObject
from tokenmill.models.blocks import Block, BlockBuilder, Layer, Stream, feed_forward
from tokenmill.models.families.llama import Llama
from tokenmill.models.heads import HeadSpec
from tokenmill.models.parts import FeedForward, Mixer, Step
from tokenmill.models.weights import Weights, permute_outputs


@dataclass(frozen=True)
class ParallelBlock(Block):
    norm: NormSpec
    mixer: Mixer
    mlp: FeedForward

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        norm, mixer = builder.input_norm(self.norm), builder.mixer(self.mixer)
        mlp, add, sum_ranks = self.mlp.build(builder.ops), builder.ops.add, builder.sum_ranks()

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            x, residual = norm(stream)
            mixed, x, residual = mixer(x, step, x, residual)
            return Stream(residual, sum_ranks(add(mlp(x, builder.lora_slots(step)), mixed)))

        return layer


class Cohere(Llama):
    defaults: ClassVar[JsonObject] = {
        "vocab_size": 256_000,
        "hidden_size": 8192,
        "intermediate_size": 22_528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "rope_theta": 500_000.0,
    }

    def decoder_layer(self, layer: Weights, index: int) -> Block:
        self.config.require("use_qk_norm", False)  # Command R+ has other weights for each head.
        return ParallelBlock(
            self.norm(layer, "input_layernorm", self.width),
            self.self_attention(layer.under("self_attn"), index),
            feed_forward(self.mlp(layer, index)),
        )

    def norm(self, parent: Weights, module: str, width: int) -> NormSpec:
        norm = parent.rms_norm(module, width, self.config.number("layer_norm_eps", 1e-5))
        return replace(norm, centered=True)

    def qkv(self, attention: Weights) -> Sequence[Projection]:
        """Cohere rotates neighbouring dimensions together, and our kernels the two halves.

        Reordering each head's queries and keys alike changes no score.
        """
        queries, keys, values = super().qkv(attention)
        size = self.head_dim
        halves = [*range(0, size, 2), *range(1, size, 2)]
        order = [head * size + dimension for head in range(self.heads) for dimension in halves]
        keys = permute_outputs(keys, order[: self.kv_heads * size])
        return permute_outputs(queries, order), keys, values

    def head(self, embedding: StoredTensor) -> HeadSpec:
        return replace(super().head(embedding), scale=self.config.number("logit_scale", 0.0625))


class Cohere2(Cohere):
    defaults: ClassVar[JsonObject] = {
        **Cohere.defaults,
        "rope_theta": 10_000.0,
        "sliding_window": 4096,
    }

    def window(self, index: int) -> int | None:
        period = self.config.count("sliding_window_pattern", 4)
        return self.sliding_window(index, (index + 1) % period > 0)

    def rotary(self, index: int) -> RotarySpec | None:
        return self.rope.spec if self.window(index) else None
