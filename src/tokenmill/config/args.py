"""The one definition of the engine's options: keywords of `LLM`, and flags of the commands."""

import argparse
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Concatenate, Literal, ParamSpec, Self, TypeVar

from tokenmill.config.argparse_flags import add_flags
from tokenmill.config.choices import (
    BackendName,
    Dtype,
    ExecutorName,
    KVCacheDtype,
    LoadFormat,
    LogprobsMode,
    ModelImpl,
    Quantization,
    RunnerName,
    SchedulingPolicy,
    StoredQuantization,
)
from tokenmill.config.compilation import CompilationConfig
from tokenmill.config.fields import mistyped_fields, simplify_fields
from tokenmill.config.pooler import PoolerConfig
from tokenmill.config.screening import screen
from tokenmill.config.transfer import KVTransferConfig
from tokenmill.config.vllm_options import ENGINE_RULES
from tokenmill.errors import ConfigError

_RANGES = {
    "num_threads": (1, 1024),
    "max_model_len": (2, 2**30),
    "max_num_seqs": (1, 2**16),
    "long_prefill_token_threshold": (0, 2**30),
    "max_replica_restarts": (0, 2**30),
    "max_num_batched_tokens": (1, 2**20),
    "kv_cache_memory_bytes": (1, 2**60),
    "max_logprobs": (0, 2**30),
    "max_bad_words_chars": (1, 2**30),
    "max_schema_steps": (1, 2**40),
    "max_num_queued_reqs": (1, 2**30),
    "max_request_tokens": (1, 2**60),
    "max_request_logprobs": (1, 2**60),
    "max_tokenizer_window": (2**16, 2**60),
    "media_fetch_timeout": (0.01, 3600),
    "max_image_bytes": (1, 2**31),
    "max_image_pixels": (1, 178_956_970),  # Pillow opens no larger image.
    "max_request_image_bytes": (1, 2**60),
    "max_request_image_pixels": (1, 2**60),
    "max_queued_image_bytes": (1, 2**60),
    "mm_processor_cache_gb": (0, 2**20),
    "max_audio_seconds": (1, 2**24),
    "max_loras": (1, 1024),
    "max_lora_rank": (1, 1024),
    "tensor_parallel_size": (1, 1024),
    "pipeline_parallel_size": (1, 1024),
    "data_parallel_size": (1, 1024),
    "gpu_memory_utilization": (0.01, 1),
    "cpu_offload_gb": (0, 2**20),
}
_TAKE_MINUS_ONE = ("max_model_len", "max_logprobs")


_P = ParamSpec("_P")
_Self = TypeVar("_Self")


def _with_vllm_keywords(cls: type[_Self]) -> type[_Self]:
    """Let the constructor also take vLLM's other keywords, by the rules of `vllm_options.py`."""
    init = vars(cls)["__init__"]

    @functools.wraps(init)
    def construct(self: "EngineArgs", /, *args: object, **kwargs: object) -> None:
        own = {field.name for field in fields(self)}
        init(self, *args, **screen(kwargs, own, ENGINE_RULES))

    setattr(cls, "__init__", construct)  # noqa: B010 - mypy forbids assigning to a method
    return cls


@_with_vllm_keywords
@dataclass(frozen=True)
class EngineArgs:
    """Engine options, under vLLM's names where vLLM has them. Public."""

    model: str
    """A Hugging Face name, a folder, a GGUF file, or `repository:quant` for a GGUF on the hub."""

    _: KW_ONLY

    revision: str | None = None
    """The branch, tag or commit of a hub model."""

    tokenizer: str | None = None
    """A hub name or a folder whose tokenizer and chat template replace the model's."""

    tokenizer_revision: str | None = None
    """The branch, tag or commit of the tokenizer. By default, `revision`."""

    skip_tokenizer_init: bool = False
    """Load no tokenizer. Prompts must be token ids, and replies have ids but no text."""

    hf_overrides: Mapping[str, object] | None = None
    """Values that replace those in the model's config, such as `{"rope_theta": 1e6}`."""

    language_model_only: bool = False
    """Load a multimodal model without its vision tower. It then takes only text."""

    mmproj: str | None = None
    """The file with a GGUF model's vision tower: a path, or the end of the name of one in the
    model's folder or repository, such as `Q8_0`. By default, the best one there."""

    mm_processor_kwargs: Mapping[str, object] | None = None
    """Values that replace those of the model's image processor, such as the size of images."""

    limit_mm_per_prompt: Mapping[str, object] | None = None
    """The most images in a prompt, such as `{"image": 4}`; by default 999. With 0 the model is
    loaded without its vision tower."""

    allowed_media_domains: Sequence[str] | None = None
    """The hosts from which requests may have images fetched, each as `host` or `host:port`. `*`
    allows all, private addresses too. By default, none."""

    allowed_local_media_path: str | None = None
    """The folder whose images requests may name with `file://` URLs. By default, none."""

    media_fetch_timeout: float = 20
    """Seconds for all the downloads of one prompt."""

    max_image_bytes: int = 2**25
    """The largest image file."""

    max_image_pixels: int = 2**26
    """The most pixels of an image, before it is resized."""

    max_request_image_bytes: int = 2**27
    """The most bytes of all the image files of a prompt."""

    max_request_image_pixels: int = 2**30
    """The most pixels of all the images of a prompt."""

    max_queued_image_bytes: int = 2**31
    """Memory for the resized images of unfinished requests to a server or an `AsyncLLM`, beyond
    the cache. Past it, a request with a new image is refused until others end."""

    mm_processor_cache_gb: float = 1
    """GiB for resized images, so that a chat's earlier images are not decoded in each turn."""

    download_dir: str | None = None
    """Where hub models are kept, in place of the hub's own cache."""

    hf_token: str | bool | None = field(default=None, repr=False)
    """Opens private and gated models. By default `HF_TOKEN`, or the token of `hf auth login`."""

    dtype: Dtype = "auto"
    """How weights are held in memory. `auto` is the backend's fastest 16-bit form."""

    quantization: Literal[Quantization, StoredQuantization] | None = None
    """`int8`, `int4` and, on an NVIDIA GPU, `fp8` compress the weights while loading. The others,
    and `fp8` for an FP8 checkpoint, only confirm how it is already quantized."""

    load_format: LoadFormat = "auto"
    """`safetensors` refuses a model whose weights are pickles. `dummy` makes random weights from
    the config alone, for benchmarks."""

    weight_cache: str | None = None
    """A folder that keeps the weights as the CPU kernels pack them, so that later launches are
    quick. An entry takes as much disk as the weights take memory."""

    runner: RunnerName = "auto"
    """`pooling` makes a decoder embed texts. By default the checkpoint's files decide."""

    pooler_config: PoolerConfig | Mapping[str, object] | None = None
    """What a pooling model computes, such as `{"task": "token_embed"}` for a vector for each token.
    By default the checkpoint's files decide."""

    model_impl: ModelImpl = "auto"
    """Whose definition of the model runs: `vllm` is tokenmill's own, and `transformers` is that of
    the installed Transformers. `auto` takes the first that knows the architecture."""

    device: str = "auto"
    """`cpu`, `cuda`, `npu`, or one that another package adds. `auto` prefers a GPU."""

    backend: BackendName = "auto"
    """On a CPU, `cpu` runs the native kernels and is the default; `torch` is the reference."""

    num_threads: int | None = None
    """Compute threads of each worker. By default the workers on a host share out what the
    affinity mask and the cgroup quota allow."""

    max_model_len: int | None = None
    """The most tokens of prompt and reply together. By default, the model's own limit; with `auto`
    or -1, as much of that as the KV cache holds."""

    max_num_seqs: int = 256
    """The most sequences that run at once."""

    max_num_batched_tokens: int | None = None
    """The most tokens in one step: by default 512 on a CPU and 4,096 on an accelerator. Longer
    prompts are computed in chunks, which shrink as the context grows and while replies stream."""

    long_prefill_token_threshold: int = 0
    """The most tokens of any one prompt in a step; the rest goes to others. 0 sets no limit."""

    kv_cache_dtype: KVCacheDtype = "auto"
    """How keys and values are held. `int8` takes half the memory, on a CPU or an NVIDIA GPU. On a
    GPU `auto` is `dtype`. On a CPU it is `int16` on x86, unless `dtype` names a float type for the
    weights, and else `float16`."""

    kv_cache_memory_bytes: int | None = None
    """The size of each worker's KV cache, apart from the scales of an integer one. By default, up
    to half of the host memory that is left after loading, or what `gpu_memory_utilization`
    leaves."""

    gpu_memory_utilization: float = 0.9
    """The share of an accelerator's memory for weights, buffers and the KV cache together."""

    cpu_offload_gb: float = 0
    """How many GiB of each GPU's experts stay in host memory and run on the CPU, rounded up to
    whole layers."""

    max_num_queued_reqs: int = 4096
    """The most unfinished requests that a server or an `AsyncLLM` holds; more are refused."""

    max_request_tokens: int = 2**24
    """The most tokens of prompts and replies in one request to a server or an `AsyncLLM`. Each of
    the `n` choices counts with its prompt and, unless it is the only one, its `max_tokens`."""

    max_request_logprobs: int = 2**21
    """The same for logprobs: each scored token counts, and each of its alternatives."""

    max_tokenizer_window: int = 2**20
    """The most characters that are tokenized at once. Long text is cut between words or tokens, so
    this refuses only a stretch without such a place."""

    max_audio_seconds: int = 7200
    """A longer recording is refused. An hour's spectrogram takes 115 to 185 MB."""

    enable_prefix_caching: bool = True
    """Reuse the KV cache of prompt prefixes that were computed before."""

    scheduling_policy: SchedulingPolicy = "fcfs"
    """Serve in order of arrival, or by each request's `priority`, lowest first."""

    seed: int | None = None
    """Seeds the requests that bring no seed. By default each gets a fresh random one."""

    max_logprobs: int = 20
    """The most alternatives per token that a request may ask for; -1 sets no limit."""

    logprobs_mode: LogprobsMode = "raw_logprobs"
    """What outputs report as logprobs. `processed` ones come after penalties, masks, temperature
    and cuts, and `logits` are not normalized. A prompt's are never processed."""

    max_bad_words_chars: int = 2**20
    """The most characters in all the `bad_words` of a request."""

    max_schema_steps: int = 600_000
    """The most work in rewriting a JSON schema for its grammar. A step is some microseconds."""

    generation_config: str = "auto"
    """Sampling defaults: `auto` takes the model's, `vllm` none; or a folder or JSON file."""

    override_generation_config: Mapping[str, float] | None = None
    """Sampling defaults that overrule those, such as `{"temperature": 0.5}`."""

    chat_template: str | None = None
    """A Jinja file, or Jinja source, to use in place of the model's chat template."""

    default_chat_template_kwargs: Mapping[str, object] | None = None
    """Variables for the chat template, such as `{"enable_thinking": false}`. A request's own
    `chat_template_kwargs` overrule them one by one."""

    escape_turn_tokens: bool = True
    """In user and tool messages, encode the tokens that open and close turns as ordinary text.
    Without this, such a message can forge a turn of the system."""

    enforce_eager: bool = False
    """Turn off compilation and CUDA graphs."""

    compilation_config: CompilationConfig | Mapping[str, object] | int | None = None
    """How PyTorch backends compile and capture the model, such as `{"mode": 3}`."""

    deterministic: bool = False
    """Use batch-invariant kernels on a GPU. The native CPU kernels always are."""

    async_scheduling: bool | None = None
    """Plan the next step while this one runs. By default, on devices where the two overlap, and for
    a pooling model in a worker process. It has no effect with speculation or a pipeline."""

    speculative_config: Mapping[str, object] | None = None
    """Such as `{"method": "ngram", "num_speculative_tokens": 5}`."""

    enable_sleep_mode: bool = False
    """Let `sleep` give the memory of the caches and the weights to other programs."""

    enable_lora: bool = False
    """Let requests name LoRA adapters."""

    max_loras: int = 8
    """The most adapters in one batch. Requests for others wait for a slot."""

    max_lora_rank: int = 16
    """The highest rank of any adapter."""

    tensor_parallel_size: int = 1
    """Split every layer over this many workers."""

    pipeline_parallel_size: int = 1
    """Split the layers into this many stages."""

    data_parallel_size: int = 1
    """Run this many replicas, each with its own scheduler."""

    enable_expert_parallel: bool = False
    """Give each tensor-parallel rank whole experts, instead of a slice of every expert."""

    max_replica_restarts: int = 3
    """How often a replica that has failed is started again. An hour in service resets the count."""

    distributed_executor_backend: ExecutorName | Literal["uni"] | None = None
    """Run workers as local processes, or on Ray. By default a lone worker stays in this process."""

    kv_transfer_config: KVTransferConfig | Mapping[str, object] | None = None
    """A KV connector, such as `{"kv_connector": "disk", "kv_connector_extra_config": {...}}`."""

    def __post_init__(self) -> None:
        simplify_fields(self)
        for _, complaint in mistyped_fields(self):
            raise ConfigError(complaint)
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is None or (value == -1 and name in _TAKE_MINUS_ONE):
                continue
            if not least <= value <= most:
                raise ConfigError(f"{name} must be from {least} to {most}, got {value}")

    @property
    def num_workers(self) -> int:
        """Of all replicas together. Not public."""
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    @property
    def has_worker_processes(self) -> bool:
        """Not public."""
        return self.num_workers > 1 or self.distributed_executor_backend not in (None, "uni")

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Give a script's parser a flag for each option, as in vLLM."""
        add_flags(parser, cls)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The options that such a parser has read. The script's own are left out, unless they have
        the name of an option."""
        names = {*(field.name for field in fields(cls)), *ENGINE_RULES.arities}
        return cls(**{name: value for name, value in vars(args).items() if name in names})


def keywords_of(
    make_args: Callable[_P, EngineArgs],
) -> Callable[[Callable[[_Self, EngineArgs], None]], Callable[Concatenate[_Self, _P], None]]:
    """Give `__init__(self, args)` the signature of `EngineArgs`, for people and type checkers.

    Use it as `@keywords_of(EngineArgs)`.
    """

    def decorate(
        init: Callable[[_Self, EngineArgs], None],
    ) -> Callable[Concatenate[_Self, _P], None]:
        @functools.wraps(init)
        def construct(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
            init(self, make_args(*args, **kwargs))

        vars(construct)["__signature__"] = inspect.signature(EngineArgs.__init__)
        return construct

    return decorate
