"""From options and a checkpoint to a running engine."""

import dataclasses
import importlib.util
import logging
from collections.abc import Mapping
from typing import assert_never

from tokenmill.backends.backend import Backend
from tokenmill.backends.ops import T
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.config.args import Dtype, EngineArgs
from tokenmill.config.sections import (
    BLOCK_SIZE,
    BackendConfig,
    EngineConfig,
    ModelConfig,
    SchedulerConfig,
    StepLimits,
)
from tokenmill.engine.core import Engine
from tokenmill.config.machine import Machine
from tokenmill.errors import ConfigError
from tokenmill.models.decoder import Decoder, DecoderSpec
from tokenmill.models.registry import describe_model
from tokenmill.worker.table import RequestTable
from tokenmill.worker.worker import Worker

logger = logging.getLogger(__name__)

_MIN_LOGIT_ROWS = 256
"""Lets a prompt be scored in large chunks even when few sequences may run."""
_DTYPE_ALIASES: Mapping[Dtype, Dtype] = {"half": "float16", "float": "float32"}


def start_engine(args: EngineArgs, checkpoint: Checkpoint) -> Engine:
    spec = describe_model(checkpoint)
    asked = args.max_model_len
    max_model_len = spec.context_length if asked is None or asked == -1 else asked
    if max_model_len > spec.context_length:
        raise ConfigError(
            f"max_model_len is {max_model_len}, but {checkpoint.name} "
            f"holds at most {spec.context_length} tokens"
        )
    model = ModelConfig(checkpoint.name, spec.vocab_size, max_model_len)
    config = BackendConfig(
        dtype=_DTYPE_ALIASES.get(args.dtype, args.dtype),
        quantization=args.quantization,
        num_threads=args.num_threads or Machine().num_threads(),
    )
    match args.backend:
        case "cpu":
            from tokenmill.backends.cpu.backend import CpuBackend

            return _start(CpuBackend(config), args, spec, model, config)
        case "torch":
            if importlib.util.find_spec("torch") is None:
                raise ConfigError("backend='torch' needs PyTorch: pip install 'tokenmill[torch]'")
            from tokenmill.backends.torch.backend import TorchBackend

            return _start(TorchBackend(config), args, spec, model, config)
        case _:
            assert_never(args.backend)


def _start(
    backend: Backend[T],
    args: EngineArgs,
    spec: DecoderSpec,
    model: ModelConfig,
    config: BackendConfig,
) -> Engine:
    decoder = Decoder(backend.ops, spec)
    limits = StepLimits(
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
        max_logit_rows=min(max(args.max_num_seqs, _MIN_LOGIT_ROWS), args.max_num_batched_tokens),
    )
    block_bytes = backend.block_bytes(decoder.attention_specs)
    blocks_per_request = -(-model.max_model_len // BLOCK_SIZE)
    num_blocks = _count_blocks(args, block_bytes, args.max_num_seqs * blocks_per_request)
    scheduler = SchedulerConfig(
        limits, num_blocks, args.enable_prefix_caching, args.scheduling_policy
    )
    if args.max_model_len == -1 and scheduler.max_request_len < model.max_model_len:
        model = dataclasses.replace(model, max_model_len=scheduler.max_request_len)
    runner = backend.start(decoder, limits, num_blocks)
    logger.info(
        "Loaded %s: %s, %d threads, a KV cache of %s tokens (%.2f GiB)",
        model.name,
        backend.arithmetic,
        config.num_threads,
        f"{num_blocks * BLOCK_SIZE:,}",
        num_blocks * block_bytes / 2**30,
    )
    if scheduler.max_request_len < model.max_model_len:
        logger.warning(
            "The KV cache holds requests of up to %d tokens, fewer than max_model_len (%d)",
            scheduler.max_request_len,
            model.max_model_len,
        )
    table = RequestTable(args.max_num_seqs, min(blocks_per_request, num_blocks))
    return Engine(EngineConfig(model, config, scheduler, backend.arithmetic), Worker(runner, table))


def _count_blocks(args: EngineArgs, block_bytes: int, enough_for_all: int) -> int:
    available = Machine().available_memory()
    asked = args.kv_cache_memory_bytes
    if asked is None:
        if available < 2 * block_bytes:
            raise ConfigError("no memory is left for the KV cache; try quantization='int8'")
        # Room beyond what the running requests can fill still serves the prefix cache.
        return min(available // 2 // block_bytes, max(enough_for_all, 2**30 // block_bytes))
    if asked < block_bytes:
        raise ConfigError(f"kv_cache_memory_bytes is {asked}, but one block takes {block_bytes}")
    if asked > available:
        raise ConfigError(
            f"kv_cache_memory_bytes is {asked}, but only {available} bytes of memory are available"
        )
    return asked // block_bytes
