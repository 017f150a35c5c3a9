"""How much memory a model would take, and what cache it would get, before it is downloaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tokenmill.backends.backend import DevicePolicy, policy_of
from tokenmill.backends.ops import CacheSpec
from tokenmill.backends.platforms import find_platform
from tokenmill.checkpoints import StoredTensor
from tokenmill.checkpoints.outline import Outline, open_outline
from tokenmill.config.args import EngineArgs
from tokenmill.config.sections import BLOCK_SIZE, SchedulerConfig, Shard
from tokenmill.engine.options import Options, checkpoint_options, model_source, resolve_options
from tokenmill.errors import ConfigError
from tokenmill.models.registry import check_supported, describe_model
from tokenmill.models.spec import Measured, ModelSpec, speech_of
from tokenmill.worker.memory import size_caches, weight_bytes

PROCESS_BYTES = 192 << 20
"""What a server holds besides weights and caches: Python, a tokenizer and a step's buffers."""


@dataclass(frozen=True)
class Room:
    """What the cache of an engine that has started would hold."""

    cache_bytes: int
    longest_request: int
    """In tokens, of prompt and reply."""
    num_requests: int
    """How many of that length can run at once."""


@dataclass(frozen=True)
class Footprint:
    """Of one replica, without a draft model. Sizes are in bytes."""

    weights: int
    block_bytes: int
    state_bytes: int
    """The recurrent state of one sequence."""
    policy: DevicePolicy
    options: Options
    scheduler: SchedulerConfig
    """Its number of blocks is not chosen yet."""
    text_start: int = 0
    """The positions that a window of sound takes in each request. Lengths here leave them out."""

    @property
    def max_model_len(self) -> int:
        return self.options.limits.max_model_len - self.text_start

    def cache_bytes(self, num_tokens: int) -> int:
        """For one request of this length."""
        blocks = self.scheduler.most_blocks(self.text_start + num_tokens)
        return blocks * self.block_bytes + self.state_bytes

    def total(self, num_tokens: int) -> int:
        """For a server that has run one request of this length."""
        return PROCESS_BYTES + self.weights + self.cache_bytes(num_tokens)

    def free_memory(self) -> int:
        worker = self.options.worker
        return find_platform(worker.device, worker.backend_name).free_memory(worker.backend)

    def room(self, free: int) -> Room | None:
        """By the engine's own rule for sizing caches. None if it would not start."""
        spare, limits = free - self.weights - PROCESS_BYTES, self.options.limits
        sizes = self.block_bytes, self.state_bytes, max(spare, 0)
        try:
            blocks, slots = size_caches(
                self.options.worker.kv_cache_bytes, self.policy, limits, *sizes
            )
        except ConfigError:
            return None
        limits = replace(limits, num_state_slots=slots or 0)
        scheduler = replace(self.scheduler, limits=limits, num_blocks=blocks)
        longest = min(self.max_model_len, scheduler.max_request_len - self.text_start)
        if longest < 1:
            return None
        each = scheduler.most_blocks(self.text_start + longest)
        return Room(
            blocks * self.block_bytes + (slots or 0) * self.state_bytes,
            longest,
            min(scheduler.max_running, max(1, blocks // each)),
        )


@dataclass(frozen=True)
class OutlinedModel:
    """A model that can run, as far as its config and its files' names and sizes tell."""

    outline: Outline
    spec: ModelSpec
    tensors: Sequence[StoredTensor]
    tower_tensors: Sequence[StoredTensor]

    @classmethod
    def open(cls, args: EngineArgs) -> "OutlinedModel":
        check = partial(check_supported, args.model, args.model_impl)
        return cls.of(
            open_outline(args.model, args.revision, check, checkpoint_options(args)), args
        )

    @classmethod
    def of(cls, outline: Outline, args: EngineArgs) -> "OutlinedModel":
        source = model_source(args)
        spec = describe_model(outline.checkpoint, source.runner, source.model_impl, source.pooler)
        tower = list(spec.tower.tensors()) if spec.tower else []
        return cls(outline, spec, list(spec.tensors(Shard())), tower)

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in (*self.tensors, *self.tower_tensors))

    @property
    def is_quantized(self) -> bool:
        is_compressed = (tensor.nbytes < 2 * math.prod(tensor.shape) for tensor in self.tensors)
        return bool(self.outline.quantized_bytes) or any(is_compressed)

    def footprint(self, args: EngineArgs) -> Footprint:
        if args.quantization == "fp8" and self.is_quantized:  # It only names how they are stored.
            args = replace(args, quantization=None)
        spec, options = self.spec, resolve_options(args, args.model, self.spec)
        worker, backend = options.worker, options.worker.backend
        policy = policy_of(find_platform(worker.device, worker.backend_name))
        if policy.honours(backend.kv_cache_dtype):
            number_bytes = 1 if backend.kv_cache_dtype == "int8" else 2
        else:
            number_bytes = {"auto": policy.auto_weight_bytes, "float32": 4}.get(backend.dtype, 2)
        caches, state = (spec.caches, spec.state_width) if isinstance(spec, Measured) else ((), 0)
        weights = weight_bytes(self.tensors, backend, policy)
        if policy.runs_towers:  # A tower keeps 8 bits at least.
            wider = replace(backend, quantization=backend.quantization and "int8")
            weights += weight_bytes(self.tower_tensors, wider, policy)
        return Footprint(
            self.outline.quantized_bytes or int(weights),
            BLOCK_SIZE * number_bytes * sum(map(_padded_width, caches)),
            4 * state,
            policy,
            options,
            SchedulerConfig(
                options.limits,
                0,
                options.enable_prefix_caching,
                options.policy,
                rules=spec.cache_rules,
                pools=spec.task != "generate",
            ),
            speech.text_start if (speech := speech_of(spec)) else 0,
        )


def _padded_width(cache: CacheSpec) -> int:
    """Kernels round a head up to whole vectors, which published models' heads already are."""
    return replace(cache, head_dim=cache.head_dim + -cache.head_dim % 16).width


def estimate_memory(args: EngineArgs) -> Footprint:
    """Raises `CheckpointError` or `ConfigError` for most of what a start with `args` would."""
    return OutlinedModel.open(args).footprint(args)
