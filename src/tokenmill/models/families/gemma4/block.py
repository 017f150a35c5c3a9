"""Gemma 4's block: Gemma 3's, then any embedding of the layer's own, then a learned scale."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tokenmill.backends.ops import Activation, NormSpec, Ops, Projection, T
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.models.blocks import Block, BlockBuilder, Layer, Stream
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.mixers.shared_attention import SharedAttention
from tokenmill.models.parts import FeedForward, Step
from tokenmill.models.weights import sensitive

_EMBEDDINGS = "token_embeddings"
"""Names the first block's input in `Step.carried`."""


@dataclass(frozen=True)
class LayerEmbedding:
    """One layer's share of the per-layer embeddings. Every rank holds all of it."""

    table: StoredTensor
    """[vocabulary, size]"""
    projection: Projection
    """From the token's main embedding to `size` numbers."""
    projection_norm: NormSpec
    gate: Projection
    activation: Activation
    output: Projection
    output_norm: NormSpec

    def build_input(self, ops: Ops[T]) -> Callable[[Step[T]], T]:
        """The sum of the token's row and its projected main embedding, over the root of 2."""
        rows, add = ops.embedding(self.table, (self.table.shape[1] / 2) ** 0.5), ops.add
        project, norm = ops.linear(sensitive(self.projection)), ops.norm(self.projection_norm)

        def layer(step: Step[T]) -> T:
            projected = norm(project(step.carried[_EMBEDDINGS], step.batch.lora_slots))
            return add(projected, rows(step.batch.token_ids), 0.5**0.5)

        return layer

    def build_update(self, ops: Ops[T]) -> Callable[[T, T, T], T]:
        """(the residual, what `build_input` gave, adapter slots) to the next residual."""
        gate = ops.linear(sensitive(self.gate), activation=self.activation)
        output, norm = ops.linear(sensitive(self.output)), ops.norm(self.output_norm)
        multiply, add = ops.multiply(), ops.add
        return lambda x, own, slots: add(norm(output(multiply(gate(x, slots), own), slots)), x)


class ExpertNorms(NamedTuple):
    router_input: NormSpec
    experts_input: NormSpec
    experts_output: NormSpec
    mlp_output: NormSpec
    """For the dense MLP's output, before that of the experts is added."""


@dataclass(frozen=True)
class Gemma4Block(Block):
    mixer_norm: NormSpec
    mixer: SharedAttention
    mixer_output_norm: NormSpec
    mlp_norm: NormSpec
    mlp: FeedForward
    mlp_output_norm: NormSpec
    scale: StoredTensor
    """[1]. It multiplies the whole residual."""
    experts: Experts | None = None
    """Beside the MLP, with `expert_norms`."""
    expert_norms: ExpertNorms | None = None
    embedding: LayerEmbedding | None = None
    is_first: bool = False
    """Of the model."""

    leaves_update: ClassVar[bool] = False

    @property
    def reads(self) -> Mapping[str, int]:
        widths, mixer = {}, self.mixer
        if self.embedding:
            widths[_EMBEDDINGS] = self.embedding.projection.weight.shape[1]
        if mixer.shared_name and not mixer.has_keys:
            widths[mixer.shared_name] = 2 * mixer.spec.num_kv_heads * mixer.spec.head_dim
        return widths

    @property
    def writes(self) -> Collection[str]:
        name = self.mixer.shared_name if self.mixer.has_keys else None
        return [*([name] if name else []), *([_EMBEDDINGS] if self.is_first else [])]

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        ops, embedding = builder.ops, self.embedding
        mixer_norm, mixer = builder.input_norm(self.mixer_norm), builder.mixer(self.mixer)
        finish_mixer = builder.sum_ranks(self.mixer_output_norm)
        mlp_norm, feed_forward = ops.add_norm(self.mlp_norm), self._build_feed_forward(builder)
        embed = embedding.build_input(ops) if embedding else None
        add_embedding = embedding.build_update(ops) if embedding else None
        add, scale, is_first = ops.add, ops.scale(self.scale), self.is_first

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            x, residual = mixer_norm(stream)
            if is_first:
                step.carried[_EMBEDDINGS] = residual
            x, residual, *own = mixer(x, step, residual, *([embed(step)] if embed else []))
            x, residual = mlp_norm(finish_mixer(x), residual)
            slots = builder.lora_slots(step)
            x = add(feed_forward(x, residual, slots), residual)
            return Stream(scale(add_embedding(x, own[0], slots) if add_embedding else x))

        return layer

    def _build_feed_forward(self, builder: BlockBuilder[T]) -> Callable[[T, T, T], T]:
        """(the MLP's input, the residual, adapter slots) to the update."""
        ops, norms = builder.ops, self.expert_norms
        mlp = self.mlp.build(ops)
        if self.experts is None or norms is None:
            finish = builder.sum_ranks(self.mlp_output_norm)
            return lambda x, residual, slots: finish(mlp(x, slots))
        router_norm, experts_norm = ops.norm(norms.router_input), ops.norm(norms.experts_input)
        experts, add_norm = self.experts.build_routed(ops), ops.add_norm(self.mlp_output_norm)
        finish_mlp, finish_experts = map(
            builder.sum_ranks, (norms.mlp_output, norms.experts_output)
        )

        def layer(x: T, residual: T, slots: T) -> T:
            routed = finish_experts(experts(experts_norm(residual), router_norm(residual)))
            return add_norm(routed, finish_mlp(mlp(x, slots)))[0]

        return layer
