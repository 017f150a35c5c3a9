"""The decoder stack that all families share. A family describes itself as a `DecoderSpec`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import AttentionSpec, Ops, T
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.models.rotary import Rotary


@dataclass(frozen=True)
class BlockSpec:
    attention: AttentionSpec
    attention_norm: StoredTensor
    qkv: tuple[StoredTensor, ...]
    output: StoredTensor
    mlp_norm: StoredTensor
    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor


@dataclass(frozen=True)
class DecoderSpec:
    """A checked description of a model, with its weights still on disk."""

    context_length: int
    norm_eps: float
    rotary: Rotary
    embedding: StoredTensor
    blocks: Sequence[BlockSpec]
    final_norm: StoredTensor
    head: StoredTensor

    @property
    def vocab_size(self) -> int:
        return self.head.shape[0]


class Block(Generic[T]):
    """From one normed input to the next: a block ends with the norm that follows it."""

    def __init__(self, ops: Ops[T], spec: BlockSpec, next_norm: StoredTensor, eps: float) -> None:
        self._qkv = ops.linear(*spec.qkv)
        self._attention = ops.attention(spec.attention)
        self._output = ops.linear(spec.output)
        self._mlp_norm = ops.add_norm(spec.mlp_norm, eps)
        self._gate_up = ops.gated_linear(spec.gate, spec.up)
        self._down = ops.linear(spec.down)
        self._next_norm = ops.add_norm(next_norm, eps)

    def attend(self, x: T, angles: T, batch: ForwardBatch[T]) -> T:
        return self._attention(self._qkv(x), angles, batch)

    def finish(self, heads: T, residual: T) -> tuple[T, T]:
        """The part that treats each token on its own."""
        x, residual = self._mlp_norm(self._output(heads), residual)
        return self._next_norm(self._down(self._gate_up(x)), residual)


class Decoder(Generic[T]):
    def __init__(self, ops: Ops[T], spec: DecoderSpec) -> None:
        self.attention_specs = [block.attention for block in spec.blocks]
        first_norm, *norms = *(block.attention_norm for block in spec.blocks), spec.final_norm
        # The largest tensors load first, while little else is in memory.
        self._head = ops.head(spec.head)
        self._embedding = ops.embedding(spec.embedding)
        self._rotary = ops.rotary(spec.rotary.frequencies, spec.rotary.magnitude)
        self._first_norm = ops.norm(first_norm, spec.norm_eps)
        self._blocks = [
            Block(ops, block, norm, spec.norm_eps)
            for block, norm in zip(spec.blocks, norms, strict=True)
        ]
        self._gather_rows = ops.gather_rows

    def forward(self, batch: ForwardBatch[T]) -> T:
        angles = self._rotary(batch.positions)
        residual = self._embedding(batch.token_ids)
        x = self._first_norm(residual)
        for block in self._blocks[:-1]:
            x, residual = block.finish(block.attend(x, angles, batch), residual)
        # Once the last keys and values are cached, only the rows with logits matter.
        last, rows = self._blocks[-1], batch.logit_rows
        heads = self._gather_rows(last.attend(x, angles, batch), rows)
        x, _ = last.finish(heads, self._gather_rows(residual, rows))
        return self._head(x)
