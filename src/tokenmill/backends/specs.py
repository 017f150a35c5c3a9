"""Layers as data: what a model asks `Ops` for, with its weights still on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.backends.batch import Floats
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.messages.adapter import Adapter, Delta

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh"]
"""`gelu` is the exact form, and `gelu_tanh` its approximation."""

Pooling = Literal["first", "last", "mean", "max"]


@dataclass(frozen=True)
class Origin:
    """The part of a Transformers module's [outputs, inputs] matrix that a projection holds."""

    module: str
    rows: range
    columns: range


@dataclass(frozen=True)
class Projection:
    """`x @ weight.T + bias`."""

    weight: StoredTensor
    """[outputs, inputs]. Its name differs from that of any other weight."""
    bias: StoredTensor | None = None
    origin: Origin | None = None
    """None if no adapter can change it."""

    def delta_in(self, adapter: Adapter) -> Delta | None:
        """This projection's share of an adapter, as views."""
        if self.origin is None or self.origin.module not in adapter.deltas:
            return None
        down, up = adapter.deltas[self.origin.module]
        rows, columns = self.origin.rows, self.origin.columns
        return Delta(down[:, columns.start : columns.stop], up[rows.start : rows.stop])


@dataclass(frozen=True)
class NormSpec:
    """`x / sqrt(mean(x**2) + eps) * weight + bias`, with the mean in float32."""

    weight: StoredTensor
    eps: float
    bias: StoredTensor | None = None
    centered: bool = False
    """Subtract the mean first, as LayerNorm does."""


@dataclass(frozen=True, eq=False)
class RotarySpec:
    frequencies: Floats
    """[1 or 2, pairs], radians per position. Of two rows, a token's type picks one."""
    magnitude: float = 1.0


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    """Position `p` sees only positions above `p - window`. Blocks that no query of a span sees
    may have been given to others: their table entries are in range, their contents arbitrary."""
    soft_cap: float | None = None
    """A scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`."""
    causal: bool = True
    """If not, a span is a whole sequence, and each position sees all of it."""
    query_norm: NormSpec | None = None
    """RMS normalization of each head, before the rotation. Set both norms or neither."""
    key_norm: NormSpec | None = None


@dataclass(frozen=True)
class CacheSpec:
    """One pool of blocks. Layers share one if their block tables differ, or nothing is kept."""

    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class CachePlace:
    """Where an attention layer keeps its keys and values."""

    cache: int
    """Indexes `Model.caches`."""
    group: int = 0
    """Indexes the first axis of `ForwardBatch.block_tables`."""


@dataclass(frozen=True)
class MlpSpec:
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation


@dataclass(frozen=True)
class ExpertsSpec:
    """Each token's `top_k` experts, weighted by the softmax of the router and summed.

    Ties go to the lower index. Experts are gated, alike in shape, and have no biases.
    """

    router: StoredTensor
    """[experts, inputs]. It is never quantized."""
    experts: Sequence[MlpSpec]
    top_k: int
    renormalize: bool
    """Whether the chosen weights are scaled to sum to one."""
