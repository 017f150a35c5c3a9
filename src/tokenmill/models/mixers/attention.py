"""Attention with grouped queries, over a paged cache of keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tokenmill.backends.batch import USES_LONG_ROPE, Input
from tokenmill.backends.ops import (
    AttentionSpec,
    CachePlace,
    CacheSpec,
    MultiAxisRotarySpec,
    Ops,
    Projection,
    RotarySpec,
    Sight,
    T,
)
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import Shard
from tokenmill.models.parts import (
    MixerLayers,
    PagedCache,
    Rotaries,
    Step,
    can_share_heads,
    share_of_heads,
)
from tokenmill.models.weights import count_weights, input_part, output_part, sensitive


@dataclass(frozen=True)
class Attention:
    qkv: Sequence[Projection]
    """Queries, keys and values."""
    spec: AttentionSpec
    output: Projection
    rotary: RotarySpec | None = None
    """Layers that hold the same object share its angles."""
    gate: Projection | None = None
    """The sigmoid of its outputs multiplies those of the heads."""
    sinks: StoredTensor | None = None
    """[heads]. See `Ops.attention_with_sinks`."""
    sight: Sight | None = field(default=None, kw_only=True)
    relative_bias: StoredTensor | None = field(default=None, kw_only=True)
    """See `Ops.attention_with_bias`. A layer has at most one of these three."""

    @property
    def cache(self) -> PagedCache:
        spec = self.spec
        reusable = spec.causal and not (self.sight and self.sight.ahead)
        return PagedCache(CacheSpec(spec.num_kv_heads, spec.head_dim), spec.window, reusable)

    @property
    def inputs(self) -> Sequence[Input]:
        inputs = self.sight.inputs if self.sight else []
        if isinstance(self.rotary, MultiAxisRotarySpec):
            inputs += self.rotary.positions
        elif self.rotary and len(self.rotary.frequencies) > 1:
            inputs.append(USES_LONG_ROPE)
        return inputs

    @property
    def num_active_weights(self) -> int:
        return count_weights((self.qkv, self.output, self.gate))

    def indivisible(self, num_ranks: int) -> str | None:
        heads, kv_heads = self.spec.num_heads, self.spec.num_kv_heads
        if can_share_heads(heads, kv_heads, num_ranks):
            return None
        return f"the {heads} heads and {kv_heads} KV heads"

    def shard(self, shard: Shard) -> Self:
        heads, size = self.spec.num_heads, self.spec.head_dim
        queries = share_of_heads(heads, size, shard)
        keys = share_of_heads(self.spec.num_kv_heads, size, shard)
        spans, own_heads = (queries, keys, keys), share_of_heads(heads, 1, shard)
        return replace(
            self,
            qkv=[output_part(*part) for part in zip(self.qkv, spans, strict=False)],
            spec=replace(self.spec, num_heads=len(queries) // size, num_kv_heads=len(keys) // size),
            output=input_part(self.output, queries),
            gate=self.gate and output_part(self.gate, queries),
            sinks=self.sinks and views.rows(self.sinks, own_heads),
            relative_bias=self.relative_bias and views.rows(self.relative_bias, own_heads),
        )

    def build(
        self, ops: Ops[T], places: Sequence[CachePlace], rotaries: Rotaries[T]
    ) -> MixerLayers[T]:
        qkv = self.build_qkv(ops)
        assert sum(each is not None for each in (self.sinks, self.sight, self.relative_bias)) < 2
        if self.sight is not None:
            attend = ops.attention_in_ranges(self.spec, places[0], self.sight)
        elif self.relative_bias is not None:
            attend = ops.attention_with_bias(self.spec, places[0], self.relative_bias)
        elif self.sinks is None:
            attend = ops.attention(self.spec, places[0])
        else:
            attend = ops.attention_with_sinks(self.spec, places[0], self.sinks)
        rotary = rotaries.add(self.rotary) if self.rotary else None

        def mix(x: T, step: Step[T]) -> T:
            angles = None if rotary is None else step.angles[rotary]
            return attend(qkv(x, step), angles, step.batch)

        project = ops.linear(sensitive(self.output))
        if self.gate is None:
            return MixerLayers(mix, project)
        gates, gated = ops.linear(self.gate), ops.sigmoid_gate()
        return MixerLayers(
            lambda x, step: gated(mix(x, step), gates(x, step.batch.lora_slots)), project
        )

    def build_qkv(self, ops: Ops[T]) -> Callable[[T, Step[T]], T]:
        """The layer that gives queries, keys and values side by side."""
        qkv = ops.linear(*self.qkv[:-1], sensitive(self.qkv[-1]))
        return lambda x, step: qkv(x, step.batch.lora_slots)
