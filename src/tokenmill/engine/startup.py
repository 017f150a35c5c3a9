"""From options and a checkpoint to a running engine."""

import contextlib
import logging
from collections.abc import Sequence

from tokenmill.backends.group import Alone
from tokenmill.backends.platforms import find_platform
from tokenmill.checkpoints import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.compilation import read_compilation
from tokenmill.config.machine import Machine
from tokenmill.config.sections import (
    BLOCK_SIZE,
    AdapterLimits,
    EngineConfig,
    ModelConfig,
    SchedulerConfig,
    Shard,
    StepLimits,
)
from tokenmill.config.speculation import DraftModelConfig, read_speculation
from tokenmill.config.transfer import read_transfer
from tokenmill.connectors.interface import SchedulerConnector
from tokenmill.engine.core import EngineCore
from tokenmill.engine.interface import Engine
from tokenmill.errors import ConfigError
from tokenmill.executor.inline import InlineWorkers
from tokenmill.executor.interface import LoadedWorkers
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.models.spec import ModelSpec
from tokenmill.worker.loading import WorkerJob, WorkerReport, load_worker
from tokenmill.worker.memory import is_on_cpu

logger = logging.getLogger(__name__)

_MIN_LOGIT_ROWS = 256
"""Lets a prompt be scored in large chunks even when few sequences may run."""


def start_engine(args: EngineArgs, checkpoint: Checkpoint) -> Engine:
    """Every option is checked before a weight is read, so that a mistake is quick to show."""
    spec = describe_model(checkpoint, args.runner)
    spec.check_split(args.pipeline_parallel_size, args.tensor_parallel_size)
    read_compilation(args.compilation_config)
    _check_speculation(args, checkpoint, spec)
    limits = _step_limits(args, checkpoint, spec)
    connectors = [_connect(args, spec) for _ in range(args.data_parallel_size)]

    replicas = _launch(args, checkpoint, spec)
    with contextlib.ExitStack() as on_failure:
        for workers in replicas:
            on_failure.callback(workers.close)
        reports = [report for workers in replicas for report in workers.measure(limits)]
        config = _resolve(args, checkpoint, spec, limits, reports)
        engines = []
        for workers, connector in zip(replicas, connectors, strict=True):
            executor = workers.start(limits, config.scheduler.num_blocks)
            on_failure.callback(executor.close)
            engines.append(EngineCore(config, executor, connector))
        on_failure.pop_all()
    _announce(config, reports)
    if len(engines) == 1:
        return engines[0]
    from tokenmill.engine.replicas import Replicas

    return Replicas(engines)


def _step_limits(args: EngineArgs, checkpoint: Checkpoint, spec: ModelSpec) -> StepLimits:
    asked = args.max_model_len
    max_model_len = spec.context_length if asked is None or asked == -1 else asked
    if max_model_len > spec.context_length:
        raise ConfigError(
            f"max_model_len is {max_model_len}, but {checkpoint.name} "
            f"holds at most {spec.context_length} tokens"
        )
    tokens = args.max_num_batched_tokens or (512 if is_on_cpu(args) else 4096)
    if spec.cache_rules.whole_prompts:
        tokens = max(tokens, max_model_len)
    return StepLimits(
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=tokens,
        max_logit_rows=min(max(args.max_num_seqs, _MIN_LOGIT_ROWS), tokens),
        max_model_len=max_model_len,
        num_groups=len(spec.cache_rules.windows),
    )


def _check_speculation(args: EngineArgs, target: Checkpoint, spec: ModelSpec) -> None:
    speculation = read_speculation(args.speculative_config)
    if speculation and spec.task != "generate":
        raise ConfigError(f"speculative_config needs a model that generates; {target.name} pools")
    if not isinstance(speculation, DraftModelConfig):
        return
    draft = open_supported(speculation.model, speculation.revision, args.load_format)
    try:
        size = describe_model(draft, "generate").vocab_size
    except ConfigError as error:
        raise ConfigError(
            f"speculative_config: the draft model {draft.name} cannot generate"
        ) from error
    # Added tokens may differ: a base model lacks the chat markers of its tuned kin.
    ours, theirs = (c.text.tokenizer.get_vocab(with_added_tokens=False) for c in (target, draft))
    if size != spec.vocab_size or ours != theirs:
        sizes = f"{size} tokens against {spec.vocab_size}"
        raise ConfigError(
            f"speculative_config: the draft model {draft.name} has another vocabulary than "
            f"{target.name} ({sizes if size != spec.vocab_size else 'the tokenizers differ'})"
        )


def _connect(args: EngineArgs, spec: ModelSpec) -> SchedulerConnector | None:
    if args.kv_transfer_config is None:
        return None
    from tokenmill.connectors.registry import make_connector

    if not args.enable_prefix_caching:
        raise ConfigError("kv_transfer_config needs enable_prefix_caching, which it loads into")
    if spec.cache_rules.whole_prompts:
        raise ConfigError("kv_transfer_config has nothing to move: this model reuses no KV cache")
    return make_connector(read_transfer(args.kv_transfer_config)).scheduler_side()


def _launch(args: EngineArgs, checkpoint: Checkpoint, spec: ModelSpec) -> Sequence[LoadedWorkers]:
    sizes = args.data_parallel_size, args.pipeline_parallel_size, args.tensor_parallel_size
    if max(sizes) == 1 and args.distributed_executor_backend is None:
        job = WorkerJob(args, Shard(), args.num_threads or Machine().num_threads())
        return [InlineWorkers(load_worker(job, Alone(), checkpoint, spec))]
    from tokenmill.executor.launch import launch_workers

    return launch_workers(args, find_platform(args.device, args.backend))


def _resolve(
    args: EngineArgs,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    limits: StepLimits,
    reports: Sequence[WorkerReport],
) -> EngineConfig:
    adapters = AdapterLimits.of(args)
    wants_overlap = reports[0].overlaps if args.async_scheduling is None else args.async_scheduling
    scheduler = SchedulerConfig(
        limits,
        min(report.max_blocks for report in reports),
        args.enable_prefix_caching,
        args.scheduling_policy,
        rules=spec.cache_rules,
        pools=spec.task != "generate",
        num_adapter_slots=adapters.num_slots,
        num_stages=args.pipeline_parallel_size,
        num_workers=args.pipeline_parallel_size * args.tensor_parallel_size,
        # A pipeline has several plans in flight anyway, and drafts come with a step's result.
        runs_ahead=wants_overlap
        and args.pipeline_parallel_size == 1
        and not args.speculative_config,
    )
    length = limits.max_model_len
    if args.max_model_len == -1:
        length = min(length, scheduler.max_request_len)
    model = ModelConfig(
        checkpoint.name, spec.vocab_size, length, spec.task, spec.pooling, spec.linear_modules
    )
    arithmetic = "; ".join(dict.fromkeys(report.arithmetic for report in reports))
    if args.tensor_parallel_size > 1:
        arithmetic += f"; summed over {args.tensor_parallel_size} ranks"
    return EngineConfig(model, scheduler, adapters, arithmetic)


def _announce(config: EngineConfig, reports: Sequence[WorkerReport]) -> None:
    model, scheduler = config.model, config.scheduler
    logger.info(
        "Loaded %s: %s, %s%d threads, a KV cache of %s tokens (%.2f GiB)",
        model.name,
        config.arithmetic,
        f"{len(reports)} workers of " if len(reports) > 1 else "",
        reports[0].num_threads,
        f"{scheduler.num_blocks // scheduler.limits.num_groups * BLOCK_SIZE:,}",
        scheduler.num_blocks * sum(report.block_bytes for report in reports) / 2**30,
    )
    if scheduler.max_request_len < model.max_model_len:
        logger.warning(
            "The KV cache holds requests of up to %d tokens, fewer than max_model_len (%d)",
            scheduler.max_request_len,
            model.max_model_len,
        )
