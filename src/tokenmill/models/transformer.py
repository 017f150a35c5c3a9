"""A stack with its output head, as start-up sees it, and its division into stages and ranks."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tokenmill.backends.batch import HIDDEN_STATES, MEDIA_ENDS, MEDIA_ROWS, Input
from tokenmill.backends.ops import (
    AttentionSpec,
    CacheSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MixtureSpec,
    Model,
    Ops,
    Program,
    Projection,
    RecurrenceSpec,
    T,
)
from tokenmill.backends.programs import DRAFT, TEXT, Programs
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import CacheRules, MediaRules, PoolingConfig, Shard, Task
from tokenmill.errors import ConfigError
from tokenmill.models.blocks import Block, PostNormBlock, SequentialBlock
from tokenmill.models.caches import CacheLayout
from tokenmill.models.draft_head import DraftHead, DraftHeadSpec, Tapping
from tokenmill.models.feedforward.experts import Experts
from tokenmill.models.heads import HeadSpec, PoolerSpec
from tokenmill.models.parts import Mixer, PagedCache, RecurrentState
from tokenmill.models.stack import DecoderSpec, EncoderSpec
from tokenmill.models.stage import Stage, StageSpec
from tokenmill.models.towers.tower import Tower
from tokenmill.models.weights import count_weights, find_all

_HEAD_SHARE = 0.5
"""A head runs on every generated token but on few of a prompt's, so it counts half."""
_ATTENTION_SLOWDOWN = 2
"""About how much longer a multiply-add takes in attention than in a matmul."""
_MOST_RANKS = 256
"""An error names the sizes that work up to this one."""
_ENCODER_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class Transformer:
    """The `ModelSpec` of every family."""

    name: str
    stack: DecoderSpec | EncoderSpec
    head: HeadSpec | PoolerSpec
    context_length: int
    task: Task = "generate"
    pooling: PoolingConfig | None = None
    draft_head: DraftHeadSpec | None = None
    tower: Tower | None = None

    @property
    def vocab_size(self) -> int:
        return self.stack.embedding.tokens.shape[0]

    @property
    def linear_modules(self) -> Mapping[str, tuple[int, int]]:
        parts = find_all(Projection, (self._blocks, self.head))
        shapes: dict[str, tuple[int, int]] = {}
        for origin in filter(None, (part.origin for part in parts)):
            # One part of a fused module ends where the module does.
            end = origin.rows.stop, origin.columns.stop
            shapes[origin.module] = max(end, shapes.get(origin.module, end))
        return shapes

    @property
    def token_tables(self) -> Mapping[Literal["embedding", "head"], StoredTensor]:
        if isinstance(self.head, HeadSpec):
            return {"embedding": self.stack.embedding.tokens, "head": self.head.projection.weight}
        return {"embedding": self.stack.embedding.tokens}

    @property
    def cache_rules(self) -> CacheRules:
        long_after = self.stack.long_after if isinstance(self.stack, DecoderSpec) else None
        is_recurrent = any(isinstance(m.cache, RecurrentState) for m in _mixers(self._blocks))
        return CacheRules(self._layout.windows, self._whole_prompts, long_after, is_recurrent)

    @property
    def inputs(self) -> Sequence[Input]:
        return list(dict.fromkeys(given for m in _mixers(self._blocks) for given in m.inputs))

    @property
    def position_cost(self) -> float:
        attention = attention_cost(find_all(AttentionSpec, self._blocks))
        for spec in find_all(LatentAttentionSpec, self._blocks):
            attention += (
                _ATTENTION_SLOWDOWN * spec.num_heads * (2 * spec.latent_dim + spec.rotary_dim)
            )
        return attention / sum(map(_num_active_weights, self._blocks))

    @cached_property
    def media_rules(self) -> MediaRules | None:
        if (tower := self.tower) is None:
            return None
        own, text = (sum(map(_num_active_weights, b)) for b in (tower.blocks, self._blocks))
        return MediaRules(
            patch_cost=own / text,
            cache_tokens=_ENCODER_CACHE_BYTES // (4 * sum(tower.widths.values())),
            whole_tokens=tower.max_tokens if MEDIA_ENDS in self.inputs else 0,
        )

    @cached_property
    def num_experts(self) -> int:
        return min((len(part.spec.experts) for part in find_all(Experts, self._blocks)), default=0)

    def check_split(self, num_stages: int, num_ranks: int) -> None:
        if num_stages > (layers := len(self._blocks)):
            raise ConfigError(
                f"pipeline_parallel_size is {num_stages}, but {self.name} has {layers} layers; "
                f"the sizes that work are 1 to {layers}"
            )
        parts = [part for block in self._blocks for part in block.parts.values()]

        def obstacle(size: int) -> str | None:
            return next(filter(None, (part.indivisible(size) for part in parts)), None)

        if what := obstacle(num_ranks):
            sizes = (str(size) for size in range(1, _MOST_RANKS + 1) if not obstacle(size))
            raise ConfigError(
                f"tensor_parallel_size is {num_ranks}, which does not divide {what} of "
                f"{self.name}; the sizes that work are {', '.join(sizes)}"
            )

    def tensors(self, shard: Shard) -> Iterable[StoredTensor]:
        return {t.name: t for t in find_all(StoredTensor, self._stage(shard))}.values()

    @property
    def caches(self) -> Sequence[CacheSpec]:
        """Of the whole model on one device."""
        return self._stage(Shard()).caches

    @property
    def state_width(self) -> int:
        """How many numbers the recurrent layers keep for one sequence."""
        return sum(
            spec.num_heads * spec.key_dim * spec.value_dim
            + spec.num_channels * (spec.conv_weights[0].shape[1] - 1)
            for spec in find_all(RecurrenceSpec, self._blocks)
        )

    def mixtures(self, shard: Shard) -> Sequence[MixtureSpec]:
        blocks = self._stage(shard).blocks
        plain = [spec.as_mixture() for spec in find_all(ExpertsSpec, blocks)]
        return [*plain, *find_all(MixtureSpec, blocks)]

    def build(self, ops: Ops[T], shard: Shard) -> Model[T]:
        stage = self._stage(shard)
        programs: dict[str, Program[T]] = {TEXT: Stage(ops, stage)}
        if stage.draft_head:
            programs[DRAFT] = DraftHead(ops, stage.draft_head, stage.places[-1], self.vocab_size)
        return Programs(stage.caches, programs)

    @cached_property
    def _blocks(self) -> Sequence[Block]:
        kind = PostNormBlock if isinstance(self.stack, EncoderSpec) else SequentialBlock
        return [b if isinstance(b, Block) else b.as_block(kind) for b in self.stack.blocks]

    @cached_property
    def _whole_prompts(self) -> bool:
        reads_last = isinstance(self.head, HeadSpec) or self.head.pooling == "last"
        return not (reads_last and all(cache.reusable for cache in _paged(self._blocks) if cache))

    @cached_property
    def _layout(self) -> CacheLayout:
        needs = self._needs(self._blocks)
        return CacheLayout.of(needs, self.context_length, is_scratch=self._whole_prompts)

    def _needs(self, blocks: Sequence[Block]) -> list[PagedCache | None]:
        """A draft head's cache comes last."""
        cache = self.draft_head and self.draft_head.mixer.cache
        return [*_paged(blocks), *([cache] if isinstance(cache, PagedCache) else [])]

    def _stage(self, shard: Shard) -> StageSpec:
        stack, blocks = self.stack, [block.shard(shard) for block in self._blocks]
        start, stop = self._stage_bounds(shard)[shard.stage : shard.stage + 2]
        draft_head = self.draft_head if shard.drafts else None
        mixers = range(len(_mixers(blocks[:start])), len(_mixers(blocks[:stop])) + bool(draft_head))
        caches, places = self._layout.for_shard(self._needs(blocks), mixers)
        tapping = Tapping.of(self.draft_head, range(start, stop), len(blocks))
        hidden = Input(HIDDEN_STATES, "token", stack.embedding.tokens.shape[1])
        decoder = stack if isinstance(stack, DecoderSpec) else None
        carried = [
            *_carried_into(blocks[start:]),
            *(Input(n, "token", hidden.width) for n in tapping.received),
        ]
        media = self.tower.widths if self.tower and not shard.stage else {}
        extra = [hidden, *carried] if shard.stage else []
        if media:
            extra = [MEDIA_ROWS, *(Input(name, "patch", width) for name, width in media.items())]
        return StageSpec(
            inputs=[*self.inputs, *extra],
            media=list(media),
            embedding=None if shard.stage else stack.embedding,
            blocks=blocks[start:stop],
            residual_scale=decoder.residual_scale if decoder else 1.0,
            places=places,
            caches=caches,
            final_norm=stack.final_norm if shard.is_last_stage else None,
            head=self.head if shard.is_last_stage else None,
            tapping=tapping,
            draft_head=draft_head,
            carried_in=[given.name for given in carried if shard.stage],
            carried_out=[
                *(given.name for given in _carried_into(blocks[stop:])),
                *tapping.passed_on,
            ],
        )

    def _stage_bounds(self, shard: Shard) -> list[int]:
        """Stages take equal work, and a layer at least. Every rank computes the whole head."""
        layers, stages = len(self._blocks), shard.num_stages
        work = map(_num_active_weights, self._blocks)
        before = list(itertools.accumulate(work, initial=0))
        total = before[-1] + _HEAD_SHARE * count_weights(self.head) * shard.num_ranks
        bounds = [0]
        for stage in range(1, stages):
            possible = range(bounds[-1] + 1, layers - (stages - stage) + 1)
            bounds.append(min((abs(before[i] - total * stage / stages), i) for i in possible)[1])
        return [*bounds, layers]


def _carried_into(blocks: Sequence[Block]) -> list[Input]:
    """What these last blocks of a model read, and the blocks before them write."""
    written = {name for block in blocks for name in block.writes}
    widths = {name: width for block in blocks for name, width in block.reads.items()}
    return [Input(name, "token", width) for name, width in widths.items() if name not in written]


def attention_cost(specs: Iterable[AttentionSpec]) -> int:
    """Of one more position, in weights. A window's cost stops growing, so it is left out."""
    full = (spec for spec in specs if spec.window is None)
    return _ATTENTION_SLOWDOWN * sum(2 * spec.num_heads * spec.head_dim for spec in full)


def _num_active_weights(block: Block) -> int:
    return sum(part.num_active_weights for part in block.parts.values())


def _mixers(blocks: Sequence[Block]) -> list[Mixer]:
    return [mixer for block in blocks for mixer in block.mixers]


def _paged(blocks: Sequence[Block]) -> list[PagedCache | None]:
    return [m.cache if isinstance(m.cache, PagedCache) else None for m in _mixers(blocks)]
