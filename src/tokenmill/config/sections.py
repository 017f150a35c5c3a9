"""Settings as start-up resolved them. Below `engine/`, these stand in for `EngineArgs`."""

import bisect
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from tokenmill.config.checkpoint import CheckpointOptions, MediaOptions
from tokenmill.config.choices import (
    BackendName,
    Dtype,
    ExecutorName,
    KVCacheDtype,
    LoadFormat,
    LogprobsMode,
    ModelImpl,
    PoolingTask,
    Quantization,
    RunnerName,
    SchedulingPolicy,
)
from tokenmill.config.compilation import CompilationConfig
from tokenmill.config.json import JsonObject
from tokenmill.config.numerics import Numerics
from tokenmill.config.pooler import PoolerConfig
from tokenmill.config.speculation import Speculation
from tokenmill.config.transfer import KVTransferConfig

BLOCK_SIZE = 16
"""Tokens per KV cache block."""


Task = Literal["generate", "embed", "score"]
"""`embed` gives vectors, and `score` class logits. `PoolingConfig.task` says for what."""


@dataclass(frozen=True)
class PairTemplate:
    """A pair goes through the chat template, as messages with the roles `query` and `document`."""

    structured: bool = False
    """Whether a message's content is a list of parts, and not a string."""
    variables: JsonObject = field(default_factory=dict)
    """Such as `add_generation_prompt`."""


@dataclass(frozen=True)
class Labels:
    """A classifier's outputs."""

    names: tuple[str, ...]
    exclusive: bool
    """Whether their probabilities are a softmax, and not a sigmoid each."""
    use_activation: bool
    """Whether a request gets probabilities by default, and not logits."""


@dataclass(frozen=True)
class PoolingConfig:
    """What the frontend does before and after a pooling model, as its files ask."""

    width: int
    normalize: bool = False
    """Scale an embedding to unit length."""
    sigmoid: bool = False
    """Map a score's logit into (0, 1)."""
    lower_case: bool = False
    prompt: str = ""
    """Goes before every text."""
    has_token_types: bool = False
    """Whether `EngineRequest.second_text` may be set."""
    pair_template: PairTemplate | None = None
    """With one, `prompt` is a system message."""
    labels: Labels | None = None
    """None if the model embeds."""
    per_token: bool = False
    """Whether each token of a text gets a result of its own."""
    dimensions: int | None = None
    """What a request keeps of an embedding by default."""

    @property
    def task(self) -> PoolingTask:
        if self.labels is None:
            return "token_embed" if self.per_token else "embed"
        return "token_classify" if self.per_token else "classify"


@dataclass(frozen=True)
class SpeechConfig:
    """A model that transcribes. Each of its sequences begins with one window of sound."""

    num_mels: int
    num_rows: int
    """Of the encoder's output, each of which takes a position."""

    @property
    def num_frames(self) -> int:
        return 2 * self.num_rows

    @property
    def text_start(self) -> int:
        """In a block of its own, so that sequences with the same window share all of that."""
        return self.num_rows + -self.num_rows % BLOCK_SIZE


@dataclass(frozen=True)
class ModelConfig:
    name: str
    vocab_size: int
    max_model_len: int
    task: Task = "generate"
    pooling: PoolingConfig | None = None
    """None exactly when the task is `generate`."""
    linear_modules: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)
    """The (outputs, inputs) of each module that an adapter can change, by Transformers' name."""
    adapts_embedding: bool = field(default=True, repr=False)
    """Whether the device lets an adapter change the token embedding."""
    ties_head: bool = field(default=False, repr=False)
    """Whether the output head is the token embedding."""
    speech: SpeechConfig | None = None
    """With it, `max_model_len` counts only text."""


@dataclass(frozen=True)
class CacheRules:
    """What the scheduler must know of a model's caches."""

    windows: tuple[int | None, ...] = (None,)
    """A request has a block table for each group of layers; this is each group's window."""
    whole_prompts: bool = False
    """A prompt must be one span, and its blocks are of no use afterwards."""
    long_after: int | None = None
    """Longer sequences use LongRoPE's long factors."""
    is_recurrent: bool = False
    """Some layers keep a state, so a request can start only where there is a snapshot of it."""


@dataclass(frozen=True)
class MediaRules:
    """What the scheduler must know of a model's tower."""

    patch_cost: float
    """The time to encode one patch, in that of a text token."""
    cache_tokens: int
    """How many rows of its output the workers keep."""
    whole_tokens: int = 0
    """If an image's tokens see each other, so that no span may end among them: the most of one."""


@dataclass(frozen=True)
class Shard:
    """One worker's share of a model."""

    stage: int = 0
    num_stages: int = 1
    rank: int = 0
    """Within its stage."""
    num_ranks: int = 1
    whole_experts: bool = False
    """Whether a rank holds some of the experts whole, instead of a slice of each."""

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.num_stages - 1

    @property
    def drafts(self) -> bool:
        """Whether it is the worker that proposes draft tokens."""
        return self.is_last_stage and not self.rank


@dataclass(frozen=True)
class AdapterLimits:
    num_slots: int = 0
    """0 without `enable_lora`."""
    max_rank: int = 0


@dataclass(frozen=True)
class WeightCachePlace:
    """What names an entry of the weight cache, apart from the backend's own settings."""

    folder: str
    model: str
    """A hub name or an absolute path."""
    variant: str
    """Tells apart the entries of one model that should not replace each other, such as shards."""


@dataclass(frozen=True)
class WeightCacheConfig:
    place: WeightCachePlace
    digest: Callable[[Path], str]
    """Hashes every file that holds weights, as `Checkpoint.digest` does."""
    family_files: tuple[Path, ...] = ()
    """The source of the model's family, which may be in another package."""


@dataclass(frozen=True)
class BackendConfig:
    dtype: Dtype
    quantization: Quantization | None
    num_threads: int
    device_index: int = 0
    adapters: AdapterLimits = AdapterLimits()
    compilation: CompilationConfig = field(default_factory=CompilationConfig)
    enforce_eager: bool = False
    deterministic: bool = False
    memory_utilization: float = 0.9
    kv_cache_dtype: KVCacheDtype = "auto"
    weight_cache: WeightCacheConfig | None = None
    """Only the native CPU backend is given one."""
    offloaded_routers: frozenset[str] = frozenset()
    """The mixtures that run on the native CPU kernels, by the names of their routers' weights."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """What the text program's `SamplerOutput` holds. A backend that honours it is a `Scorer`."""


@dataclass(frozen=True)
class ModelSource:
    """How a worker in another process opens the model."""

    model: str
    revision: str | None
    load_format: LoadFormat
    runner: RunnerName
    options: CheckpointOptions = field(default_factory=CheckpointOptions)
    model_impl: ModelImpl = "vllm"
    pooler: PoolerConfig = field(default_factory=PoolerConfig)

    @property
    def draft_options(self) -> CheckpointOptions:
        """A draft model comes from the same hub, with its own config and tokenizer and no tower."""
        return CheckpointOptions(self.options.hub, media=MediaOptions(is_enabled=False))

    @property
    def draft_impl(self) -> ModelImpl:
        """A draft model shares the target's backend, which must suit Transformers to use it."""
        return "auto" if self.model_impl == "transformers" else "vllm"


@dataclass(frozen=True)
class WorkerConfig:
    source: ModelSource
    device: str
    """Never `auto`, so that another host does not choose anew."""
    backend_name: BackendName
    backend: BackendConfig
    kv_cache_bytes: int | None
    speculation: Speculation | None
    transfer: KVTransferConfig | None
    weight_cache: str | None = None
    """An absolute path."""
    cpu_offload_bytes: int = 0
    tunes: bool = False
    """Whether a worker tunes its kernels before it reports. Only `tokenmill tune` sets it."""

    def placed(self, num_threads: int, device_index: int = 0) -> "WorkerConfig":
        """With one worker's share of its host."""
        backend = replace(self.backend, num_threads=num_threads, device_index=device_index)
        return replace(self, backend=backend)


@dataclass(frozen=True)
class ParallelConfig:
    num_ranks: int
    num_stages: int
    num_replicas: int
    executor: ExecutorName | None
    num_threads: int | None
    """Of each worker. None shares out each host's cores."""
    whole_experts: bool = False
    """See `Shard`."""

    @property
    def workers_per_replica(self) -> int:
        return self.num_ranks * self.num_stages


@dataclass(frozen=True)
class StepLimits:
    """Bounds on a step and its caches. The scheduler keeps to them, and they size the buffers."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int
    """Positions that are sampled or scored; each needs a row as wide as the vocabulary."""
    max_model_len: int = 2048
    num_groups: int = 1
    """Block tables are [`num_groups`, `max_num_seqs`, at most `table_width`]."""
    max_num_patches: int = 0
    num_state_slots: int = 0
    """Of recurrent state. It is chosen with the number of blocks, after the weights are loaded."""
    blocks_per_state: int = 0
    """A KV connector moves a slot as this many blocks."""

    @property
    def max_rows(self) -> int:
        """Along any axis of a program."""
        return max(self.max_num_batched_tokens, self.max_num_patches)

    @property
    def table_width(self) -> int:
        """The blocks of the longest request, in one group."""
        return -(-self.max_model_len // BLOCK_SIZE)


@dataclass(frozen=True)
class SchedulerConfig:
    limits: StepLimits
    num_blocks: int
    enable_prefix_caching: bool
    policy: SchedulingPolicy
    block_size: int = BLOCK_SIZE
    rules: CacheRules = field(default_factory=CacheRules)
    pools: bool = False
    """Whether a prompt's last position yields a vector, in place of a token."""
    num_adapter_slots: int = 0
    num_stages: int = 1
    """As many plans are in flight, with the requests spread over them."""
    num_workers: int = 1
    runs_ahead: bool = False
    """Whether a request may be in a plan while the plan before is still sampling its token."""
    speculates: bool = False
    long_prefill_token_threshold: int = 0
    """The most tokens of one prompt in a step. 0 sets no limit."""
    position_cost: float = 0.0
    """What attending to one more position adds to a token's time, as a share of the rest."""
    lookahead: int = 0
    """The positions beyond a span that a draft head writes to, if it gets blocks for them."""
    media: MediaRules | None = None

    @property
    def whole_tokens(self) -> int:
        """Replies leave this many tokens and logit rows of each step, so that an image fits."""
        return self.media.whole_tokens if self.media else 0

    @functools.cached_property
    def max_running(self) -> int:
        """No more may run than can each have a position, a row of logits and any state slot."""
        limits = self.limits
        rows = min(limits.max_num_batched_tokens, limits.max_logit_rows) - self.whole_tokens
        most = min(limits.max_num_seqs, rows)
        slots = limits.num_state_slots - self.num_snapshot_slots
        return min(most, slots) if self.rules.is_recurrent else most

    @property
    def num_snapshot_slots(self) -> int:
        """Kept from the running requests, so that a full batch does not empty the prefix cache."""
        slots = self.limits.num_state_slots
        return -(-slots // 4) if self.caches_prefixes and slots > 1 else 0

    @functools.cached_property
    def long_after(self) -> int:
        return self.rules.long_after or 2**31

    @property
    def caches_prefixes(self) -> bool:
        return self.enable_prefix_caching and not self.rules.whole_prompts

    @property
    def max_plans_in_flight(self) -> int:
        return 2 if self.runs_ahead else self.num_stages

    def most_blocks(self, num_positions: int) -> int:
        """The most that a request holds at once on its way to this many positions."""
        size, chunk = self.block_size, self.limits.max_num_batched_tokens
        whole = -(-num_positions // size)
        return sum(
            whole if window is None else min(whole, -(-(window + chunk) // size) + 1)
            for window in self.rules.windows
        )

    @functools.cached_property
    def max_request_len(self) -> int:
        """The longest prompt plus reply that the cache can hold; a last token needs no slot."""
        too_long = bisect.bisect(range(2**31), self.num_blocks, key=self.most_blocks)
        return too_long - 1 if self.pools else too_long


@dataclass(frozen=True)
class EngineConfig:
    model: ModelConfig
    scheduler: SchedulerConfig
    adapters: AdapterLimits
    numerics: Numerics
    is_on_cpu: bool
    """A server that looked at the device itself might have to import PyTorch."""

    @property
    def arithmetic(self) -> str:
        return str(self.numerics)
