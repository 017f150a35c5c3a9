"""Experts that work in a narrower space than the model's, beside a shared expert that does not."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.ops import Ops, Projection, T
from tokenmill.config.sections import Shard
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.feedforward.mlp import Mlp
from tokenmill.models.weights import count_weights, sensitive


@dataclass(frozen=True)
class LatentExperts:
    """`up(experts(down(x))) + shared(x)`, routed by `x`. Every rank has both projections whole."""

    down: Projection
    experts: Experts
    up: Projection
    shared: Mlp

    @property
    def num_active_weights(self) -> int:
        return self.experts.num_active_weights + count_weights((self.down, self.up, self.shared))

    def indivisible(self, num_ranks: int) -> str | None:
        return self.experts.indivisible(num_ranks) or self.shared.indivisible(num_ranks)

    def shard(self, shard: Shard) -> "LatentExperts":
        up = replace(self.up, bias=None) if shard.rank else self.up
        return LatentExperts(self.down, self.experts.shard(shard), up, self.shared.shard(shard))

    def build(self, ops: Ops[T]) -> Callable[[T, T], T]:
        down, up = ops.linear(sensitive(self.down)), ops.linear(sensitive(self.up))
        routed, shared, add = self.experts.build_routed(ops), self.shared.build(ops), ops.add
        return lambda x, slots: add(shared(x, slots), up(routed(down(x, slots), x), slots))
