"""A stack with its ending, as start-up sees it."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

from tokenmill.backends.ops import Model, Ops, T
from tokenmill.backends.specs import CachePlace, CacheSpec, ExpertsSpec, Projection
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import CacheRules, PoolingConfig, Shard, Task
from tokenmill.models import caches, sharding
from tokenmill.models.decoder import Decoder, DecoderSpec
from tokenmill.models.encoder import Encoder, EncoderSpec
from tokenmill.models.endings import HeadSpec, PoolerSpec
from tokenmill.models.stage import StageSpec

Part = TypeVar("Part")

_HEAD_SHARE = 0.5
"""A head runs on every generated token but on few of a prompt's, so it counts half."""


@dataclass(frozen=True)
class Transformer:
    """The `ModelSpec` of every family."""

    name: str
    stack: DecoderSpec | EncoderSpec
    ending: HeadSpec | PoolerSpec
    context_length: int
    task: Task = "generate"
    pooling: PoolingConfig | None = None

    @property
    def vocab_size(self) -> int:
        return self.stack.embedding.tokens.shape[0]

    @property
    def linear_modules(self) -> Mapping[str, tuple[int, int]]:
        parts = _find(Projection, (self.stack.blocks, self.ending))
        # The last part of a fused module ends where the module does.
        return {o.module: (o.rows.stop, o.columns.stop) for part in parts if (o := part.origin)}

    @property
    def token_tables(self) -> Mapping[Literal["embedding", "head"], StoredTensor]:
        if isinstance(self.ending, HeadSpec):
            return {"embedding": self.stack.embedding.tokens, "head": self.ending.projection.weight}
        return {"embedding": self.stack.embedding.tokens}

    @property
    def cache_rules(self) -> CacheRules:
        long_after = self.stack.long_after if isinstance(self.stack, DecoderSpec) else None
        return CacheRules(self._layout[0], self._whole_prompts, long_after)

    def check_split(self, num_stages: int, num_ranks: int) -> None:
        sharding.check_split(self.name, self.stack.blocks, num_stages, num_ranks)

    def tensors(self, shard: Shard) -> Iterable[StoredTensor]:
        return {tensor.name: tensor for tensor in _find(StoredTensor, self._stage(shard))}.values()

    def build(self, ops: Ops[T], shard: Shard) -> Model[T]:
        if isinstance(self.stack, EncoderSpec):
            return Encoder(ops, self._stage(shard))
        return Decoder(ops, self._stage(shard), self.stack.residual_scale)

    @property
    def _whole_prompts(self) -> bool:
        reads_last = isinstance(self.ending, HeadSpec) or self.ending.pooling == "last"
        return not (reads_last and all(block.attention.causal for block in self.stack.blocks))

    @cached_property
    def _layout(self) -> tuple[tuple[int | None, ...], list[CachePlace]]:
        windows = [block.attention.window for block in self.stack.blocks]
        if self._whole_prompts:  # No later step reads the cache, so each layer overwrites it.
            return (None,), [CachePlace(0) for _ in windows]
        return caches.lay_out(windows, self.context_length)

    def _stage(self, shard: Shard) -> StageSpec:
        stack, last = self.stack, shard.is_last_stage
        layers = sharding.stage_layers(len(stack.blocks), self._ending_cost(shard), shard)
        blocks = [sharding.rank_block(stack.blocks[index], shard) for index in layers]
        numbers: dict[tuple[int, CacheSpec], int] = {}
        places = []
        for index, block in zip(layers, blocks, strict=True):
            place, attention = self._layout[1][index], block.attention
            key = place.cache, CacheSpec(attention.num_kv_heads, attention.head_dim)
            places.append(CachePlace(numbers.setdefault(key, len(numbers)), place.group))
        return StageSpec(
            width=stack.embedding.tokens.shape[1],
            embedding=None if shard.stage else stack.embedding,
            blocks=blocks,
            places=places,
            caches=[spec for _, spec in numbers],
            final_norm=stack.final_norm if last and isinstance(stack, DecoderSpec) else None,
            ending=self.ending if last else None,
        )

    def _ending_cost(self, shard: Shard) -> float:
        """The work of the ending, which every rank does whole, in units of a rank's block."""
        block = self.stack.blocks[0]
        mlp = (
            block.mlp.experts[: block.mlp.top_k]
            if isinstance(block.mlp, ExpertsSpec)
            else block.mlp
        )
        per_block = _count_weights((block.qkv, block.output, mlp)) / shard.num_ranks
        return _HEAD_SHARE * _count_weights(self.ending) / per_block


def _count_weights(spec: object) -> int:
    return sum(math.prod(tensor.shape) for tensor in _find(StoredTensor, spec))


def _find(kind: type[Part], spec: object) -> Iterator[Part]:
    """Every `kind` within nested specs."""
    if isinstance(spec, kind):
        yield spec
    elif dataclasses.is_dataclass(spec):
        for field in dataclasses.fields(spec):
            yield from _find(kind, getattr(spec, field.name))
    elif isinstance(spec, Sequence) and not isinstance(spec, str | range):
        for part in spec:
            yield from _find(kind, part)
