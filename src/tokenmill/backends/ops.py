"""The coarse, already fused operations that a model is written against.

`Ops` makes layers out of stored weights. A layer maps tensors of the backend's type `T`, each
[tokens, width], and a model does nothing with a tensor but pass it to the next layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from tokenmill.backends.batch import Floats, ForwardBatch
from tokenmill.checkpoints.checkpoint import StoredTensor

T = TypeVar("T")


@dataclass(frozen=True)
class AttentionSpec:
    """The shape of one attention layer, and so of the cache that it needs."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float


class Ops(Protocol[T]):
    def embedding(self, table: StoredTensor) -> Callable[[T], T]:
        """Token ids to their rows of `table`."""

    def rotary(self, frequencies: Floats, magnitude: float) -> Callable[[T], T]:
        """Positions to the cosines, then the sines, of their angles, times `magnitude`."""

    def norm(self, weight: StoredTensor, eps: float) -> Callable[[T], T]:
        """RMS normalization."""

    def add_norm(self, weight: StoredTensor, eps: float) -> Callable[[T, T], tuple[T, T]]:
        """(x, residual) to (the norm of their sum, their sum)."""

    def linear(self, *parts: StoredTensor) -> Callable[[T], T]:
        """The products with several [outputs, inputs] matrices, side by side."""

    def gated_linear(self, gate: StoredTensor, up: StoredTensor) -> Callable[[T], T]:
        """`silu(x @ gate.T) * (x @ up.T)`."""

    def head(self, weight: StoredTensor) -> Callable[[T], T]:
        """A linear layer onto the vocabulary. It shares its memory with a tied embedding."""

    def attention(self, spec: AttentionSpec) -> Callable[[T, T, ForwardBatch[T]], T]:
        """(queries, keys and values side by side, rotary angles, batch) to the heads' outputs.

        It rotates queries and keys, writes the whole batch to this layer's cache, and then
        attends causally over the cache. Dimension `i` rotates with `i + len(frequencies)`.
        """

    def gather_rows(self, x: T, rows: T) -> T: ...


class Model(Protocol[T]):
    @property
    def attention_specs(self) -> Sequence[AttentionSpec]:
        """One for each call of `Ops.attention`, in order."""

    def forward(self, batch: ForwardBatch[T]) -> T:
        """The logits of `batch.logit_rows`."""
