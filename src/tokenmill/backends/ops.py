"""The coarse, already fused operations that a model is written against.

`Ops` makes layers out of stored weights. A layer maps tensors of the backend's type `T`, each
[rows, width], and a model does nothing with a tensor but pass it to the next layer.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.specs import (
    Activation,
    AttentionSpec,
    CachePlace,
    CacheSpec,
    ExpertsSpec,
    NormSpec,
    Pooling,
    Projection,
    RotarySpec,
)
from tokenmill.checkpoints.checkpoint import StoredTensor

T = TypeVar("T")


class Ops(Protocol[T]):
    """Linear layers take `(x, slots)`, where `slots` is the batch's `token_slots` or `logit_slots`
    as the rows of `x` require. Each row gets the delta of its slot's adapter, before activation.
    """

    def embedding(self, table: StoredTensor, scale: float = 1.0) -> Callable[[T], T]:
        """The batch's `token_ids`, `positions` or `token_types` to rows of `table * scale`."""

    def rotary(self, spec: RotarySpec) -> Callable[[ForwardBatch[T]], T]:
        """The cosines, then the sines, of each token's angles, times the magnitude."""

    def norm(self, spec: NormSpec) -> Callable[[T], T]: ...

    def add_norm(self, spec: NormSpec, scale: float = 1.0) -> Callable[[T, T], tuple[T, T]]:
        """(x, residual) to (the norm of their sum, their sum): the bits of `add`, then `norm`."""

    def linear(
        self, *parts: Projection, activation: Activation | None = None
    ) -> Callable[[T, T], T]:
        """Several projections of one input, side by side."""

    def gated_linear(
        self, gate: Projection, up: Projection, activation: Activation
    ) -> Callable[[T, T], T]:
        """`activation(gate(x)) * up(x)`."""

    def head(
        self, projection: Projection, scale: float = 1.0, soft_cap: float | None = None
    ) -> Callable[[T, T], T]:
        """A linear layer onto the vocabulary, times `scale`, then capped as in attention.

        It shares its memory with an embedding whose table has the same name.
        """

    def experts(self, spec: ExpertsSpec) -> Callable[[T], T]: ...

    def attention(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[T, T | None, ForwardBatch[T]], T]:
        """(queries, keys and values side by side, rotary angles, batch) to the heads' outputs.

        It rotates queries and keys, writes the whole batch to the cache, and then attends over
        the cache. With `pairs` angles, dimension `i < pairs` rotates with `i + pairs`.
        """

    def add(self, x: T, residual: T, scale: float = 1.0) -> T:
        """`residual + x * scale`."""

    def gather_rows(self, x: T, rows: T) -> T:
        """`rows` is the batch's `logit_rows`."""

    def pool(self, x: T, pooling: Pooling, batch: ForwardBatch[T]) -> T:
        """For each logit row, one vector from the whole sequence that ends there."""

    def all_reduce(self, x: T) -> T:
        """The sum over the backend's group. `x` is not read again. Alone, a rank returns `x`."""


class Model(Protocol[T]):
    """A whole model, or one rank's share of one pipeline stage."""

    @property
    def caches(self) -> Sequence[CacheSpec]: ...

    @property
    def input_width(self) -> int:
        """The width of `hidden`, or 0 if the model starts from token ids and takes None."""

    def forward(self, batch: ForwardBatch[T], hidden: T | None) -> T:
        """For each logit row its logits or pooled vector; before the last stage, a row per token.

        `hidden` is what the stage before returned.
        """


class ModelBuilder(Protocol):
    def __call__(self, ops: Ops[T], /) -> Model[T]: ...
