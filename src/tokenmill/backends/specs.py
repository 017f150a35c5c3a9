"""What a model asks of each op, with the weights still on disk. Public, for plug-ins."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.backends.batch import Floats, Input
from tokenmill.backends.weights import Role
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.messages.adapter import Adapter, Delta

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
