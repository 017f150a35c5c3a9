"""The dense feed-forward layer, with or without a gate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic

from tokenmill.backends.ops import BASIC_ACTIVATIONS, MlpSpec, MoreActivations, Ops, T
from tokenmill.config.sections import Shard
from tokenmill.errors import ConfigError
from tokenmill.models.weights import count_weights, input_part, output_part, sensitive

_CUT = 32
"""Ranks get multiples of this many neurons, which keeps quantized groups usable."""


@dataclass(frozen=True)
class MlpLayers(Generic[T]):
    """In two halves, since a block may fuse the first with what comes before it."""

    up: Callable[[T, T], T]
    down: Callable[[T, T], T]

    def __call__(self, x: T, slots: T) -> T:
        return self.down(self.up(x, slots), slots)


@dataclass(frozen=True)
class Mlp:
    spec: MlpSpec

    @property
    def num_active_weights(self) -> int:
        return count_weights(self.spec)

    def indivisible(self, num_ranks: int) -> str | None:
        inner = self.spec.up.weight.shape[0]
        return None if inner >= num_ranks else f"the {inner} neurons in each MLP"

    def shard(self, shard: Shard) -> "Mlp":
        spec, inner = self.spec, self.spec.up.weight.shape[0]
        unit = math.gcd(inner, _CUT)
        while inner // unit < shard.num_ranks:
            unit //= 2
        start, stop = (
            inner // unit * r // shard.num_ranks * unit for r in (shard.rank, shard.rank + 1)
        )
        span = range(start, stop)
        gate, up = spec.gate and output_part(spec.gate, span), output_part(spec.up, span)
        return Mlp(replace(spec, gate=gate, up=up, down=input_part(spec.down, span)))

    def build(self, ops: Ops[T]) -> Callable[[T, T], T]:
        spec = self.spec
        self.check_activation(ops)
        if spec.gate is None:
            up = ops.linear(spec.up, activation=spec.activation)
        else:
            up = ops.gated_linear(spec.gate, spec.up, spec.activation)
        return MlpLayers(up, ops.linear(sensitive(spec.down)))

    def check_activation(self, ops: Ops[T]) -> None:
        """A device plug-in might take an activation that it does not know for another."""
        name = self.spec.activation
        if name not in (ops.activations if isinstance(ops, MoreActivations) else BASIC_ACTIVATIONS):
            raise ConfigError(f"the model needs the activation {name}, which this device lacks")
