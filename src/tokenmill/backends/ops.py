"""The coarse, already fused operations that a model is written against. Public, for plug-ins.

`Ops` makes layers out of specs, whose weights are still on disk. A layer maps tensors of the
backend's type `T`, each [rows, width], and a model does nothing with a tensor but pass it to the
next layer.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar, runtime_checkable

from tokenmill.backends.batch import Axis, Floats, ForwardBatch, Input, Ints
from tokenmill.backends.weights import Role
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.messages.adapter import Adapter, Delta

T = TypeVar("T")

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "relu2"]
"""`gelu` is the exact form, and `gelu_tanh` its approximation. `relu2` is the square of `relu`."""

BASIC_ACTIVATIONS: Collection[Activation] = ("silu", "gelu", "gelu_tanh", "relu", "tanh")
"""Every backend has these. See `MoreActivations`."""

Pooling = Literal["first", "last", "mean", "max"]

Merging = Literal["concat", "mean"]


@dataclass(frozen=True)
class Origin:
    """The part of a Transformers module's [outputs, inputs] matrix that a projection holds."""

    module: str
    rows: range
    columns: range
    row_order: tuple[int, ...] | None = None
    """The module's row for each output, if the outputs are not simply `rows`."""


@dataclass(frozen=True)
class Projection:
    """`x @ weight.T + bias`."""

    weight: StoredTensor
    """[outputs, inputs]. Its name differs from that of any other weight."""
    bias: StoredTensor | None = None
    origin: Origin | None = None
    """None if no adapter can change it."""
    role: Role = "plain"

    def delta_in(self, adapter: Adapter) -> Delta | None:
        """This projection's share of an adapter."""
        if self.origin is None or self.origin.module not in adapter.deltas:
            return None
        down, up = adapter.deltas[self.origin.module]
        rows, columns, order = self.origin.rows, self.origin.columns, self.origin.row_order
        up = up[rows.start : rows.stop] if order is None else up[list(order)]
        return Delta(down[:, columns.start : columns.stop], up)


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
    """[1 or 2, pairs], radians per position. Of two rows, `USES_LONG_ROPE` picks one."""
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class MultiAxisRotarySpec(RotarySpec):
    """A token has several positions, such as its row and its column in an image."""

    positions: Sequence[Input]
    axes: Sequence[int]
    """For each pair, which of `positions` it rotates by. `frequencies` has one row."""


@dataclass(frozen=True)
class Sight:
    """Widens or narrows what the token at position `p` sees under causal attention.

    It sees up to before `max(p + 1 + ahead, ends)`, but nothing after its span, and nothing before
    `begins`, which is at most `p`. Neither bound may fall from a token of a span to the next.
    """

    begins: Input | None = None
    ends: Input | None = None
    ahead: int = 0

    @property
    def inputs(self) -> list[Input]:
        return [given for given in (self.begins, self.ends) if given]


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
    """One pool of blocks. Layers share one if their block tables differ, or nothing is kept.

    A layer other than attention uses it as room for `width` numbers for each token.
    """

    num_kv_heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Causal attention whose heads all derive their keys and values from one cached latent.

    A token brings a latent `c`, which passes through `norm`, and a rotary key `r`. Head `h`'s query
    is `q` and then a rotary part `p`. Its score is `scale * (keys[h](q) . c + p . r)`, and its
    output is `values[h]` of the weighted sum of `c`.
    """

    keys: Sequence[Projection]
    """For each head, [latent_dim, the size of `q`]. Heads are alike, and have no biases."""
    values: Sequence[Projection]
    """For each head, [outputs, latent_dim]."""
    norm: NormSpec
    """RMS normalization without a bias."""
    rotary_dim: int
    scale: float

    @property
    def num_heads(self) -> int:
        return len(self.keys)

    @property
    def latent_dim(self) -> int:
        return self.norm.weight.shape[0]

    @property
    def cache(self) -> CacheSpec:
        """Room for `c` and `r`, each padded to a multiple of 16 numbers."""
        return CacheSpec(
            1, sum(size + -size % 16 for size in (self.latent_dim, self.rotary_dim)) // 2
        )


@dataclass(frozen=True)
class CachePlace:
    """Where a layer keeps what it caches."""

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

    def as_mixture(self) -> "MixtureSpec":
        return MixtureSpec(RouterSpec(self.router, self.top_k, self.renormalize), self.experts)


@dataclass(frozen=True)
class SigmoidScores:
    """An expert's score is the sigmoid of its logit, and its key is that plus `selection_bias`."""

    selection_bias: StoredTensor | None = None
    """[experts]"""
    num_groups: int = 1
    """Equal runs of neighbouring experts. A group's key is the sum of its two largest keys."""
    top_groups: int = 1
    """Experts are chosen from only this many groups, those with the largest keys."""
    eps: float = 1e-20
    """Added to the sum by which the chosen scores are renormalized."""


@dataclass(frozen=True)
class RouterSpec:
    """Chooses the `top_k` experts with the largest keys, and weighs each by its score.

    Without `sigmoid`, scores and keys are the softmax of the logits `x @ weight.T + bias`. Ties go
    to the lower index. All of it is computed in float32, and no weight is quantized.
    """

    weight: StoredTensor
    """[experts, inputs]"""
    top_k: int
    renormalize: bool
    """Whether the chosen scores are scaled to sum to one. That makes a softmax one after top-k."""
    bias: StoredTensor | None = None
    sigmoid: SigmoidScores | None = None
    scale: float = 1.0
    """Multiplies the weights, after any renormalization."""
    expert_scales: StoredTensor | None = None
    """[experts]. Likewise, for each expert alone."""


@dataclass(frozen=True)
class ClampedSwiglu:
    """`g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1)`, where `g = min(gate, limit)`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class MixtureSpec:
    """The sum of each token's experts, weighted by the router. It extends `ExpertsSpec`.

    Experts are alike in shape and activation, and all or none have gates. Any may have biases.
    """

    router: RouterSpec
    experts: Sequence[MlpSpec]
    clamped: ClampedSwiglu | None = None
    """Takes the place of `activation(gate) * up`."""
    first_expert: int = 0
    """The router's number for `experts[0]`. The experts that are not here add nothing."""


@dataclass(frozen=True)
class ShortConvSpec:
    """For each channel alone: `out_gate * (bias + the weighted sum of the latest inputs)`.

    A token's input is `in_gate * value`, rounded to the cache's type. There is none before
    position 0.
    """

    weight: StoredTensor
    """[channels, taps]. The last tap is for the token itself."""
    bias: StoredTensor | None = None

    def shares(self, places: Sequence[CachePlace]) -> list[tuple[CachePlace, int, int]]:
        """Each place with the first of the channels that it caches, and their number."""
        channels = self.weight.shape[0]
        size = -(-channels // len(places))
        starts = range(0, channels, size)
        return [(p, at, min(size, channels - at)) for p, at in zip(places, starts, strict=False)]


@dataclass(frozen=True)
class RecurrenceSpec:
    """Linear attention: each head keeps a [key_dim, value_dim] matrix `S` in place of a KV cache.

    A token brings, side by side: queries and keys (`num_key_heads * key_dim` each), values and
    gates (`num_heads * value_dim` each), and a step for each head. Under the delta rule, a beta for
    each head follows. Head `h` uses key head `h // (num_heads // num_key_heads)`.

    Queries, keys and values first pass through a causal convolution, channel by channel, and SiLU.
    With `step = clip(softplus(step + step_bias), *step_range)`, `S` is multiplied by
    `exp(-exp(log_rate) * step)`. Then, by the rule:

    - `delta` (Gated DeltaNet): `q` and `k` are divided by `sqrt(sum of squares + 1e-6)`, and `q`
      also by `sqrt(key_dim)`. `S += outer(k, sigmoid(beta) * (v - k @ S))`. The output is
      `norm(q @ S) * silu(gate)`.
    - `mamba` (Mamba-2, whose C, B and x are `q`, `k` and `v`): `S += outer(k, step * v)`. The
      output is `norm((q @ S + skip * v) * silu(gate))`.

    The state is `S` and the convolution's latest inputs, all in float32.
    """

    rule: Literal["delta", "mamba"]
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_weights: Sequence[StoredTensor]
    """For queries, keys and values, [channels, taps]. The last tap is for the token itself."""
    conv_biases: Sequence[StoredTensor]
    """Likewise, or empty."""
    log_rate: StoredTensor
    """[heads], like `step_bias` and `skip`."""
    step_bias: StoredTensor
    norm: NormSpec | None
    """RMS normalization without a bias. Its weight is for one head, or for all of them."""
    norm_group: int
    """How many neighbouring outputs share one mean: a multiple of `value_dim`."""
    skip: StoredTensor | None = None
    step_range: tuple[float, float] = (0.0, math.inf)

    @property
    def num_channels(self) -> int:
        """Of the convolution."""
        return 2 * self.num_key_heads * self.key_dim + self.num_heads * self.value_dim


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
