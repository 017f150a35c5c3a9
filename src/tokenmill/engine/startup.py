"""From options and a checkpoint to a running engine."""

import contextlib
import dataclasses
import gc
import logging
import math
from collections.abc import Sequence

from tokenmill.backends.backend import policy_of
from tokenmill.backends.group import Alone
from tokenmill.backends.platforms import find_platform
from tokenmill.checkpoints import Checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.config.checkpoint import MediaOptions
from tokenmill.config.images import media_domains, media_folder
from tokenmill.config.machine import Machine
from tokenmill.config.numerics import Numerics
from tokenmill.config.pooler import read_pooler
from tokenmill.config.sections import (
    BLOCK_SIZE,
    EngineConfig,
    ModelConfig,
    SchedulerConfig,
    Shard,
    StepLimits,
    WorkerConfig,
)
from tokenmill.config.speculation import DraftHeadConfig, DraftModelConfig, read_speculation
from tokenmill.connectors.interface import SchedulerConnector
from tokenmill.engine.core import EngineCore
from tokenmill.engine.interface import Engine
from tokenmill.engine.options import (
    Options,
    check_stored_quantization,
    model_source,
    resolve_options,
    runs_towers,
    with_media_of,
    worker_config,
)
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.executor.inline import InlineWorkers
from tokenmill.executor.interface import LoadedWorkers, WorkerProcesses
from tokenmill.models.drafting import with_draft_head
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.models.spec import ModelSpec, speech_of, ties_head
from tokenmill.worker.loading import WorkerJob, WorkerReport, load_worker, verifying_weight_cache

logger = logging.getLogger(__name__)

_BLOCKS_PER_STATE = 256
"""If no worker has both a KV cache and recurrent state, so that no size is given."""
_LARGE_IMAGE_TOKENS = 4096
"""A CPU core takes minutes to encode so many, and over ten times as long for four times more."""


def head_start(args: EngineArgs) -> contextlib.AbstractContextManager[None]:
    """Begins the work that needs no checkpoint. Open that, and `start_model`, within the block."""
    if args.weight_cache is None or args.has_worker_processes:
        return contextlib.nullcontext()
    num_threads = args.num_threads or Machine().num_threads()
    return verifying_weight_cache(worker_config(args).placed(num_threads))


def start_engine(args: EngineArgs, checkpoint: Checkpoint) -> Engine:
    return start_model(args, checkpoint)[0]


def start_model(args: EngineArgs, checkpoint: Checkpoint) -> tuple[Engine, ModelSpec]:
    """The engine, and the model as it runs, which may be without its tower.

    Options are checked before the weights load, except against a device and its memory.
    """
    spec = describe_model(checkpoint, args.runner, args.model_impl, read_pooler(args.pooler_config))
    if spec.tower and spec.tower.images and not runs_towers(args):
        logger.warning("%s takes only text here: this device runs no vision tower", checkpoint.name)
        return _start_without_tower(args, checkpoint)
    if spec.tower and spec.tower.images:  # The frontend reads these only after the weights.
        media_domains(args.allowed_media_domains)
        media_folder(args.allowed_local_media_path)
    options, whole, spec = resolve_model(args, checkpoint, spec)
    try:
        return _launch(options, whole, spec), spec
    except (CheckpointError, ConfigError) as error:
        if not (spec.tower and spec.tower.is_optional) or _asks_for_images(args):
            raise
        cause = str(error)
    gc.collect()  # The second try needs the memory of the first.
    started = _start_without_tower(args, checkpoint)
    logger.warning(
        "%s takes only text, as it did not start with its vision tower. language_model_only=True "
        "spares that try, which ended with: %s",
        checkpoint.name,
        cause,
    )
    return started


def resolve_model(
    args: EngineArgs, checkpoint: Checkpoint, spec: ModelSpec
) -> tuple[Options, Checkpoint, ModelSpec]:
    """The options, and the model with any draft head."""
    args = check_stored_quantization(args, checkpoint)
    speculation = read_speculation(args.speculative_config)
    whole, spec = with_draft_head(checkpoint, spec, speculation, model_source(args))
    options = resolve_options(with_media_of(whole, args), whole.name, spec)
    _check_draft_model(options.worker, whole, spec)
    return options, whole, spec


def _asks_for_images(args: EngineArgs) -> bool:
    places = args.allowed_media_domains, args.allowed_local_media_path
    return any((args.mmproj, args.mm_processor_kwargs, args.limit_mm_per_prompt, *places))


def _start_without_tower(args: EngineArgs, checkpoint: Checkpoint) -> tuple[Engine, ModelSpec]:
    checkpoint = dataclasses.replace(checkpoint, media=MediaOptions(is_enabled=False))
    return start_model(dataclasses.replace(args, language_model_only=True), checkpoint)


def _launch(options: Options, checkpoint: Checkpoint, spec: ModelSpec) -> Engine:
    parallel = options.parallel
    connectors = [_connect(options.worker) for _ in range(parallel.num_replicas)]

    logger.info("Loading %s", checkpoint.name)
    processes = launch_processes(options)
    replicas: Sequence[LoadedWorkers] = processes or [load_inline(options, checkpoint, spec)]
    with contextlib.ExitStack() as on_failure:
        for workers in replicas:
            on_failure.callback(workers.close)
        by_replica = [workers.measure(options.limits) for workers in replicas]
        reports = [report for its_reports in by_replica for report in its_reports]
        first_stages = (r for each in by_replica for r in each[: parallel.num_ranks])
        if spec.tower and not all(report.has_tower for report in first_stages):
            raise CheckpointError(
                f"a worker cannot read the tower of {checkpoint.name}, and its log says why. Give "
                "every host the same files, or set language_model_only=True."
            )
        config = _engine_config(options, checkpoint.name, spec, reports)
        engines = []
        for workers, connector, its_reports in zip(replicas, connectors, by_replica, strict=True):
            engines.append(_start(options, config, workers, its_reports, connector))
            on_failure.callback(engines[-1].close)
        on_failure.pop_all()
    _announce(config, reports, spec)
    if config.is_on_cpu:
        _warn_of_large_images(options, spec)
    if len(engines) == 1:
        return engines[0]
    from tokenmill.engine.journal import Journal
    from tokenmill.engine.replicas import Replicas

    journal = Journal()

    def restart(workers: LoadedWorkers) -> Engine:
        its_reports = workers.measure(options.limits)
        strangers = {report.weights for report in its_reports} - {r.weights for r in reports}
        if strangers and not journal.has_checkpoint:
            raise CheckpointError(f"the files of {checkpoint.name} have changed since start-up")
        return _start(options, config, workers, its_reports, _connect(options.worker))

    return Replicas(list(zip(processes, engines, strict=True)), restart, options.faults, journal)


def _start(
    options: Options,
    config: EngineConfig,
    workers: LoadedWorkers,
    reports: Sequence[WorkerReport],
    connector: SchedulerConnector | None,
) -> Engine:
    numerics = _numerics(options, reports)
    executor = workers.start(config.scheduler.limits, config.scheduler.num_blocks, numerics)
    return EngineCore(config, executor, connector)


def _check_draft_model(config: WorkerConfig, target: Checkpoint, spec: ModelSpec) -> None:
    if not isinstance(speculation := config.speculation, DraftModelConfig):
        return
    load_format, options = config.source.load_format, config.source.draft_options
    impl = config.source.draft_impl
    draft = open_supported(speculation.model, speculation.revision, load_format, options, impl)
    try:
        size = describe_model(draft, "generate", impl).vocab_size
    except ConfigError as error:
        raise ConfigError(
            f"speculative_config: the draft model {draft.name} cannot generate"
        ) from error
    # Added tokens may differ: a base model lacks the chat markers of its tuned kin.
    ours, theirs = (c.text.tokenizer.get_vocab(with_added_tokens=False) for c in (target, draft))
    if size != spec.vocab_size or (ours and ours != theirs):  # `ours` may have been skipped.
        sizes = f"{size} tokens against {spec.vocab_size}"
        raise ConfigError(
            f"speculative_config: the draft model {draft.name} has another vocabulary than "
            f"{target.name} ({sizes if size != spec.vocab_size else 'the tokenizers differ'})"
        )


def _connect(config: WorkerConfig) -> SchedulerConnector | None:
    if config.transfer is None:
        return None
    from tokenmill.connectors.registry import make_connector

    return make_connector(config.transfer).scheduler_side()


def launch_processes(options: Options) -> Sequence[WorkerProcesses]:
    """Each replica's loaded workers, or none if the only worker belongs in this process."""
    parallel = options.parallel
    if parallel.workers_per_replica * parallel.num_replicas == 1 and not parallel.executor:
        return ()
    from tokenmill.executor.launch import launch_workers

    return launch_workers(options.worker, parallel)


def load_inline(options: Options, checkpoint: Checkpoint, spec: ModelSpec) -> LoadedWorkers:
    config = options.worker.placed(options.parallel.num_threads or Machine().num_threads())
    return InlineWorkers(load_worker(WorkerJob(config, Shard()), Alone(), checkpoint, spec))


def _numerics(options: Options, reports: Sequence[WorkerReport]) -> Numerics:
    return dataclasses.replace(options.numerics, kernels=tuple(r.kernels for r in reports))


def _with_state_slots(
    limits: StepLimits, spec: ModelSpec, reports: Sequence[WorkerReport]
) -> StepLimits:
    """A draft model may need slots though its target does not."""
    counts = [report.max_state_slots for report in reports if report.max_state_slots is not None]
    parts = max(report.blocks_per_state for report in reports) or _BLOCKS_PER_STATE
    return dataclasses.replace(
        limits,
        num_state_slots=min(counts, default=0),
        blocks_per_state=parts if spec.cache_rules.is_recurrent else 0,
    )


def _engine_config(
    options: Options, name: str, spec: ModelSpec, reports: Sequence[WorkerReport]
) -> EngineConfig:
    adapters, asked = options.worker.backend.adapters, options.async_scheduling
    head = options.worker.speculation
    # A second plan hides the way to a worker process. A model that pools loses nothing by it.
    overlaps = reports[0].overlaps or bool(spec.pooling and options.parallel.executor)
    scheduler = SchedulerConfig(
        _with_state_slots(options.limits, spec, reports),
        min(report.max_blocks for report in reports),
        options.enable_prefix_caching,
        options.policy,
        rules=spec.cache_rules,
        pools=spec.task != "generate",
        num_adapter_slots=adapters.num_slots,
        num_stages=options.parallel.num_stages,
        num_workers=options.parallel.workers_per_replica,
        runs_ahead=overlaps if asked is None else asked,
        speculates=head is not None,
        long_prefill_token_threshold=options.long_prefill_token_threshold,
        position_cost=spec.position_cost,
        lookahead=head.max_drafts - 1 if isinstance(head, DraftHeadConfig) else 0,
        media=spec.media_rules,
    )
    length = options.limits.max_model_len
    if options.fits_model_len:
        length = min(length, scheduler.max_request_len)
    if speech := speech_of(spec):
        length -= speech.text_start
    model = ModelConfig(
        name,
        spec.vocab_size,
        length,
        spec.task,
        spec.pooling,
        spec.linear_modules,
        reports[0].adapts_embedding,
        ties_head(spec),
        speech,
    )
    is_host = policy_of(find_platform(options.worker.device, options.worker.backend_name)).is_host
    return EngineConfig(model, scheduler, adapters, _numerics(options, reports), is_host)


def _announce(config: EngineConfig, reports: Sequence[WorkerReport], spec: ModelSpec) -> None:
    model, scheduler = config.model, config.scheduler
    # A window that fits in a block takes next to nothing.
    tables = sum(window is None or window > BLOCK_SIZE for window in scheduler.rules.windows)
    tower = ""
    if spec.tower and spec.tower.images:
        size = sum(math.prod(tensor.shape) for tensor in spec.tower.tensors())
        tower = f"a vision tower of {size / 1e6:,.2f}M parameters, "
    logger.info(
        "Loaded %s: %s, %s%d threads, %sa KV cache of %s tokens (%.2f GiB)",
        model.name,
        # Stored keys hold the encoding's name, which here would read as a quantization.
        str(config.numerics).replace("int16", "16-bit"),
        f"{len(reports)} workers of " if len(reports) > 1 else "",
        reports[0].num_threads,
        tower,
        f"{scheduler.num_blocks // max(1, tables) * BLOCK_SIZE:,}",
        scheduler.num_blocks * sum(report.block_bytes for report in reports) / 2**30,
    )
    if scheduler.rules.is_recurrent:
        slots = scheduler.limits.num_state_slots
        logger.info(
            "Recurrent state has %d slots (%.2f GiB), for up to %d running requests",
            slots,
            slots * sum(report.state_bytes for report in reports) / 2**30,
            scheduler.max_running,
        )
    if scheduler.max_request_len < model.max_model_len:
        logger.warning(
            "The KV cache holds requests of up to %d tokens, fewer than max_model_len (%d)",
            scheduler.max_request_len,
            model.max_model_len,
        )


def _warn_of_large_images(options: Options, spec: ModelSpec) -> None:
    tower = spec.tower
    tokens = min(tower.max_tokens, options.limits.max_model_len) if tower and tower.images else 0
    if tokens > _LARGE_IMAGE_TOKENS:
        logger.warning(
            "An image may take up to %s tokens. On a CPU, encoding one that large takes gigabytes "
            "and can outlast the step timeout, while every other request waits. Set a limit, such "
            """as --mm-processor-kwargs '{"max_pixels": 1048576}'""",
            f"{tokens:,}",
        )
