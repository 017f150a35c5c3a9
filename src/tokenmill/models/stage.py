"""The text program of one worker's share of a model."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import HIDDEN_STATES, Axis, ForwardBatch, Input
from tokenmill.backends.ops import CachePlace, CacheSpec, NormSpec, Ops, T
from tokenmill.models.blocks import Block, BlockBuilder, Stream
from tokenmill.models.embedding import Embedding, EmbeddingSpec
from tokenmill.models.heads import HeadSpec, OutputHead, PoolerSpec
from tokenmill.models.parts import Rotaries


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
    carried_in: Collection[str] = ()
    """The tensors of `Step.carried` that are inputs from the stage before."""
    carried_out: Collection[str] = ()


class Stage(Generic[T]):
    def __init__(self, ops: Ops[T], spec: StageSpec) -> None:
        self._add, self._residual_scale = ops.add, spec.residual_scale
        # The largest tensors load first, while little else is in memory.
        self._head = head = OutputHead(ops, spec.head) if spec.head else None
        self._embedding = Embedding(ops, spec.embedding) if spec.embedding else None
        self._rotaries = Rotaries(ops)
        builder = BlockBuilder(ops, spec.residual_scale, self._rotaries, iter(spec.places), True)
        # Only the logit rows matter after the last mixer, if the head reads no others.
        select = head.pool if head and head.selects and len(spec.blocks[-1].mixers) == 1 else None
        self._layers = []
        for index, block in enumerate(spec.blocks, 1):
            if index == len(spec.blocks):
                builder = dataclasses.replace(builder, select=select)
            self._layers.append(block.build(builder))
            builder = dataclasses.replace(builder, is_first=not block.leaves_update)
        self._has_selected = select is not None
        self._final_norm = builder.input_norm(spec.final_norm) if spec.final_norm else None

        self._output = "logits" if isinstance(spec.head, HeadSpec) else HIDDEN_STATES
        self.inputs = spec.inputs
        self.outputs: Mapping[str, Axis] = {
            self._output: "logit_row" if head else "token",
            **dict.fromkeys(spec.carried_out, "token"),
        }
        self._carried_in, self._carried_out = spec.carried_in, spec.carried_out

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        step, embedding = self._rotaries.begin(batch), self._embedding
        x = batch.arrays[HIDDEN_STATES] if embedding is None else embedding.look_up(batch)
        step.carried.update({name: batch.arrays[name] for name in self._carried_in})
        stream = Stream(x)
        for layer in self._layers:
            stream = layer(stream, step)
        if self._final_norm is not None:
            x, _ = self._final_norm(stream)
        elif stream.update is not None:
            x = self._add(stream.update, stream.residual, self._residual_scale)
        else:
            x = stream.residual
        if self._head is not None:
            x = self._head.finish(x if self._has_selected else self._head.pool(x, batch), batch)
        return {self._output: x, **{name: step.carried[name] for name in self._carried_out}}
