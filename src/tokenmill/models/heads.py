"""The output heads, which follow the last block: logits, or a vector for a text or a token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from tokenmill.backends.batch import Axis, ForwardBatch
from tokenmill.backends.ops import Activation, NormSpec, Ops, Pooling, Projection, T
from tokenmill.models.weights import sensitive

TOKEN_CLASSIFIER = "ForTokenClassification"
"""How the name of an architecture with a label for each token ends."""


@dataclass(frozen=True)
class HeadSpec:
    projection: Projection
    scale: float = 1.0
    soft_cap: float | None = None


@dataclass(frozen=True)
class Dense:
    projection: Projection
    activation: Activation | None = None
    norm: NormSpec | None = None
    """After the activation."""


@dataclass(frozen=True)
class PoolerSpec:
    pooling: Pooling | Literal["all"]
    """`all` pools nothing, so that the layers give a row for each token."""
    layers: Sequence[Dense] = ()


class OutputHead(Generic[T]):
    def __init__(self, ops: Ops[T], spec: HeadSpec | PoolerSpec) -> None:
        self._ops = ops
        self._pooling: Pooling | Literal["all"] = (
            "last" if isinstance(spec, HeadSpec) else spec.pooling
        )
        self.axis: Axis = "token" if self._pooling == "all" else "logit_row"
        self.selects = self._pooling in ("first", "last")
        """Whether it reads one token of a sequence. The last block can then skip the others."""
        if isinstance(spec, HeadSpec):
            self._layers = [ops.head(spec.projection, spec.scale, spec.soft_cap)]
        else:
            self._layers = [_build_dense(ops, dense) for dense in spec.layers]

    def pool(self, x: T, batch: ForwardBatch[T]) -> T:
        """From a row per token to the rows of `axis`."""
        if self._pooling == "all":
            return x
        if self._pooling == "last":
            return self._ops.gather_rows(x, batch.logit_rows)
        return self._ops.pool(x, self._pooling, batch)

    def finish(self, x: T, batch: ForwardBatch[T]) -> T:
        """From the pooled rows to the output."""
        slots = batch.lora_slots if self.axis == "token" else batch.logit_slots
        for layer in self._layers:
            x = layer(x, slots)
        return x


def _build_dense(ops: Ops[T], dense: Dense) -> Callable[[T, T], T]:
    projection = dense.projection if dense.activation else sensitive(dense.projection)
    linear = ops.linear(projection, activation=dense.activation)
    if dense.norm is None:
        return linear
    norm = ops.norm(dense.norm)
    return lambda x, slots: norm(linear(x, slots))
