"""Loads a model on the workers that serving would use, only to have them tune their kernels."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

from tokenmill.backends.platforms import choose_device
from tokenmill.backends.tuning import Tuning
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.locate import prefers_gguf
from tokenmill.config.args import EngineArgs
from tokenmill.config.pooler import read_pooler
from tokenmill.engine.options import checkpoint_options, stored_quantization
from tokenmill.engine.startup import launch_processes, load_inline, resolve_model
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.executor.interface import LoadedWorkers
from tokenmill.models.registry import describe_model, open_supported

logger = logging.getLogger(__name__)


def tune(args: EngineArgs) -> list[Tuning]:
    """One for each model of each worker."""
    if (device := choose_device(args.device, args.backend)) != "cuda":
        why = "no GPU was found" if args.device == "auto" else f"device is {device!r}"
        raise ConfigError(f"only the kernels for NVIDIA GPUs have tiles to tune, but {why}")
    args, checkpoint = _open(args)
    spec = describe_model(checkpoint, args.runner, args.model_impl, read_pooler(args.pooler_config))
    options, checkpoint, spec = resolve_model(args, checkpoint, spec)
    options = dataclasses.replace(options, worker=dataclasses.replace(options.worker, tunes=True))
    random = " with random weights" if args.load_format == "dummy" else ""
    logger.info("Loading %s%s", checkpoint.name, random)
    processes = launch_processes(options)
    replicas: Sequence[LoadedWorkers] = processes or [load_inline(options, checkpoint, spec)]
    with contextlib.ExitStack() as closing:
        for workers in replicas:
            closing.callback(workers.close)
        reports = [report for workers in replicas for report in workers.measure(options.limits)]
    return [tuning for report in reports for tuning in report.tunings]


def _open(args: EngineArgs) -> tuple[EngineArgs, Checkpoint]:
    """With random weights, unless the shapes and formats are known only from the real ones."""

    def opened(args: EngineArgs) -> Checkpoint:
        files = checkpoint_options(args)
        return open_supported(args.model, args.revision, args.load_format, files, args.model_impl)

    if args.load_format == "auto" and not (args.speculative_config or {}).get("model"):
        dummy = dataclasses.replace(args, load_format="dummy")
        with contextlib.suppress(CheckpointError):  # Any other fault shows again below.
            source = (checkpoint := opened(dummy)).source
            if source and not prefers_gguf(source) and not stored_quantization(checkpoint):
                return dummy, checkpoint
    return args, opened(args)
