"""The two attentions of a decoder layer that reads an encoder. They share one cache.

A sequence begins with a position for each row of the encoder's output. There, the cache holds the
keys and values of cross-attention. From `TEXT_STARTS` on, it holds those of self-attention.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tokenmill.backends.batch import TEXT_STARTS, ForwardBatch
from tokenmill.backends.ops import CachePlace, Ops, Sight, T
from tokenmill.models.mixers.attention import Attention
from tokenmill.models.parts import MixerLayers, PagedCache, Rotaries
from tokenmill.models.weights import count_weights, sensitive


@dataclass(frozen=True, kw_only=True)
class _SharesCache(Attention):
    cache_name: str

    @property
    def cache(self) -> PagedCache:
        return replace(super().cache, name=self.cache_name)


@dataclass(frozen=True, kw_only=True)
class TextAttention(_SharesCache):
    sight: Sight | None = field(default=Sight(begins=TEXT_STARTS))


@dataclass(frozen=True, kw_only=True)
class CrossAttention(_SharesCache):
    length: int
    """The rows of the encoder's output."""

    @property
    def num_active_weights(self) -> int:
        return count_weights((self.qkv[0], self.output))

    def build(
        self, ops: Ops[T], places: Sequence[CachePlace], rotaries: Rotaries[T]
    ) -> MixerLayers[T]:
        queries = ops.linear(self.qkv[0])
        attend = ops.cross_attention(self.spec, places[0], self.length)
        return MixerLayers(
            lambda x, step: attend(queries(x, step.batch.lora_slots), step.batch),
            ops.linear(sensitive(self.output)),
        )

    def build_writer(
        self, ops: Ops[T], places: Sequence[CachePlace]
    ) -> Callable[[T, ForwardBatch[T]], None]:
        """Caches the keys and values of some rows of the encoder's output."""
        project = ops.linear(self.qkv[1], sensitive(self.qkv[2]))
        write = ops.write_cache(self.spec, places[0])
        return lambda x, batch: write(project(x, batch.lora_slots), batch)
