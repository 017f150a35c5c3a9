"""Attention whose queries, and whose keys, are normalized over all heads together."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from tokenmill.backends.ops import NormSpec, Ops, T
from tokenmill.checkpoints import views
from tokenmill.config.sections import Shard
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import Step, share_of_heads
from tokenmill.models.weights import sensitive


@dataclass(frozen=True, kw_only=True)
class WideNormAttention(Attention):
    query_norm: NormSpec
    """As wide as all queries. Its mean covers the heads of every rank."""
    key_norm: NormSpec

    def shard(self, shard: Shard) -> Self:
        # Where ranks repeat KV heads, they repeat each equally often, which keeps the mean.
        def share(norm: NormSpec, heads: int) -> NormSpec:
            span = share_of_heads(heads, self.spec.head_dim, shard)
            return replace(norm, weight=views.rows(norm.weight, span))

        return replace(
            super().shard(shard),
            query_norm=share(self.query_norm, self.spec.num_heads),
            key_norm=share(self.key_norm, self.spec.num_kv_heads),
        )

    def build_qkv(self, ops: Ops[T]) -> Callable[[T, Step[T]], T]:
        queries, keys, values = map(ops.linear, (*self.qkv[:2], sensitive(self.qkv[2])))
        query_norm, key_norm = map(ops.norm_across_ranks, (self.query_norm, self.key_norm))
        concat = ops.concat()

        def layer(x: T, step: Step[T]) -> T:
            slots = step.batch.lora_slots
            return concat(
                [query_norm(queries(x, slots)), key_norm(keys(x, slots)), values(x, slots)]
            )

        return layer
