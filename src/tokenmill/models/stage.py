"""The text program of one worker's share of a model."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import (
    DRAFT_STATES,
    HIDDEN_STATES,
    MEDIA_EMBEDDINGS,
    MEDIA_ROWS,
    Axis,
    ForwardBatch,
    Input,
)
from tokenmill.backends.ops import CachePlace, CacheSpec, NormSpec, Ops, T
from tokenmill.models.blocks import Block, BlockBuilder, Stream
from tokenmill.models.draft_head import DraftHeadSpec, TapLayers, Tapping
from tokenmill.models.embedding import Embedding, EmbeddingSpec
from tokenmill.models.heads import HeadSpec, OutputHead, PoolerSpec
from tokenmill.models.parts import Rotaries, Step


@dataclass(frozen=True)
class StageSpec:
    inputs: Sequence[Input]
    embedding: EmbeddingSpec | None
    """Only in the first stage. The others have the input `HIDDEN_STATES`."""
    blocks: Sequence[Block]
    residual_scale: float
    places: Sequence[Sequence[CachePlace]]
    """For each mixer of each block."""
    caches: Sequence[CacheSpec]
    final_norm: NormSpec | None
    head: HeadSpec | PoolerSpec | None
    """Only in the last stage, like the final norm."""
    tapping: Tapping
    draft_head: DraftHeadSpec | None
    """Only in the worker that runs it, whose last place is then the head's."""
    carried_in: Collection[str] = ()
    """The tensors of `Step.carried` that are inputs from the stage before."""
    carried_out: Collection[str] = ()
    media: Collection[str] = ()
    """The outputs of the model's tower, which are inputs of the first stage."""


class Stage(Generic[T]):
    def __init__(self, ops: Ops[T], spec: StageSpec) -> None:
        self._residual_scale = spec.residual_scale
        # The largest tensors load first, while little else is in memory.
        self._head = head = OutputHead(ops, spec.head) if spec.head else None
        self._embedding = Embedding(ops, spec.embedding) if spec.embedding else None
        self._rotaries = Rotaries(ops)
        builder = BlockBuilder(ops, spec.residual_scale, self._rotaries, iter(spec.places), True)
        # Only the logit rows matter after the last mixer, if the head reads no others.
        last = max((index for index, block in enumerate(spec.blocks) if block.mixers), default=0)
        if spec.tapping.own or any(block.reads for block in spec.blocks[last + 1 :]):
            last = len(spec.blocks) - 1  # Carried tensors have a row for every token.
        may_select = head and len(spec.blocks[last].mixers) == 1 and not spec.tapping.reads_output
        select = head.pool if head and head.selects and may_select else None
        self._layers = []
        for index, block in enumerate(spec.blocks):
            if index == last:
                builder = dataclasses.replace(builder, select=select)
            self._layers.append(block.build(builder))
            builder = dataclasses.replace(builder, is_first=not block.leaves_update)
        self._has_selected = select is not None
        self._final_norm = builder.input_norm(spec.final_norm) if spec.final_norm else None

        self._output = "logits" if isinstance(spec.head, HeadSpec) else HIDDEN_STATES
        self._tapping, self._drafts = spec.tapping, spec.draft_head is not None
        taps = spec.draft_head and spec.draft_head.taps
        self._taps = TapLayers(ops, taps) if taps else None
        self.inputs = spec.inputs
        self.outputs: Mapping[str, Axis] = {
            self._output: head.axis if head else "token",
            **dict.fromkeys([DRAFT_STATES] if self._drafts else spec.carried_out, "token"),
        }
        self._carried_in, self._carried_out = spec.carried_in, spec.carried_out
        self._ops, self._media = ops, spec.media

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        step, embedding = self._rotaries.begin(batch), self._embedding
        x = batch.arrays[HIDDEN_STATES] if embedding is None else embedding.look_up(batch)
        step.carried.update({name: batch.arrays[name] for name in self._carried_in})
        for name in self._media:
            patches, rows = batch.arrays[name], batch.arrays[MEDIA_ROWS.name]
            if name == MEDIA_EMBEDDINGS:
                x = self._ops.place_rows(x, patches, rows)
            else:
                step.carried[name] = self._ops.place_rows(None, patches, rows)
        stream = Stream(x)
        self._tap(0, stream, step)
        for index, layer in enumerate(self._layers, 1):
            stream = layer(stream, step)
            self._tap(index, stream, step)
        x = self._summed(stream) if self._final_norm is None else self._final_norm(stream)[0]
        if self._head is None:
            return {self._output: x, **{name: step.carried[name] for name in self._carried_out}}
        rows = x if self._has_selected else self._head.pool(x, batch)
        outputs = {self._output: self._head.finish(rows, batch)}
        if self._drafts:
            outputs[DRAFT_STATES] = x if self._taps is None else self._taps.combine(step)
        return outputs

    def _tap(self, num_blocks: int, stream: Stream[T], step: Step[T]) -> None:
        if num_blocks in self._tapping.own:
            step.carried[self._tapping.own[num_blocks]] = self._summed(stream)

    def _summed(self, stream: Stream[T]) -> T:
        if stream.update is None:
            return stream.residual
        return self._ops.add(stream.update, stream.residual, self._residual_scale)
