"""How much of the memory budget a model takes. Its cache gets a fixed size, so that this holds."""

from dataclasses import dataclass, replace

from tokenmill.checkpoints.outline import Outline
from tokenmill.config.args import EngineArgs
from tokenmill.config.speculation import DraftModelConfig
from tokenmill.engine.footprint import PROCESS_BYTES, Footprint, OutlinedModel, estimate_memory
from tokenmill.engine.options import checkpoint_options
from tokenmill.errors import ConfigError
from tokenmill.frontend.defaults import with_chat_template
from tokenmill.models.registry import open_supported
from tokenmill.models.spec import speech_of
from tokenmill.server.apis.common.listing import ModelFacts
from tokenmill.worker.memory import in_words

_CACHE_TOKENS = 32768
_POOLING_CACHE_TOKENS = 8192
"""A pooled text leaves the cache as soon as it has been read."""
_STATE_SLOTS = 16
_UNKNOWN_CACHE_BYTES = 2**30
"""For a model whose definition does not tell the size of a block before it is built."""


@dataclass(frozen=True)
class Needs:
    """Of all its workers together. Sizes are in bytes."""

    args: EngineArgs
    fixed: int
    """The weights and the processes."""
    cache: int
    """What it would like."""
    asked_cache: int
    """For one request of `max_model_len`, if that is given."""

    @property
    def num_workers(self) -> int:
        return self.args.num_workers

    def within(self, room: int) -> tuple[EngineArgs, int]:
        """The options to load it with, and the memory that it then takes at most.

        A cache whose size was left to us takes no more than half of what the weights leave.
        """
        args, spare = self.args, room - self.fixed
        if args.kv_cache_memory_bytes is not None:
            cache = args.kv_cache_memory_bytes * self.num_workers
        else:
            cache = max(min(self.cache, spare // 2), min(self.asked_cache, spare))
        if not self.num_workers <= cache <= spare:
            raise ConfigError(
                f"it needs {in_words(self.fixed + max(cache, 0))} or more, but "
                f"--memory-budget-bytes leaves {in_words(room)} beside the pinned models"
            )
        sized = replace(
            args,
            kv_cache_memory_bytes=cache // self.num_workers,
            max_model_len=args.max_model_len or -1,
        )
        return sized, self.fixed + cache


def outline_facts(args: EngineArgs) -> ModelFacts:
    """From the config. It downloads no weights."""
    return _facts(args, OutlinedModel.open(args))


def fetch_and_measure(args: EngineArgs) -> tuple[ModelFacts, Needs]:
    """Downloads and checks the files, so that most loads that would fail unload nothing."""
    files = checkpoint_options(args)
    checkpoint = open_supported(args.model, args.revision, args.load_format, files, args.model_impl)
    checkpoint = replace(checkpoint, text=with_chat_template(checkpoint.text, args.chat_template))
    model = OutlinedModel.of(Outline(checkpoint), args)
    parts = [model.footprint(args)]
    if isinstance(draft := parts[0].options.worker.speculation, DraftModelConfig):
        own = EngineArgs(
            draft.model,
            revision=draft.revision,
            quantization=draft.quantization,
            device=args.device,
            download_dir=args.download_dir,
            hf_token=args.hf_token,
        )
        parts.append(estimate_memory(own))
    least = _POOLING_CACHE_TOKENS if model.spec.pooling else _CACHE_TOKENS
    tokens = max(least, min(parts[0].max_model_len, _CACHE_TOKENS))
    replicas, asked = args.data_parallel_size, max(args.max_model_len or 0, 0)
    needs = Needs(
        args,
        replicas * sum(part.weights for part in parts) + args.num_workers * PROCESS_BYTES,
        replicas * sum(_cache_bytes(part, tokens) for part in parts),
        replicas * sum(_cache_bytes(part, asked) for part in parts if asked),
    )
    return _facts(args, model), needs


def _facts(args: EngineArgs, model: OutlinedModel) -> ModelFacts:
    asked = args.max_model_len or -1
    length = asked if asked > 0 else model.spec.context_length
    spec, checkpoint = model.spec, model.outline.checkpoint
    takes_images = bool(spec.tower and spec.tower.images)
    tensors = *model.tensors, *model.tower_tensors
    return ModelFacts.of(
        checkpoint,
        tensors,
        spec.task,
        length,
        takes_images=takes_images,
        takes_speech=bool(speech_of(spec)),
    )


def _cache_bytes(footprint: Footprint, tokens: int) -> int:
    if footprint.state_bytes:  # The engine gives half to the blocks, and half to the states.
        return 2 * max(footprint.cache_bytes(tokens), _STATE_SLOTS * footprint.state_bytes)
    return footprint.cache_bytes(tokens) or _UNKNOWN_CACHE_BYTES
