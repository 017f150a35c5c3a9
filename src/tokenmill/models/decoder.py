"""The stack of all decoders, in which a norm precedes each half of a block."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import Ops, T
from tokenmill.backends.specs import NormSpec
from tokenmill.models.blocks import BlockSpec
from tokenmill.models.embedding import EmbeddingSpec
from tokenmill.models.stage import Stage, StageSpec


@dataclass(frozen=True)
class DecoderSpec:
    context_length: int
    embedding: EmbeddingSpec
    blocks: Sequence[BlockSpec]
    final_norm: NormSpec
    residual_scale: float = 1.0
    """Multiplies what each half of a block adds to the residual."""
    long_after: int | None = None
    """The length above which a sequence takes the second row of rotary frequencies."""


class Decoder(Stage[T]):
    def __init__(self, ops: Ops[T], spec: StageSpec, residual_scale: float) -> None:
        super().__init__(ops, spec)
        self._add, self._scale = ops.add, residual_scale
        first, *later = [block.attention_norm for block in spec.blocks]
        later += [spec.final_norm] if spec.final_norm else []
        self._first_norm = ops.norm(first)
        self._mlp_norms = [ops.add_norm(block.mlp_norm, residual_scale) for block in spec.blocks]
        self._next_norms = [ops.add_norm(norm, residual_scale) for norm in later]

    def forward(self, batch: ForwardBatch[T], hidden: T | None) -> T:
        residual, angles = self._start(batch, hidden)
        x = self._first_norm(residual)
        for index, mlp in enumerate(self._mlps):
            x, residual, slots = self._attend(index, x, residual, angles[index], batch)
            x, residual = self._mlp_norms[index](x, residual)
            x = mlp(x, slots)
            # A block's last sum is fused with the norm that follows, unless the next stage has it.
            if index < len(self._next_norms):
                x, residual = self._next_norms[index](x, residual)
        if self._ending is None:
            return self._add(x, residual, self._scale)
        return self._ending.finish(x, batch)
