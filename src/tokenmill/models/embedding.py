"""From token ids to the first block's input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import EmbeddingDeltas, NormSpec, Ops, T
from tokenmill.checkpoints.checkpoint import StoredTensor


@dataclass(frozen=True)
class EmbeddingSpec:
    """`norm(tokens[id] * scale + types[type] + positions[position])`, of the parts that exist."""

    tokens: StoredTensor
    scale: float = 1.0
    positions: StoredTensor | None = None
    types: StoredTensor | None = None
    norm: NormSpec | None = None


class Embedding(Generic[T]):
    def __init__(self, ops: Ops[T], spec: EmbeddingSpec) -> None:
        self._add = ops.add
        self._tokens = ops.embedding(spec.tokens, spec.scale)
        self._add_deltas: Callable[[T, ForwardBatch[T]], T] | None = None
        if isinstance(ops, EmbeddingDeltas):
            self._add_deltas = ops.embedding_delta(spec.tokens, spec.scale)
        self._types = ops.embedding(spec.types) if spec.types else None
        self._positions = ops.embedding(spec.positions) if spec.positions else None
        self._norm = ops.norm(spec.norm) if spec.norm else None

    def look_up(self, batch: ForwardBatch[T]) -> T:
        x = self._tokens(batch.token_ids)
        if self._add_deltas is not None:
            x = self._add_deltas(x, batch)
        if self._types is not None:
            x = self._add(self._types(batch.token_types), x)
        if self._positions is not None:
            x = self._add(self._positions(batch.positions), x)
        return x if self._norm is None else self._norm(x)
