"""Blocks, which join their parts to the residual stream. A family may bring a kind of its own."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, Protocol, Self, TypeAlias

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import (
    AttentionSpec,
    CachePlace,
    ExpertsSpec,
    FusedLayers,
    MlpSpec,
    NormSpec,
    Ops,
    Projection,
    RotarySpec,
    T,
)
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import Shard
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.mlp import Mlp, MlpLayers
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import FeedForward, Mixer, Part, Rotaries, Step


class Stream(NamedTuple, Generic[T]):
    """The hidden states between two blocks."""

    residual: T
    update: T | None = None
    """Yet to be added to the residual, so that the next block can fuse that with its norm."""


Layer: TypeAlias = Callable[[Stream[T], Step[T]], Stream[T]]


class Mix(Protocol[T]):
    def __call__(self, x: T, step: Step[T], /, *carried: T) -> list[T]: ...


@dataclass(frozen=True)
class BlockBuilder(Generic[T]):
    """What one block builds its layers with."""

    ops: Ops[T]
    residual_scale: float
    rotaries: Rotaries[T]
    places: Iterator[Sequence[CachePlace]]
    """For each of the block's mixers, in the order of its fields."""
    is_first: bool
    """Whether the block gets a stream without an update, as the first of a stage does."""
    select: Callable[[T, ForwardBatch[T]], T] | None = None
    """Picks the logit rows, if no other row matters after this block's mixer.

    If it is set for a block without a mixer, that block's stream has only those rows."""

    def input_norm(self, spec: NormSpec) -> Callable[[Stream[T]], tuple[T, T]]:
        """From the block's input to (its norm, the residual with the update added)."""
        if self.is_first:
            norm = self.ops.norm(spec)
            return lambda stream: (norm(stream.residual), stream.residual)
        add_norm = self.ops.add_norm(spec, self.residual_scale)

        def layer(stream: Stream[T]) -> tuple[T, T]:
            assert stream.update is not None
            return add_norm(stream.update, stream.residual)

        return layer

    def mixer(self, mixer: Mixer) -> Mix[T]:
        """Gives this rank's term of the output, and then the same rows of each `carried` tensor."""
        mix, project = self.mixer_halves(mixer)

        def layer(x: T, step: Step[T], /, *carried: T) -> list[T]:
            tensors = mix(x, step, *carried)
            return [project(tensors[0], self.lora_slots(step)), *tensors[1:]]

        return layer

    def mixer_halves(self, mixer: Mixer) -> tuple[Mix[T], Callable[[T, T], T]]:
        """`mixer` without its output projection, and that projection."""
        _check_mixer(mixer)
        mix, project = mixer.build(self.ops, next(self.places), self.rotaries)

        def layer(x: T, step: Step[T], /, *carried: T) -> list[T]:
            tensors = [mix(x, step), *carried]
            if self.select is not None:
                tensors = [self.select(tensor, step.batch) for tensor in tensors]
            return tensors

        return layer, project

    def lora_slots(self, step: Step[T]) -> T:
        """Those of the rows that the mixer leaves."""
        return step.batch.lora_slots if self.select is None else step.batch.logit_slots

    def sum_ranks(self, norm: NormSpec | None = None) -> Callable[[T], T]:
        """Sums the ranks' terms of an output, and applies any norm to that."""
        all_reduce = self.ops.all_reduce
        if norm is None:
            return all_reduce
        layer = self.ops.norm(norm)
        return lambda x: layer(all_reduce(x))


@dataclass(frozen=True)
class Block(ABC):
    """A subclass is a frozen dataclass too. Its fields that are parts get sharded and cached."""

    leaves_update: ClassVar[bool] = True
    """False if its stream never has an update, because it makes its last addition itself."""

    @abstractmethod
    def build(self, builder: BlockBuilder[T]) -> Layer[T]: ...

    @property
    def reads(self) -> Mapping[str, int]:
        """The width of each tensor that it takes from `Step.carried`, in any pipeline stage."""
        return {}

    @property
    def writes(self) -> Collection[str]:
        """The names that it puts into `Step.carried`. No other block writes them."""
        return ()

    @cached_property
    def parts(self) -> Mapping[str, Part]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name, value in values.items():
            if isinstance(value, list | tuple) and any(isinstance(item, Part) for item in value):
                raise TypeError(f"{type(self).__name__}.{name} holds several parts, not one")
        return {name: value for name, value in values.items() if isinstance(value, Part)}

    @cached_property
    def mixers(self) -> Sequence[Mixer]:
        return [part for part in self.parts.values() if isinstance(part, Mixer)]

    def shard(self, shard: Shard) -> Self:
        if shard.num_ranks == 1:
            return self
        return dataclasses.replace(self, **{n: part.shard(shard) for n, part in self.parts.items()})


@dataclass(frozen=True)
class SequentialBlock(Block):
    """The block of most decoders: a mixer and then a feed-forward layer, each after a norm."""

    mixer_norm: NormSpec
    mixer: Mixer
    mlp_norm: NormSpec
    mlp: FeedForward
    mixer_output_norm: NormSpec | None = None
    """Applied before the mixer's output joins the residual."""
    mlp_output_norm: NormSpec | None = None

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        ops, mixer_norm = builder.ops, builder.input_norm(self.mixer_norm)
        mix, project = builder.mixer_halves(self.mixer)
        finish_mixer = builder.sum_ranks(self.mixer_output_norm)
        mlp_norm = ops.add_norm(self.mlp_norm, builder.residual_scale)
        mlp, finish_mlp = self.mlp.build(ops), builder.sum_ranks(self.mlp_output_norm)
        fused = None
        if isinstance(ops, FusedLayers) and isinstance(mlp, MlpLayers):
            if self.mixer_output_norm is None:
                fused = ops.fuse_into_mlp(project, mlp_norm, mlp.up)
            mlp = mlp if fused is None else mlp.down

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            x, residual = mixer_norm(stream)
            x, residual = mix(x, step, residual)
            if fused is None:
                x = project(x, builder.lora_slots(step))
                x, residual = mlp_norm(finish_mixer(x), residual)
            else:
                x, residual = fused(x, residual)
            return Stream(residual, finish_mlp(mlp(x, builder.lora_slots(step))))

        return layer


@dataclass(frozen=True)
class PostNormBlock(SequentialBlock):
    """The block of BERT: each half's norm applies to its sum with the residual."""

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        mixer, finish_mixer = builder.mixer(self.mixer), builder.sum_ranks(self.mixer_output_norm)
        mlp, finish_mlp = self.mlp.build(builder.ops), builder.sum_ranks(self.mlp_output_norm)
        mixer_norm, mlp_norm = map(builder.ops.add_norm, (self.mixer_norm, self.mlp_norm))

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            update, x = mixer(stream.residual, step, stream.residual)
            x, _ = mixer_norm(finish_mixer(update), x)
            x, _ = mlp_norm(finish_mlp(mlp(x, builder.lora_slots(step))), x)
            return Stream(x)

        return layer


@dataclass(frozen=True)
class MixerBlock(Block):
    """The first half of a `SequentialBlock`, on its own."""

    norm: NormSpec
    mixer: Mixer

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        norm, mixer = builder.input_norm(self.norm), builder.mixer(self.mixer)
        finish = builder.sum_ranks()

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            x, residual = norm(stream)
            x, residual = mixer(x, step, residual)
            return Stream(residual, finish(x))

        return layer


@dataclass(frozen=True)
class FeedForwardBlock(Block):
    """The second half of a `SequentialBlock`, on its own."""

    norm: NormSpec
    mlp: FeedForward

    def build(self, builder: BlockBuilder[T]) -> Layer[T]:
        norm, mlp = builder.input_norm(self.norm), self.mlp.build(builder.ops)
        finish = builder.sum_ranks()

        def layer(stream: Stream[T], step: Step[T]) -> Stream[T]:
            x, residual = norm(stream)
            return Stream(residual, finish(mlp(x, builder.lora_slots(step))))

        return layer


@dataclass(frozen=True)
class BlockSpec:
    """Attention and an MLP or experts: short for a `SequentialBlock`, or in an encoder for a
    `PostNormBlock`."""

    attention_norm: NormSpec
    qkv: Sequence[Projection]
    """Queries, keys and values."""
    attention: AttentionSpec
    output: Projection
    mlp_norm: NormSpec
    mlp: MlpSpec | ExpertsSpec | FeedForward
    rotary: RotarySpec | None = None
    """Blocks that hold the same object share its angles."""
    attention_output_norm: NormSpec | None = None
    """Applied before the half's output joins the residual."""
    mlp_output_norm: NormSpec | None = None
    relative_bias: StoredTensor | None = dataclasses.field(default=None, kw_only=True)
    """See `Ops.attention_with_bias`."""

    def as_block(self, kind: type[SequentialBlock] = SequentialBlock) -> SequentialBlock:
        return kind(
            self.attention_norm,
            Attention(
                self.qkv, self.attention, self.output, self.rotary, relative_bias=self.relative_bias
            ),
            self.mlp_norm,
            feed_forward(self.mlp),
            self.attention_output_norm,
            self.mlp_output_norm,
        )


def _check_mixer(mixer: object) -> None:
    """`Block.mixers` would have passed over it, and given it another mixer's cache."""
    if not isinstance(mixer, Mixer):
        members = "cache", "inputs", "build", "num_active_weights", "indivisible", "shard"
        missing = ", ".join(name for name in members if not hasattr(mixer, name))
        raise TypeError(f"{type(mixer).__name__} is not a Mixer: it lacks {missing}")


def feed_forward(spec: MlpSpec | ExpertsSpec | FeedForward) -> FeedForward:
    if isinstance(spec, MlpSpec):
        return Mlp(spec)
    return Experts(spec) if isinstance(spec, ExpertsSpec) else spec
