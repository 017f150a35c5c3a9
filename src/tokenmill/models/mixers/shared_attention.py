"""Gemma 4's attention: values have a norm, and a layer may use another's keys and values."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.ops import Ops, T
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import PagedCache, Step
from tokenmill.models.weights import sensitive


@dataclass(frozen=True, kw_only=True)
class SharedAttention(Attention):
    """`qkv` may end early. Without values, the keys before their norm are the values too.

    Without keys, the layer takes the step's keys and values from the first layer of its
    `shared_name`, whose key norm it must have. It then writes the same entries to the same cache.
    That costs little, and fills the cache of a later pipeline stage as well.
    """

    value_eps: float
    shared_name: str | None = None
    """Names the cache, and the keys and values in `Step.carried`."""

    @property
    def cache(self) -> PagedCache:
        return replace(super().cache, name=self.shared_name)

    @property
    def has_keys(self) -> bool:
        return len(self.qkv) > 1

    def build_qkv(self, ops: Ops[T]) -> Callable[[T, Step[T]], T]:
        queries, concat, name = ops.linear(self.qkv[0]), ops.concat(), self.shared_name
        if name is not None and not self.has_keys:
            return lambda x, step: concat([queries(x, step.batch.lora_slots), step.carried[name]])
        keys = ops.linear(self.qkv[1]) if len(self.qkv) == 3 else None
        values = ops.linear(sensitive(self.qkv[-1]))
        value_norm = ops.head_norm(self.spec.head_dim, self.value_eps)

        def layer(x: T, step: Step[T]) -> T:
            slots = step.batch.lora_slots
            raw = values(x, slots)
            parts = [raw if keys is None else keys(x, slots), value_norm(raw)]
            if name is not None:
                step.carried[name] = concat(parts)
            return concat([queries(x, slots), *parts])

        return layer
