"""Loads one worker's share of a model, and then gives it a cache."""

import dataclasses
import functools
import logging
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tokenmill.backends.backend import (
    Backend,
    Runner,
    ScaledCache,
    Scorer,
    mapped_bytes,
    policy_of,
    state_bytes,
    thread_pools,
)
from tokenmill.backends.group import Alone, Group
from tokenmill.backends.ops import EmbeddingDeltas, Model, ModelBuilder, Ops, T
from tokenmill.backends.platforms import find_platform
from tokenmill.backends.programs import ProgramRunner
from tokenmill.backends.tuning import Tunable, Tuning
from tokenmill.backends.weights import kept_format
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.modules import digest_with_modules
from tokenmill.config.compilation import CompilationConfig
from tokenmill.config.numerics import Numerics
from tokenmill.config.sections import (
    AdapterLimits,
    ModelSource,
    Shard,
    StepLimits,
    WeightCacheConfig,
    WeightCachePlace,
    WorkerConfig,
)
from tokenmill.config.speculation import DraftHeadConfig, DraftModelConfig, NgramConfig
from tokenmill.connectors.interface import Blocks, WorkerConnector
from tokenmill.errors import ConfigError
from tokenmill.models.registry import describe_model, family_files, open_supported
from tokenmill.models.spec import ModelSpec, speech_of
from tokenmill.models.towers.tower import Tower
from tokenmill.speculation.ngram import NgramProposer
from tokenmill.speculation.speculator import Speculator
from tokenmill.worker.batch import check_inputs
from tokenmill.worker.draft_head import HeadProposer
from tokenmill.worker.live import LiveWorker
from tokenmill.worker.media import LoadedTower, MediaEmbeddings
from tokenmill.worker.memory import check_weights_fit, size_caches
from tokenmill.worker.offload import Offload, plan_offload
from tokenmill.worker.sampling import SampledLauncher
from tokenmill.worker.stored_state import BlocksAndStates
from tokenmill.worker.table import RequestTable
from tokenmill.worker.worker import Worker, Yield

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerJob:
    """Everything that a process needs to become a worker."""

    config: WorkerConfig
    shard: Shard
    num_sharers: int = 1
    """The workers that take their caches from the same memory, this one included."""


@dataclass(frozen=True)
class WorkerReport:
    num_threads: int
    kernels: str
    """Its `Backend.arithmetic`."""
    overlaps: bool
    block_bytes: int
    max_blocks: int
    """The most that its memory, or `kv_cache_memory_bytes`, allows."""
    weights: str
    """The `identity` of the checkpoint that it loaded."""
    adapts_embedding: bool = False
    """Whether its ops are `EmbeddingDeltas`."""
    state_bytes: int = 0
    max_state_slots: int | None = None
    """None if it keeps no recurrent state."""
    blocks_per_state: int = 0
    """How many of its blocks have the room of a state slot. 0 if it lacks either."""
    has_tower: bool = False
    tunings: tuple[Tuning, ...] = ()
    """Of its models, under `WorkerConfig.tunes`."""


@dataclass(frozen=True)
class _Draft:
    backend: Backend
    spec: ModelSpec
    max_drafts: int

    def limits(self, target: StepLimits) -> StepLimits:
        return dataclasses.replace(
            target,
            max_model_len=min(target.max_model_len, self.spec.context_length),
            num_groups=len(self.spec.cache_rules.windows),
        )

    def blocks_per_target_block(self, target: StepLimits) -> float:
        return len(self.spec.cache_rules.windows) / target.num_groups

    def start(self, target: StepLimits, target_blocks: int) -> tuple[Speculator, Runner]:
        from tokenmill.speculation.draft_model import DraftModelProposer

        limits = self.limits(target)
        num_blocks = max(1, int(target_blocks * self.blocks_per_target_block(target)))
        runner = self.backend.start(limits, num_blocks)
        worker = Worker(runner, _table(limits), self.spec.inputs)
        proposer = DraftModelProposer(worker, limits, num_blocks, self.spec.cache_rules)
        return Speculator(proposer, self.max_drafts), runner


@dataclass(frozen=True)
class LoadedWorker:
    job: WorkerJob
    checkpoint: Checkpoint
    backend: Backend
    spec: ModelSpec
    yields: Yield
    drafts: _Draft | DraftHeadConfig | NgramConfig | None
    adapts_embedding: bool
    tower: LoadedTower | None = None

    def measure(self, limits: StepLimits) -> WorkerReport:
        config, backend, drafts = self.job.config, self.backend, self.drafts
        tunings = self._tune(limits) if config.tunes else ()
        shares, spare = [(backend, 1.0)], backend.spare_memory(limits)
        if isinstance(drafts, _Draft):
            shares.append((drafts.backend, drafts.blocks_per_target_block(limits)))
            spare = min(spare, drafts.backend.spare_memory(drafts.limits(limits)))
        block_bytes = sum(int(each.block_bytes * share) for each, share in shares)
        counted_bytes = sum(int(_unscaled_bytes(each) * share) for each, share in shares)
        policy = policy_of(find_platform(config.device, config.backend_name))
        mapped = sum(mapped_bytes(each) for each, _ in shares)
        if self.tower:
            mapped += mapped_bytes(self.tower.backend)
        spare = max(0, spare // self.job.num_sharers - mapped)
        slot_bytes = sum(state_bytes(each) for each, _ in shares)

        def sizes_within(spare: int) -> tuple[int, int | None]:
            # A device's cache may take all that is spare, so its scales must fit in that too.
            if block_bytes and not policy.is_host:
                spare = spare * counted_bytes // block_bytes
            asked = config.kv_cache_bytes
            return size_caches(asked, policy, limits, counted_bytes, slot_bytes, spare)

        max_blocks, max_slots = sizes_within(spare)
        if self.tower:  # If only this second try fails, the tower is the cause.
            spare = max(0, spare - self.tower.needed_memory(limits))
            with self.tower.naming_cure(limits):
                max_blocks, max_slots = sizes_within(spare)
        return WorkerReport(
            config.backend.num_threads,
            backend.arithmetic,
            backend.overlaps,
            block_bytes,
            max_blocks,
            self.checkpoint.identity,
            self.adapts_embedding,
            slot_bytes,
            max_slots,
            backend.block_bytes and -(-state_bytes(backend) // backend.block_bytes),
            self.tower is not None,
            tunings,
        )

    def _tune(self, limits: StepLimits) -> tuple[Tuning, ...]:
        models = [(self.backend, limits)]
        if isinstance(self.drafts, _Draft):
            models.append((self.drafts.backend, self.drafts.limits(limits)))
        if self.tower:
            models.append((self.tower.backend, self.tower.limits(limits)))
        return tuple(each.tune(own) for each, own in models if isinstance(each, Tunable))

    def start(self, limits: StepLimits, num_blocks: int, numerics: Numerics) -> Worker:
        """`numerics` are the whole replica's, since this worker takes in the others' outputs."""
        runner = self.backend.start(limits, num_blocks)
        table, speculator, head, draft = _table(limits), None, None, None
        if isinstance(self.drafts, _Draft):
            speculator, draft_runner = self.drafts.start(limits, num_blocks)
            draft = draft_runner, self.drafts.spec
        elif isinstance(self.drafts, DraftHeadConfig):
            if not isinstance(runner, ProgramRunner):
                runner.close()
                raise ConfigError(
                    f"speculative_config: device={self.job.config.device!r} cannot run a draft head"
                )
            head = HeadProposer(
                SampledLauncher(runner),
                table,
                self.spec.inputs,
                self.drafts.max_drafts,
                self.backend.overlaps,
            )
            speculator = Speculator(head, self.drafts.max_drafts)
        elif self.drafts:
            speculator = Speculator(NgramProposer(self.drafts.sizes), self.drafts.max_drafts)
        tower = self.tower.start(limits) if self.tower else None
        runners, job = [runner, tower.runner] if tower else [runner], self.job
        return Worker(
            runner,
            table,
            self.spec.inputs,
            self.yields,
            overlaps=self.backend.overlaps,
            speculator=speculator,
            draft_head=head,
            connector=self._connect(runner, limits, num_blocks, numerics),
            thread_pools=thread_pools(
                self.backend,
                self.drafts.backend if isinstance(self.drafts, _Draft) else None,
                self.tower.backend if self.tower else None,
            ),
            media=MediaEmbeddings(tower) if tower else None,
            live=LiveWorker(job.config, job.shard, self.checkpoint, self.spec, runners, draft),
            speech=speech_of(self.spec),
        )

    def _connect(
        self, runner: Runner, limits: StepLimits, num_blocks: int, numerics: Numerics
    ) -> WorkerConnector | None:
        transfer, shard, size = self.job.config.transfer, self.job.shard, self.backend.block_bytes
        if transfer is None:
            return None
        from tokenmill.connectors.registry import make_connector

        blocks: Blocks = runner
        if parts := limits.blocks_per_state:
            blocks = both = BlocksAndStates(
                runner, num_blocks, size, state_bytes(self.backend), parts
            )
            size = both.block_bytes
        namespace = numerics.cache_key(self.checkpoint.digest(), shard.stage, shard.rank, size)
        return make_connector(transfer).worker_side(blocks, size, namespace)


def load_worker(
    job: WorkerJob, group: Group, checkpoint: Checkpoint, spec: ModelSpec
) -> LoadedWorker:
    config, shard = job.config, job.shard
    check_inputs(checkpoint.name, spec.inputs)
    cached = _with_weight_cache(config, checkpoint, spec, shard)
    backend, ops = _load(cached, shard, checkpoint.name, spec, group)
    if (mode := config.backend.logprobs_mode) != "raw_logprobs" and not isinstance(backend, Scorer):
        raise ConfigError(f"the plug-in for device={config.device!r} lacks logprobs_mode={mode!r}")
    yields: Yield = "tokens" if spec.task == "generate" else "vectors"
    if spec.pooling and spec.pooling.per_token:
        yields = "token_vectors"
    speculation = config.speculation if shard.drafts else None
    drafts = (
        _load_draft(config, speculation)
        if isinstance(speculation, DraftModelConfig)
        else speculation
    )
    return LoadedWorker(
        job,
        checkpoint,
        backend,
        spec,
        yields if shard.is_last_stage else "hidden",
        drafts,
        isinstance(ops, EmbeddingDeltas),
        _load_tower(cached, checkpoint, spec.tower) if spec.tower and not shard.stage else None,
    )


def _load_tower(text: WorkerConfig, checkpoint: Checkpoint, tower: Tower) -> LoadedTower:
    """It is never split, runs eagerly, and keeps 8 bits at least."""
    name, cache = checkpoint.name, text.backend.weight_cache
    if cache is not None:
        variant = f"{cache.place.variant} tower {checkpoint.media.projector or ''}"
        digest = checkpoint.projector.digest if checkpoint.projector else cache.digest
        place = dataclasses.replace(cache.place, variant=variant)
        cache = dataclasses.replace(cache, place=place, digest=digest)
    dtype = text.backend.dtype
    if dtype == "float16" and tower.overflows_float16:
        logger.info("The vision tower can overflow in float16, so it has dtype='auto'")
        dtype = "auto"
    settings = dataclasses.replace(
        text.backend,
        dtype=dtype,
        memory_utilization=1.0,
        quantization=text.backend.quantization and "int8",
        adapters=AdapterLimits(),
        compilation=CompilationConfig(),
        enforce_eager=True,
        kv_cache_dtype="auto",
        weight_cache=cache,
    )
    platform = find_platform(text.device, text.backend_name)
    free = platform.free_memory(settings)
    check_weights_fit(name, list(tower.tensors()), settings, policy_of(platform), free)
    config = dataclasses.replace(text, backend=settings)
    backend, _ = _build(config, name, tower.build, Alone())
    return LoadedTower(tower, backend, functools.partial(platform.free_memory, settings))


def _load_draft(target: WorkerConfig, draft: DraftModelConfig) -> _Draft:
    """It is never split, and has no adapters."""
    load_format, options = target.source.load_format, target.source.draft_options
    impl = target.source.draft_impl
    checkpoint = open_supported(draft.model, draft.revision, load_format, options, impl)
    spec = describe_model(checkpoint, "generate", impl)
    own = dataclasses.replace(
        target.backend,
        quantization=draft.quantization,
        adapters=AdapterLimits(),
        logprobs_mode="raw_logprobs",
    )
    source = ModelSource(draft.model, draft.revision, load_format, "generate", options)
    config = dataclasses.replace(target, source=source, backend=own, cpu_offload_bytes=0)
    config = _with_weight_cache(config, checkpoint, spec, Shard())
    backend, _ = _load(config, Shard(), checkpoint.name, spec, Alone())
    return _Draft(backend, spec, draft.max_drafts)


def verifying_weight_cache(config: WorkerConfig) -> AbstractContextManager[None]:
    """Put this around opening a whole model and loading it, so that the two overlap."""
    if config.weight_cache is None:
        return nullcontext()
    from tokenmill.backends.cpu.backend import choose_instruction_set
    from tokenmill.backends.cpu.weight_cache import verifying_ahead

    place = _cache_place(config.weight_cache, config, Shard())
    return verifying_ahead(place, config.backend, choose_instruction_set())


def _with_weight_cache(
    config: WorkerConfig, checkpoint: Checkpoint, spec: ModelSpec, shard: Shard
) -> WorkerConfig:
    if config.weight_cache is None:
        return config
    place = _cache_place(config.weight_cache, config, shard)
    digest = checkpoint.digest if spec.task == "generate" else digest_with_modules(checkpoint)
    cache = WeightCacheConfig(place, digest, family_files(checkpoint))
    backend = dataclasses.replace(config.backend, weight_cache=cache)
    return dataclasses.replace(config, backend=backend)


def _cache_place(folder: str, config: WorkerConfig, shard: Shard) -> WeightCachePlace:
    source, head = config.source, config.speculation
    # Unlike pathlib's, these do not raise for a name that cannot be a path.
    path = os.path.abspath(os.path.expanduser(source.model))  # noqa: PTH100, PTH111
    model = path if os.path.exists(path) else source.model  # noqa: PTH110
    is_dummy = source.load_format == "dummy"
    variant = source.revision, is_dummy, source.runner, source.options.overrides, shard
    with_head = f" {head.method} {head.model}" if isinstance(head, DraftHeadConfig) else ""
    return WeightCachePlace(folder, model, repr(variant) + with_head)


def _load(
    config: WorkerConfig, shard: Shard, name: str, spec: ModelSpec, group: Group
) -> tuple[Backend, object]:
    """Returns the backend, and the `Ops` with which it built the model."""
    platform, settings = find_platform(config.device, config.backend_name), config.backend
    tensors, policy, offload = list(spec.tensors(shard)), policy_of(platform), Offload()
    if policy.offloads_experts:
        offload = plan_offload(config.cpu_offload_bytes, spec.mixtures(shard), settings, policy)
        settings = dataclasses.replace(settings, offloaded_routers=offload.routers)
    on_device = [tensor for tensor in tensors if tensor.name not in offload.tensors]
    free = platform.free_memory(settings)
    check_weights_fit(name, on_device, settings, policy, free, offload.movable)
    if settings.quantization and any(
        not isinstance(tensor.format, str) or kept_format(tensor, settings.quantization)
        for tensor in tensors
    ):
        logger.warning(
            "quantization=%r has no effect on the weights that this checkpoint has already "
            "quantized; to apply it, load the 16-bit model",
            settings.quantization,
        )

    def build(ops: Ops[T], /) -> Model[T]:
        return spec.build(ops, shard)

    return _build(dataclasses.replace(config, backend=settings), name, build, group)


def _build(
    config: WorkerConfig, name: str, model: ModelBuilder, group: Group
) -> tuple[Backend, object]:
    used: object = None

    def build(ops: Ops[T], /) -> Model[T]:
        nonlocal used
        used = ops
        try:
            return model(ops)
        except AttributeError as error:
            if error.obj is not ops:
                raise
            raise ConfigError(
                f"{name} needs the op {error.name}, which device={config.device!r} lacks"
            ) from None

    backend = find_platform(config.device, config.backend_name).load(config.backend, build, group)
    return backend, used


def _unscaled_bytes(backend: Backend) -> int:
    """A cache of one size holds the same tokens in any 16-bit type, and twice as many in 8 bits."""
    return backend.block_bytes - (backend.scale_bytes if isinstance(backend, ScaledCache) else 0)


def _table(limits: StepLimits) -> RequestTable:
    return RequestTable(limits.num_groups, limits.max_num_seqs, limits.table_width)
