"""Multi-head latent attention (MLA), whose cache holds one short vector for each token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill.backends.batch import USES_LONG_ROPE, Input
from tokenmill.backends.ops import (
    CachePlace,
    LatentAttentionSpec,
    NormSpec,
    Ops,
    Projection,
    RotarySpec,
    T,
)
from tokenmill.config.sections import Shard
from tokenmill.messages.adapter import Adapter, Delta
from tokenmill.models.parts import MixerLayers, PagedCache, Rotaries, Step, share_of_heads
from tokenmill.models.weights import count_weights, input_part, output_part, sensitive


class Transposed(Projection):
    """Its weight is the transpose of the part of a module that `origin` names."""

    def delta_in(self, adapter: Adapter) -> Delta | None:
        delta = super().delta_in(adapter)
        return None if delta is None else Delta(delta.up.T, delta.down.T)


@dataclass(frozen=True)
class LatentAttention:
    """Ranks share out the heads. Each computes and caches the whole latent."""

    narrowing: tuple[Projection, NormSpec] | None
    """What the input passes through before `queries`."""
    queries: Projection
    latents: Projection
    spec: LatentAttentionSpec
    output: Projection
    rotary: RotarySpec

    @property
    def cache(self) -> PagedCache:
        return PagedCache(self.spec.cache)

    @property
    def inputs(self) -> Sequence[Input]:
        return [USES_LONG_ROPE] if len(self.rotary.frequencies) > 1 else []

    @property
    def num_active_weights(self) -> int:
        return count_weights(self)

    def indivisible(self, num_ranks: int) -> str | None:
        return f"the {self.spec.num_heads} heads" if self.spec.num_heads % num_ranks else None

    def shard(self, shard: Shard) -> "LatentAttention":
        spec, heads = self.spec, self.spec.num_heads
        own = share_of_heads(heads, 1, shard)
        queries = share_of_heads(heads, self.queries.weight.shape[0] // heads, shard)
        values = share_of_heads(heads, self.output.weight.shape[1] // heads, shard)
        return replace(
            self,
            queries=output_part(self.queries, queries),
            spec=replace(
                spec, keys=[spec.keys[h] for h in own], values=[spec.values[h] for h in own]
            ),
            output=input_part(self.output, values),
        )

    def build(
        self, ops: Ops[T], places: Sequence[CachePlace], rotaries: Rotaries[T]
    ) -> MixerLayers[T]:
        narrowing = self.narrowing and (ops.linear(self.narrowing[0]), ops.norm(self.narrowing[1]))
        queries, latents = ops.linear(self.queries), ops.linear(sensitive(self.latents))
        attend, rotary = ops.latent_attention(self.spec, places[0]), rotaries.add(self.rotary)

        def mix(x: T, step: Step[T]) -> T:
            slots, narrow = step.batch.lora_slots, x
            if narrowing is not None:
                project, norm = narrowing
                narrow = norm(project(x, slots))
            angles = step.angles[rotary]
            return attend(queries(narrow, slots), latents(x, slots), angles, step.batch)

        return MixerLayers(mix, ops.linear(sensitive(self.output)))
