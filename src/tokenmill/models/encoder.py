"""The stack of all encoders, in which a norm follows each half of a block."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import Ops, T
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.stage import Stage, StageSpec


@dataclass(frozen=True)
class EncoderSpec:
    context_length: int
    embedding: EmbeddingSpec
    blocks: Sequence[BlockSpec]


class Encoder(Stage[T]):
    def __init__(self, ops: Ops[T], spec: StageSpec) -> None:
        super().__init__(ops, spec)
        self._attention_norms = [ops.add_norm(block.attention_norm) for block in spec.blocks]
        self._mlp_norms = [ops.add_norm(block.mlp_norm) for block in spec.blocks]

    def forward(self, batch: ForwardBatch[T], hidden: T | None) -> T:
        x, angles = self._start(batch, hidden)
        for index, mlp in enumerate(self._mlps):
            attended, x, slots = self._attend(index, x, x, angles[index], batch)
            x, _ = self._attention_norms[index](attended, x)
            x, _ = self._mlp_norms[index](mlp(x, slots), x)
        return x if self._ending is None else self._ending.finish(x, batch)
