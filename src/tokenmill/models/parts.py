"""What a block is made of: mixers, in which tokens see each other, and feed-forward layers.

A part is a frozen dataclass over weights that are still on disk. It builds its own layers, shards
itself, and declares what it caches, so nothing else needs to know its kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, Self, runtime_checkable

from tokenmill.backends.batch import ForwardBatch, Input
from tokenmill.backends.ops import CachePlace, CacheSpec, MultiAxisRotarySpec, Ops, RotarySpec, T
from tokenmill.config.sections import Shard


@dataclass(frozen=True)
class PagedCache:
    """Something for each token, kept in blocks."""

    layout: CacheSpec | int
    """Keys and values, or a row of this many numbers. A row gets as many places as it needs."""
    window: int | None = None
    """How many of the latest positions a token reads, itself included. None for all."""
    reusable: bool = True
    """False if a token's entry depends on later tokens, so that it serves only its own step."""
    name: str | None = None
    """Mixers that give the same name get the same places. Each must write the same entries."""


@dataclass(frozen=True)
class RecurrentState:
    """Something for each sequence, kept in a slot. Its op reserves the room."""


class Step(NamedTuple, Generic[T]):
    """What all blocks of a forward pass share."""

    batch: ForwardBatch[T]
    angles: Sequence[T]
    """By the numbers that `Rotaries.add` gave."""
    carried: dict[str, T]
    """What blocks leave for later ones, with a row for each token. See `Block.reads`."""


class Rotaries(Generic[T]):
    """Computes each set of rotary angles once in a step, however many layers use it."""

    def __init__(self, ops: Ops[T]) -> None:
        self._ops = ops
        self._specs: list[RotarySpec] = []
        self._layers: list[Callable[[ForwardBatch[T]], T]] = []

    def add(self, spec: RotarySpec) -> int:
        if spec not in self._specs:
            self._specs.append(spec)
            if isinstance(spec, MultiAxisRotarySpec):
                self._layers.append(self._ops.multi_axis_rotary(spec))
            else:
                self._layers.append(self._ops.rotary(spec))
        return self._specs.index(spec)

    def begin(self, batch: ForwardBatch[T]) -> Step[T]:
        return Step(batch, [layer(batch) for layer in self._layers], {})


class MixerLayers(NamedTuple, Generic[T]):
    """In two halves, since the last block may need the second only for the logit rows."""

    mix: Callable[[T, Step[T]], T]
    project: Callable[[T, T], T]
    """(what `mix` gave, adapter slots) to this rank's term of the output, row by row."""


@runtime_checkable
class Part(Protocol):
    @property
    def num_active_weights(self) -> int:
        """How many a token is multiplied with. It balances the stages of a pipeline."""

    def indivisible(self, num_ranks: int) -> str | None:
        """What so many ranks cannot share, such as "the 9 heads"; None if they can."""

    def shard(self, shard: Shard) -> Self:
        """One rank's share. The ranks' outputs sum to the whole part's."""


@runtime_checkable
class Mixer(Part, Protocol):
    @property
    def cache(self) -> PagedCache | RecurrentState | None: ...

    @property
    def inputs(self) -> Sequence[Input]:
        """What it reads besides the fields of `ForwardBatch`, such as `USES_LONG_ROPE`."""

    def build(
        self, ops: Ops[T], places: Sequence[CachePlace], rotaries: Rotaries[T]
    ) -> MixerLayers[T]: ...


class FeedForward(Part, Protocol):
    def build(self, ops: Ops[T]) -> Callable[[T, T], T]:
        """(x, adapter slots) to this rank's term of the output."""


def can_share_heads(heads: int, key_heads: int, num_ranks: int) -> bool:
    """Whether each rank can take whole heads, together with the key heads that they use."""
    return heads % num_ranks == 0 and (key_heads % num_ranks == 0 or num_ranks % key_heads == 0)


def share_of_heads(heads: int, size: int, shard: Shard) -> range:
    """A rank's dimensions. With fewer heads than ranks, neighbouring ranks hold the same one."""
    first, count = shard.rank * heads // shard.num_ranks, max(heads // shard.num_ranks, 1)
    return range(first * size, (first + count) * size)
