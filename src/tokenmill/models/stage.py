"""One worker's share of a model, and what both stacks do with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import Ops, T
from tokenmill.backends.specs import CachePlace, CacheSpec, NormSpec
from tokenmill.models.blocks import Attention, BlockSpec, feed_forward
from tokenmill.models.embedding import Embedding, EmbeddingSpec
from tokenmill.models.endings import Ending, HeadSpec, PoolerSpec


@dataclass(frozen=True)
class StageSpec:
    width: int
    embedding: EmbeddingSpec | None
    """Only in the first stage."""
    blocks: Sequence[BlockSpec]
    places: Sequence[CachePlace]
    caches: Sequence[CacheSpec]
    final_norm: NormSpec | None
    ending: HeadSpec | PoolerSpec | None
    """Only in the last stage, like the final norm."""


class Stage(Generic[T]):
    """The layers of a stage but its norms, whose places tell a decoder from an encoder."""

    def __init__(self, ops: Ops[T], spec: StageSpec) -> None:
        self.caches = spec.caches
        self.input_width = 0 if spec.embedding else spec.width
        # The largest tensors load first, while little else is in memory.
        self._ending = Ending(ops, spec.ending) if spec.ending else None
        self._embedding = Embedding(ops, spec.embedding) if spec.embedding else None
        rotaries = list(dict.fromkeys(block.rotary for block in spec.blocks))
        self._rotaries = [ops.rotary(rotary) if rotary else None for rotary in rotaries]
        self._rotary_of = [rotaries.index(block.rotary) for block in spec.blocks]
        self._attentions = [
            Attention(ops, block, place)
            for block, place in zip(spec.blocks, spec.places, strict=True)
        ]
        self._mlps = [feed_forward(ops, block) for block in spec.blocks]

    def _start(self, batch: ForwardBatch[T], hidden: T | None) -> tuple[T, list[T | None]]:
        """The first block's input, and each block's rotary angles."""
        angles = [None if rotary is None else rotary(batch) for rotary in self._rotaries]
        x = hidden if self._embedding is None else self._embedding.look_up(batch)
        assert x is not None
        return x, [angles[index] for index in self._rotary_of]

    def _attend(
        self, index: int, x: T, residual: T, angles: T | None, batch: ForwardBatch[T]
    ) -> tuple[T, T, T]:
        """A block's first half: its output, with the residual and adapter slots of those rows."""
        attention, ending, slots = self._attentions[index], self._ending, batch.token_slots
        heads = attention.attend(x, angles, batch)
        # After the last attention, only the rows that the ending reads matter.
        if index == len(self._attentions) - 1 and ending is not None and ending.selects:
            heads, residual = ending.pool(heads, batch), ending.pool(residual, batch)
            slots = batch.logit_slots
        return attention.project(heads, slots), residual, slots
