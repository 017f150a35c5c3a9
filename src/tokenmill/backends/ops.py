"""The coarse, already fused operations that a model is written against. Public, for plug-ins.

`Ops` makes layers out of specs, whose weights are still on disk. A layer maps tensors of the
backend's type `T`, each [rows, width], and a model does nothing with a tensor but pass it to the
next layer. The specs are defined in `specs`, and can be imported from here too.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from tokenmill.backends.batch import Axis, ForwardBatch, Input, Ints
from tokenmill.backends.specs import (
    BASIC_ACTIVATIONS,
    Activation,
    AttentionSpec,
    CachePlace,
    CacheSpec,
    ClampedSwiglu,
    ExpertsSpec,
    LatentAttentionSpec,
    Merging,
    MixtureSpec,
    MlpSpec,
    MultiAxisRotarySpec,
    NormSpec,
    Origin,
    Pooling,
    Projection,
    RecurrenceSpec,
    RotarySpec,
    RouterSpec,
    ShortConvSpec,
    Sight,
    SigmoidScores,
)
from tokenmill.checkpoints.checkpoint import StoredTensor

__all__ = [
    "BASIC_ACTIVATIONS",
    "Activation",
    "AttentionSpec",
    "CachePlace",
    "CacheSpec",
    "ClampedSwiglu",
    "EmbeddingDeltas",
    "ExpertsSpec",
    "FusedLayers",
    "LatentAttentionSpec",
    "Merging",
    "MixtureSpec",
    "MlpSpec",
    "Model",
    "ModelBuilder",
    "MoreActivations",
    "MultiAxisRotarySpec",
    "NormSpec",
    "Ops",
    "Origin",
    "Pooling",
    "Program",
    "Projection",
    "RecurrenceSpec",
    "RotarySpec",
    "RouterSpec",
    "ShortConvSpec",
    "Sight",
    "SigmoidScores",
    "T",
]

T = TypeVar("T")


class Ops(Protocol[T]):
    """Linear layers take `(x, slots)`, where `slots` is the batch's `lora_slots` or `logit_slots`
    as the rows of `x` require. Each row gets the delta of its slot's adapter, before activation.

    A backend may lack an op that has a body here. Models that need that op are then refused.
    """

    def embedding(self, table: StoredTensor, scale: float = 1.0) -> Callable[[T], T]:
        """The batch's `token_ids`, `positions` or `token_types` to rows of `table * scale`."""

    def rotary(self, spec: RotarySpec) -> Callable[[ForwardBatch[T]], T]:
        """The cosines, then the sines, of each token's angles, times the magnitude."""

    def multi_axis_rotary(self, spec: MultiAxisRotarySpec) -> Callable[[ForwardBatch[T]], T]:
        """Where a token's positions are all the same, it has the bits of `rotary`."""
        raise AttributeError(name="multi_axis_rotary", obj=self)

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

    def mixture(self, spec: MixtureSpec) -> Callable[[T, T], T]:
        """(the experts' input, the router's input) to the sum. The two may differ in width."""
        raise AttributeError(name="mixture", obj=self)

    def attention(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[T, T | None, ForwardBatch[T]], T]:
        """(queries, keys and values side by side, rotary angles, batch) to the heads' outputs.

        It rotates queries and keys, writes the whole batch to the cache, and then attends over
        the cache. With `pairs` angles, dimension `i < pairs` rotates with `i + pairs`.
        """

    def attention_with_sinks(
        self, spec: AttentionSpec, place: CachePlace, sinks: StoredTensor
    ) -> Callable[[T, T | None, ForwardBatch[T]], T]:
        """`attention` whose softmax has one more term for each head, with a value of zero.

        `sinks` is [heads]: the scores of those terms, which are neither scaled nor capped.
        """
        raise AttributeError(name="attention_with_sinks", obj=self)

    def attention_with_bias(
        self, spec: AttentionSpec, place: CachePlace, bias: StoredTensor
    ) -> Callable[[T, T | None, ForwardBatch[T]], T]:
        """`attention` without a soft cap, whose scaled scores get a term by relative position.

        `bias` is [heads, 2 * reach + 1]. A key that is `d` positions after the query takes the
        column `reach + clip(d, -reach, reach)`.
        """
        raise AttributeError(name="attention_with_bias", obj=self)

    def attention_in_ranges(
        self, spec: AttentionSpec, place: CachePlace, sight: Sight
    ) -> Callable[[T, T | None, ForwardBatch[T]], T]:
        """Causal `attention`, but for `sight`. The window applies too."""
        raise AttributeError(name="attention_in_ranges", obj=self)

    def write_cache(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[T, ForwardBatch[T]], None]:
        """Caches keys and values, which lie side by side, at the batch's positions."""
        raise AttributeError(name="write_cache", obj=self)

    def cross_attention(
        self, spec: AttentionSpec, place: CachePlace, length: int
    ) -> Callable[[T, ForwardBatch[T]], T]:
        """(queries, batch) to the heads' outputs over a sequence's first `length` positions.

        It writes nothing, and no token lies there. Of `spec`, only the sizes and the scale apply.
        """
        raise AttributeError(name="cross_attention", obj=self)

    def latent_attention(
        self, spec: LatentAttentionSpec, place: CachePlace
    ) -> Callable[[T, T, T, ForwardBatch[T]], T]:
        """(queries, latents and rotary keys side by side, rotary angles, batch) to the outputs.

        It rotates and caches as `attention` does. The batch's `lora_slots` choose the deltas.
        """
        raise AttributeError(name="latent_attention", obj=self)

    def short_conv(
        self, spec: ShortConvSpec, places: Sequence[CachePlace]
    ) -> Callable[[T, ForwardBatch[T]], T]:
        """(input gates, output gates and values side by side, batch) to the outputs.

        Like attention, it writes the whole batch to the cache before it reads.
        """
        raise AttributeError(name="short_conv", obj=self)

    def recurrence(self, spec: RecurrenceSpec) -> Callable[[T, ForwardBatch[T]], T]:
        """(the inputs side by side, batch) to the heads' outputs.

        The layer reserves its part of every state slot. It reads and writes the slots that the
        batch's `STATE_SOURCES` and `STATE_TARGETS` name. An unwritten slot holds arbitrary bytes.
        """
        raise AttributeError(name="recurrence", obj=self)

    def sigmoid_gate(self) -> Callable[[T, T], T]:
        """(x, gates) to `x * sigmoid(gates)`. The gates are as wide as `x`, or one for a row."""
        raise AttributeError(name="sigmoid_gate", obj=self)

    def norm_across_ranks(self, spec: NormSpec) -> Callable[[T], T]:
        """RMS normalization of rows of which every rank holds an equal share, as of the weight."""
        raise AttributeError(name="norm_across_ranks", obj=self)

    def head_norm(self, head_dim: int, eps: float) -> Callable[[T], T]:
        """RMS normalization of each run of `head_dim` columns, without a weight."""
        raise AttributeError(name="head_norm", obj=self)

    def scale(self, factor: StoredTensor) -> Callable[[T], T]:
        """Multiplies by a weight of shape [1]."""
        raise AttributeError(name="scale", obj=self)

    def standardize(self, shift: StoredTensor, scale: StoredTensor) -> Callable[[T], T]:
        """`(x - shift) * scale`, in float32. Both have a number for each column."""
        raise AttributeError(name="standardize", obj=self)

    def clamp(
        self, low: StoredTensor, high: StoredTensor, activation: Activation | None
    ) -> Callable[[T], T]:
        """`activation(min(max(x, low), high))`, for bounds of shape [1], which may be infinite."""
        raise AttributeError(name="clamp", obj=self)

    def position_scale(self, beta: float, period: int) -> Callable[[T, ForwardBatch[T]], T]:
        """Multiplies each token's row by `1 + beta * log(1 + position // period)`."""
        raise AttributeError(name="position_scale", obj=self)

    def multiply(self) -> Callable[[T, T], T]:
        """Two tensors of one shape to their elementwise product."""
        raise AttributeError(name="multiply", obj=self)

    def concat(self) -> Callable[[Sequence[T]], T]:
        """Tensors with the same rows to one that holds them side by side."""
        raise AttributeError(name="concat", obj=self)

    def add(self, x: T, residual: T, scale: float = 1.0) -> T:
        """`residual + x * scale`."""

    def spread(self, columns: Ints, width: int, fill: float) -> Callable[[T], T]:
        """Column `i` goes to `columns[i]` of rows that are otherwise `fill`."""
        raise AttributeError(name="spread", obj=self)

    def place_rows(self, x: T | None, patches: T, indices: T) -> T:
        """For each token the row of `patches` at its index or, at NONE, its row of `x` or zeros."""
        raise AttributeError(name="place_rows", obj=self)

    def merge_rows(self, x: T, rows: T, count: int, merging: Merging) -> T:
        """For each of `rows`, the batch's `logit_rows`, the `count` rows of `x` that end there."""
        raise AttributeError(name="merge_rows", obj=self)

    def gather_rows(self, x: T, rows: T) -> T:
        """`rows` is the batch's `logit_rows`."""

    def pool(self, x: T, pooling: Pooling, batch: ForwardBatch[T]) -> T:
        """For each logit row, one vector from the whole sequence that ends there."""

    def all_reduce(self, x: T) -> T:
        """The sum over the backend's group. `x` is not read again. Alone, a rank returns `x`."""


@runtime_checkable
class EmbeddingDeltas(Protocol[T]):
    """`Ops` may have this method. Without it, adapters that change the embedding are refused."""

    def embedding_delta(
        self, table: StoredTensor, scale: float = 1.0
    ) -> Callable[[T, ForwardBatch[T]], T]:
        """(the rows of `embedding(table, scale)`, batch) to those rows plus their deltas.

        A token whose slot's adapter has a `TOKEN_EMBEDDING` delta gets `scale * up @ down[:, id]`.
        """


@runtime_checkable
class FusedLayers(Protocol[T]):
    """`Ops` may have this method, to run several of its own layers in fewer kernels."""

    def fuse_into_mlp(
        self,
        project: Callable[[T, T], T],
        add_norm: Callable[[T, T], tuple[T, T]],
        up: Callable[[T, T], T],
    ) -> Callable[[T, T], tuple[T, T]] | None:
        """One layer for `project`, `all_reduce`, `add_norm` and `up`, or None to leave them apart.

        It maps (the input of `project`, the residual) to (the output of `up`, the residual sum).
        The arguments may be any functions. What an adapter can change is not fused.
        """


@runtime_checkable
class MoreActivations(Protocol):
    """`Ops` may have this. Without it, a model beyond `BASIC_ACTIVATIONS` is refused."""

    @property
    def activations(self) -> Collection[str]:
        """All that it knows."""


class Program(Protocol[T]):
    """One forward pass of a model, such as its text stack or its vision tower."""

    @property
    def inputs(self) -> Sequence[Input]:
        """What its batch has besides the fields of `ForwardBatch`."""

    @property
    def outputs(self) -> Mapping[str, Axis]:
        """The first is the one that can be sampled from."""

    def forward(self, batch: ForwardBatch[T]) -> Mapping[str, T]:
        """The outputs, in their order."""


class Model(Protocol[T]):
    """A whole model, or one rank's share of one pipeline stage, as one forward pass.

    `programs.programs_of` gives all of its programs, with their named inputs and outputs.
    """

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
