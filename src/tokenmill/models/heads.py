"""The output heads, which follow the last block: logits, or one vector for a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.ops import Activation, Ops, Pooling, Projection, T
from tokenmill.models.weights import sensitive


@dataclass(frozen=True)
class HeadSpec:
    projection: Projection
    scale: float = 1.0
    soft_cap: float | None = None


@dataclass(frozen=True)
class Dense:
    projection: Projection
    activation: Activation | None = None


@dataclass(frozen=True)
class PoolerSpec:
    pooling: Pooling
    layers: Sequence[Dense] = ()


class OutputHead(Generic[T]):
    def __init__(self, ops: Ops[T], spec: HeadSpec | PoolerSpec) -> None:
        self._ops = ops
        self._pooling: Pooling = "last" if isinstance(spec, HeadSpec) else spec.pooling
        self.selects = self._pooling in ("first", "last")
        """Whether it reads one token of a sequence. The last block can then skip the others."""
        if isinstance(spec, HeadSpec):
            self._layers = [ops.head(spec.projection, spec.scale, spec.soft_cap)]
        else:
            self._layers = [
                ops.linear(
                    d.projection if d.activation else sensitive(d.projection),
                    activation=d.activation,
                )
                for d in spec.layers
            ]

    def pool(self, x: T, batch: ForwardBatch[T]) -> T:
        """From a row per token to the logit rows."""
        if self._pooling == "last":
            return self._ops.gather_rows(x, batch.logit_rows)
        return self._ops.pool(x, self._pooling, batch)

    def finish(self, x: T, batch: ForwardBatch[T]) -> T:
        """From the pooled rows to the output."""
        for layer in self._layers:
            x = layer(x, batch.logit_slots)
        return x
