"""Loads one worker's share of a model, and then gives it a cache."""

import dataclasses
import hashlib
from dataclasses import dataclass

from tokenmill.backends.backend import Backend, Runner
from tokenmill.backends.group import Alone, Group
from tokenmill.backends.platforms import find_platform
from tokenmill.checkpoints import Checkpoint
from tokenmill.config.args import Dtype, EngineArgs
from tokenmill.config.compilation import CompilationMode, read_compilation
from tokenmill.config.sections import AdapterLimits, BackendConfig, Shard, StepLimits
from tokenmill.config.speculation import DraftModelConfig, NgramConfig, read_speculation
from tokenmill.config.transfer import read_transfer
from tokenmill.connectors.interface import WorkerConnector
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.models.spec import ModelSpec
from tokenmill.speculation.draft_model import DraftModelProposer
from tokenmill.speculation.ngram import NgramProposer
from tokenmill.speculation.speculator import Speculator
from tokenmill.version import __version__
from tokenmill.worker.memory import check_weights_fit, count_blocks
from tokenmill.worker.table import RequestTable
from tokenmill.worker.worker import Worker, Yield

_DTYPE_ALIASES: dict[Dtype, Dtype] = {"half": "float16", "float": "float32"}


@dataclass(frozen=True)
class WorkerJob:
    """Everything that a process needs to become a worker."""

    args: EngineArgs
    shard: Shard
    num_threads: int
    device_index: int = 0
    num_sharers: int = 1
    """The workers that take their caches from the same memory, this one included."""


@dataclass(frozen=True)
class WorkerReport:
    num_threads: int
    arithmetic: str
    overlaps: bool
    block_bytes: int
    max_blocks: int
    """The most that its memory, or `kv_cache_memory_bytes`, allows."""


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

    def start(self, target: StepLimits, target_blocks: int) -> Speculator:
        limits = self.limits(target)
        num_blocks = max(1, int(target_blocks * self.blocks_per_target_block(target)))
        worker = Worker(self.backend.start(limits, num_blocks), _table(limits))
        proposer = DraftModelProposer(worker, limits, num_blocks, self.spec.cache_rules.long_after)
        return Speculator(proposer, self.max_drafts)


@dataclass(frozen=True)
class LoadedWorker:
    job: WorkerJob
    checkpoint: Checkpoint
    backend: Backend
    yields: Yield
    drafts: _Draft | NgramConfig | None

    def measure(self, limits: StepLimits) -> WorkerReport:
        job, backend, drafts = self.job, self.backend, self.drafts
        block_bytes, spare = backend.block_bytes, backend.spare_memory(limits)
        if isinstance(drafts, _Draft):
            block_bytes += int(drafts.backend.block_bytes * drafts.blocks_per_target_block(limits))
            spare = min(spare, drafts.backend.spare_memory(drafts.limits(limits)))
        max_blocks = count_blocks(job.args, limits, block_bytes, spare // job.num_sharers)
        return WorkerReport(
            job.num_threads, backend.arithmetic, backend.overlaps, block_bytes, max_blocks
        )

    def start(self, limits: StepLimits, num_blocks: int, crew: tuple[str, ...] = ()) -> Worker:
        """`crew` has the arithmetic of the replica's workers, whose outputs this one takes in."""
        runner = self.backend.start(limits, num_blocks)
        speculator = None
        if isinstance(self.drafts, _Draft):
            speculator = self.drafts.start(limits, num_blocks)
        elif self.drafts:
            speculator = Speculator(NgramProposer(self.drafts.sizes), self.drafts.max_drafts)
        return Worker(
            runner,
            _table(limits),
            self.yields,
            overlaps=self.backend.overlaps,
            speculator=speculator,
            connector=self._connect(runner, crew),
        )

    def _connect(self, runner: Runner, crew: tuple[str, ...]) -> WorkerConnector | None:
        args, backend = self.job.args, self.backend
        if args.kv_transfer_config is None:
            return None
        from tokenmill.connectors.registry import make_connector

        compiled = read_compilation(args.compilation_config).chosen_mode(CompilationMode.NONE)
        deciders = (
            __version__,
            self.checkpoint.digest(),
            (args.load_format, args.dtype, args.quantization, args.deterministic),
            backend.block_bytes,
            0 if args.enforce_eager else int(compiled),
            (self.job.shard, crew or (backend.arithmetic,)),
        )
        namespace = hashlib.sha256(repr(deciders).encode()).digest()
        connector = make_connector(read_transfer(args.kv_transfer_config))
        return connector.worker_side(runner, backend.block_bytes, namespace)


def load_worker(
    job: WorkerJob, group: Group, checkpoint: Checkpoint, spec: ModelSpec
) -> LoadedWorker:
    args, shard = job.args, job.shard
    backend = _load(job, checkpoint.name, spec, group)
    yields: Yield = "tokens" if spec.task == "generate" else "vectors"
    speculation = read_speculation(args.speculative_config)
    if not shard.is_last_stage or shard.rank:
        speculation = None
    drafts = (
        _load_draft(job, speculation) if isinstance(speculation, DraftModelConfig) else speculation
    )
    return LoadedWorker(
        job, checkpoint, backend, yields if shard.is_last_stage else "hidden", drafts
    )


def _load_draft(job: WorkerJob, config: DraftModelConfig) -> _Draft:
    """It is never split, and has no adapters."""
    checkpoint = open_supported(config.model, config.revision, job.args.load_format)
    spec = describe_model(checkpoint, "generate")
    args = dataclasses.replace(job.args, quantization=config.quantization, enable_lora=False)
    whole = dataclasses.replace(job, args=args, shard=Shard(), num_sharers=1)
    return _Draft(_load(whole, checkpoint.name, spec, Alone()), spec, config.max_drafts)


def _load(job: WorkerJob, name: str, spec: ModelSpec, group: Group) -> Backend:
    args = job.args
    config = BackendConfig(
        dtype=_DTYPE_ALIASES.get(args.dtype, args.dtype),
        quantization=args.quantization,
        num_threads=job.num_threads,
        device_index=job.device_index,
        adapters=AdapterLimits.of(args),
        compilation=read_compilation(args.compilation_config),
        enforce_eager=args.enforce_eager,
        deterministic=args.deterministic,
        memory_utilization=args.gpu_memory_utilization,
    )
    platform = find_platform(args.device, args.backend)
    check_weights_fit(name, spec.tensors(job.shard), args, platform.free_memory(config))
    return platform.load(config, lambda ops: spec.build(ops, job.shard), group)


def _table(limits: StepLimits) -> RequestTable:
    return RequestTable(limits.num_groups, limits.max_num_seqs, limits.table_width)
