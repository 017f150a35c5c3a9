"""Resolves `EngineArgs`, once, into the sections that the engine and its workers get.

An option that cannot be honoured is an error or, if no result depends on it, a warning by name.
"""

import dataclasses
import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tokenmill.backends.backend import DevicePolicy, policy_of
from tokenmill.backends.platforms import choose_device, find_platform
from tokenmill.checkpoints import Checkpoint
from tokenmill.checkpoints.quantized.methods import declared_quantization
from tokenmill.config.args import EngineArgs
from tokenmill.config.checkpoint import CheckpointOptions, HubAccess, MediaOptions
from tokenmill.config.choices import Dtype, Quantization, SchedulingPolicy
from tokenmill.config.compilation import CompilationMode, read_compilation
from tokenmill.config.faults import FaultLimits, read_step_timeout
from tokenmill.config.images import NOT_FOR_IMAGES, image_count_limit, image_settings
from tokenmill.config.json import JsonObject
from tokenmill.config.numerics import Numerics
from tokenmill.config.pooler import read_pooler
from tokenmill.config.sections import (
    AdapterLimits,
    BackendConfig,
    ModelSource,
    ParallelConfig,
    Shard,
    StepLimits,
    WorkerConfig,
)
from tokenmill.config.speculation import DraftModelConfig, read_speculation
from tokenmill.config.transfer import read_transfer
from tokenmill.errors import ConfigError
from tokenmill.files import option_path
from tokenmill.models.spec import Borrowed, ModelSpec, speech_of

logger = logging.getLogger(__name__)

_DTYPE_ALIASES: dict[Dtype, Dtype] = {"half": "float16", "float": "float32"}
_COMPRESSIONS: dict[str | None, Quantization] = {"int8": "int8", "int4": "int4", "fp8": "fp8"}
"""Any other `quantization` only names how the checkpoint is stored."""
_SPEECH_TOKENS = 4096
"""A window's positions cost a fraction of a token's, so a step takes more of them."""
_MIN_LOGIT_ROWS = 256
"""Lets a prompt be scored in large chunks even when few sequences may run."""


@dataclass(frozen=True)
class Options:
    worker: WorkerConfig
    parallel: ParallelConfig
    limits: StepLimits
    numerics: Numerics
    enable_prefix_caching: bool
    policy: SchedulingPolicy
    long_prefill_token_threshold: int
    faults: FaultLimits
    async_scheduling: bool | None
    """None leaves it to the backend."""
    fits_model_len: bool
    """Whether `max_model_len` shrinks to what the KV cache holds."""


def resolve_options(args: EngineArgs, name: str, spec: ModelSpec) -> Options:
    """For the model `name`. It reads no weight."""
    spec.check_split(args.pipeline_parallel_size, args.tensor_parallel_size)
    library = spec.library if isinstance(spec, Borrowed) else ""
    args = (
        _for_transformers(args, name) if library else dataclasses.replace(args, model_impl="vllm")
    )
    worker = worker_config(args)
    if worker.speculation and spec.task != "generate":
        raise ConfigError(f"speculative_config needs a model that generates; {name} pools")
    for option in ("speculative_config", "enable_lora", "skip_tokenizer_init", "logprobs_mode"):
        if getattr(args, option) != getattr(EngineArgs, option) and speech_of(spec):
            raise ConfigError(f"{name} transcribes speech, which rules out {option}; remove it")
    if worker.transfer and not args.enable_prefix_caching:
        raise ConfigError("kv_transfer_config needs enable_prefix_caching, which it loads into")
    if worker.transfer and spec.cache_rules.whole_prompts:
        raise ConfigError("kv_transfer_config has nothing to move: this model reuses no KV cache")
    policy = policy_of(find_platform(worker.device, worker.backend_name))
    if args.kv_cache_dtype in ("int16", "int8") and not policy.honours(args.kv_cache_dtype):
        kind = "8 bits needs an NVIDIA GPU or" if args.kv_cache_dtype == "int8" else "int16 needs"
        raise ConfigError(f"a KV cache of {kind} the native CPU kernels; remove kv_cache_dtype")
    draft = worker.speculation if isinstance(worker.speculation, DraftModelConfig) else None
    if draft and draft.quantization == "fp8" and not policy.quantizes_to_fp8:
        raise ConfigError("speculative_config: quantization='fp8' needs an NVIDIA GPU; use 'int8'")
    limits = _step_limits(args, name, spec, policy)
    for option, cause in _without_effect(args, worker, spec, policy, limits):
        logger.warning("%s=%r has no effect: %s", option, getattr(args, option), cause)
    is_capped = args.max_num_seqs > limits.max_num_batched_tokens
    if is_capped and args.max_num_seqs != EngineArgs.max_num_seqs:
        logger.warning(
            "max_num_seqs=%d is capped at %d by max_num_batched_tokens",
            args.max_num_seqs,
            limits.max_num_batched_tokens,
        )
    mode = worker.backend.compilation.chosen_mode(CompilationMode.NONE)
    whole_experts = _deals_out_experts(args, name, spec)
    executor = args.distributed_executor_backend
    return Options(
        worker,
        ParallelConfig(
            args.tensor_parallel_size,
            args.pipeline_parallel_size,
            args.data_parallel_size,
            None if executor == "uni" else executor,
            args.num_threads,
            whole_experts,
        ),
        limits,
        Numerics(
            "dummy" if args.load_format == "dummy" else "auto",  # The others read the same weights.
            args.dtype,
            worker.backend.quantization,
            args.deterministic,
            0 if args.enforce_eager else int(mode),
            args.tensor_parallel_size,
            library=library,
            whole_experts=whole_experts,
        ),
        args.enable_prefix_caching,
        args.scheduling_policy,
        args.long_prefill_token_threshold,
        FaultLimits(args.max_replica_restarts, read_step_timeout()),
        async_scheduling=False if args.pipeline_parallel_size > 1 else args.async_scheduling,
        fits_model_len=args.max_model_len == -1,
    )


def runs_towers(args: EngineArgs) -> bool:
    return _policy(args).runs_towers


def _policy(args: EngineArgs) -> DevicePolicy:
    return policy_of(find_platform(choose_device(args.device, args.backend), args.backend))


def _deals_out_experts(args: EngineArgs, name: str, spec: ModelSpec) -> bool:
    ranks = args.tensor_parallel_size
    if not args.enable_expert_parallel or ranks == 1 or not spec.num_experts:
        return False
    if spec.num_experts < ranks:
        raise ConfigError(
            f"enable_expert_parallel needs an expert for each rank, but {name} has "
            f"{spec.num_experts} experts in a layer, and tensor_parallel_size is {ranks}"
        )
    return True


def _for_transformers(args: EngineArgs, name: str) -> EngineArgs:
    """Transformers' layers are PyTorch modules: only attention and sampling are ours."""
    refused = {
        "backend": args.backend == "cpu",
        "quantization": args.quantization in _COMPRESSIONS,
        "enable_lora": args.enable_lora,
        "deterministic": args.deterministic,
    }
    for option in filter(refused.get, refused):
        raise ConfigError(
            f"{option}={getattr(args, option)!r} needs one of tokenmill's own families, but "
            f"{name} runs through Transformers; remove the option"
        )
    if args.compilation_config is not None:
        logger.warning("compilation_config has no effect: Transformers' definitions run eagerly")
    return dataclasses.replace(
        args,
        model_impl="transformers",
        backend="torch",
        enforce_eager=True,
        compilation_config=None,
    )


def check_stored_quantization(args: EngineArgs, checkpoint: Checkpoint) -> EngineArgs:
    """vLLM is told `quantization="awq"` for an AWQ checkpoint, which needs no option here.

    So the result is without that option. `fp8` is such an option unless the checkpoint has floats.
    """
    asked, stored = args.quantization, stored_quantization(checkpoint)
    compresses = asked != "fp8" or (not stored and _policy(args).quantizes_to_fp8)
    if asked is None or (asked in _COMPRESSIONS and compresses):
        return args
    if asked != stored:
        found = f"is stored as {stored!r}; remove the option" if stored else "is not quantized"
        hint = "; 'int8' or 'int4' compresses it while loading, as does 'fp8' on an NVIDIA GPU"
        raise ConfigError(
            f"quantization is {asked!r}, but {checkpoint.name} {found}{'' if stored else hint}"
        )
    logger.warning("quantization=%r has no effect: the checkpoint's files say so already", asked)
    return dataclasses.replace(args, quantization=None)


def stored_quantization(checkpoint: Checkpoint) -> str | None:
    config, source = checkpoint.config, checkpoint.source
    match declared_quantization(config):
        case {"quant_method": str(method)}:
            return method.lower()
    if source is None:
        return "gguf"
    if "hf_quant_config.json" in source.files:
        return "modelopt"
    return "gptq" if "quantize_config.json" in source.files else None


def checkpoint_options(args: EngineArgs) -> CheckpointOptions:
    """These are needed to open the model, and so before the other options can be resolved."""
    processor_kwargs = _as_json("mm_processor_kwargs", image_settings(args.mm_processor_kwargs))
    has_tower = image_count_limit(args.limit_mm_per_prompt) > 0 and not args.language_model_only
    return CheckpointOptions(
        hub_access(args),
        args.tokenizer,
        args.tokenizer_revision,
        _as_json("hf_overrides", args.hf_overrides),
        args.skip_tokenizer_init,
        MediaOptions(has_tower, processor_kwargs, args.mmproj),
    )


def with_media_of(checkpoint: Checkpoint, args: EngineArgs) -> EngineArgs:
    """Whoever opens the model with these gets the same mmproj file, or an error."""
    media = checkpoint.media
    text_only = args.language_model_only or not media.is_enabled
    return dataclasses.replace(args, mmproj=media.projector, language_model_only=text_only)


def _as_json(option: str, values: Mapping[str, object] | None) -> JsonObject:
    try:
        copy: JsonObject = json.loads(json.dumps(dict(values or {})))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{option} must hold only JSON values: {error}") from None
    return copy


def hub_access(args: EngineArgs) -> HubAccess:
    token, folder = args.hf_token, args.download_dir
    if isinstance(token, str):
        token = token.strip() or None
        # An HTTP client would refuse it too, in an error that shows the token.
        if token and not re.fullmatch("[!-~]+", token):
            raise ConfigError("hf_token must be printable ASCII, without spaces")
    return HubAccess(str(option_path("download_dir", folder).absolute()) if folder else None, token)


def model_source(args: EngineArgs) -> ModelSource:
    return ModelSource(
        args.model,
        args.revision,
        args.load_format,
        args.runner,
        checkpoint_options(args),
        args.model_impl,
        read_pooler(args.pooler_config),
    )


def worker_config(args: EngineArgs) -> WorkerConfig:
    adapters = AdapterLimits(args.max_loras, args.max_lora_rank)
    backend = BackendConfig(
        dtype=_DTYPE_ALIASES.get(args.dtype, args.dtype),
        quantization=_COMPRESSIONS.get(args.quantization),
        num_threads=1,
        adapters=adapters if args.enable_lora else AdapterLimits(),
        compilation=read_compilation(args.compilation_config),
        enforce_eager=args.enforce_eager,
        deterministic=args.deterministic,
        memory_utilization=args.gpu_memory_utilization,
        kv_cache_dtype=args.kv_cache_dtype,
        logprobs_mode=args.logprobs_mode,
    )
    transfer, device = args.kv_transfer_config, choose_device(args.device, args.backend)
    weight_cache = _weight_cache(args)
    return WorkerConfig(
        model_source(args),
        device,
        args.backend,
        backend,
        args.kv_cache_memory_bytes,
        read_speculation(args.speculative_config),
        None if transfer is None else read_transfer(transfer),
        weight_cache if _is_native(device, args) else None,
        cpu_offload_bytes=math.ceil(args.cpu_offload_gb * 2**30),
    )


def _is_native(device: str, args: EngineArgs) -> bool:
    return device == "cpu" and args.backend != "torch"


def _weight_cache(args: EngineArgs) -> str | None:
    if args.weight_cache is None:
        return None
    folder = option_path("weight_cache", args.weight_cache).absolute()
    # Unlike pathlib's, these do not raise without permission.
    is_other = os.path.exists(folder) and not os.path.isdir(folder)  # noqa: PTH110, PTH112
    if is_other or not args.weight_cache:
        raise ConfigError(f"weight_cache must name a folder, which {args.weight_cache!r} is not")
    return str(folder)


def _step_limits(args: EngineArgs, name: str, spec: ModelSpec, policy: DevicePolicy) -> StepLimits:
    asked = args.max_model_len
    max_model_len = spec.context_length if asked is None or asked == -1 else asked
    if max_model_len > spec.context_length:
        raise ConfigError(
            f"max_model_len is {max_model_len}, but {name} "
            f"holds at most {spec.context_length} tokens"
        )
    tokens = args.max_num_batched_tokens or policy.max_num_batched_tokens
    if speech := speech_of(spec):
        max_model_len += speech.text_start
        tokens = args.max_num_batched_tokens or max(tokens, _SPEECH_TOKENS)
    if spec.cache_rules.whole_prompts:
        tokens = max(tokens, max_model_len)
    rows, seats = (
        min(max(args.max_num_seqs, _MIN_LOGIT_ROWS), tokens),
        min(args.max_num_seqs, tokens),
    )
    if spec.media_rules and (whole := spec.media_rules.whole_tokens):
        tokens, rows = max(tokens, whole + seats), max(rows, whole + seats)
    return StepLimits(
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=tokens,
        max_logit_rows=rows,
        max_num_patches=tokens if spec.tower else 0,
        max_model_len=max_model_len,
        num_groups=len(spec.cache_rules.windows),
    )


def _without_effect(
    args: EngineArgs,
    worker: WorkerConfig,
    spec: ModelSpec,
    policy: DevicePolicy,
    limits: StepLimits,
) -> Iterator[tuple[str, str]]:
    """(option, cause) for each option that was changed from its default in vain."""
    changed = {f.name for f in dataclasses.fields(args) if getattr(args, f.name) != f.default}
    tokens = limits.max_num_batched_tokens
    if args.async_scheduling and args.pipeline_parallel_size > 1:
        yield "async_scheduling", "under pipeline_parallel_size, each stage has a plan in flight"
    if "gpu_memory_utilization" in changed and policy.is_host:
        yield "gpu_memory_utilization", "the model runs on the CPU; see kv_cache_memory_bytes"
    if args.cpu_offload_gb and not policy.offloads_experts:
        yield "cpu_offload_gb", "only an NVIDIA GPU hands experts to the CPU"
    elif args.cpu_offload_gb and not spec.mixtures(Shard()):
        yield "cpu_offload_gb", "it moves only the experts of tokenmill's own families"
    if "kv_cache_dtype" in changed and not policy.honours(args.kv_cache_dtype):
        yield "kv_cache_dtype", "on this backend, the KV cache follows dtype"
    if args.pooler_config and not spec.pooling:
        yield "pooler_config", "the model generates; see runner"
    if "max_replica_restarts" in changed and args.data_parallel_size == 1:
        yield "max_replica_restarts", "the engine ends with its only replica"
    if args.enable_expert_parallel and not (spec.num_experts or isinstance(spec, Borrowed)):
        yield "enable_expert_parallel", "this model has no experts"
    elif args.enable_expert_parallel and args.tensor_parallel_size == 1:
        yield "enable_expert_parallel", "tensor_parallel_size is 1, and a replica holds all experts"
    if args.long_prefill_token_threshold and spec.cache_rules.whole_prompts:
        yield "long_prefill_token_threshold", "this model takes prompts whole"
    for option in ("max_loras", "max_lora_rank"):
        if option in changed and not args.enable_lora:
            yield option, "enable_lora is off"
    if args.max_num_batched_tokens not in (None, tokens):
        cause = f"this model takes prompts whole, of up to {tokens} tokens"
        if not spec.cache_rules.whole_prompts:
            cause = f"a step needs {tokens} tokens, for a whole image beside the running replies"
        yield "max_num_batched_tokens", cause
    if args.language_model_only and speech_of(spec) and image_count_limit(args.limit_mm_per_prompt):
        yield "language_model_only", "this model's decoder cannot run without its encoder"
    if args.mmproj and not spec.tower:
        yield "mmproj", "the model runs without images"
    if args.mm_processor_kwargs and not (spec.tower and spec.tower.images):
        yield "mm_processor_kwargs", "the model runs without images"
    elif idle := NOT_FOR_IMAGES.intersection(args.mm_processor_kwargs or ()):
        logger.warning("In mm_processor_kwargs, no image depends on %s", ", ".join(sorted(idle)))
    for option in ("tokenizer", "tokenizer_revision", "chat_template"):
        if option in changed and args.skip_tokenizer_init:
            yield option, "skip_tokenizer_init is on"
    # The tokenizer's revision is `revision` too, unless it has its own.
    fetches_tokenizer = args.tokenizer and not (
        args.tokenizer_revision or _is_local(args.tokenizer)
    )
    if args.revision and _is_local(args.model) and not fetches_tokenizer:
        yield "revision", f"{args.model} is read from this machine, not from a hub"
    is_native = _is_native(worker.device, args)
    if args.weight_cache and not is_native:
        yield "weight_cache", "it keeps only the weights that the native CPU kernels pack"
    if "dtype" in changed and worker.backend.quantization and is_native:
        yield "dtype", "quantization decides how the native CPU kernels hold the weights"


def _is_local(model: str) -> bool:
    """For a model that has opened. `folder:quant` is local too."""
    names = model, model.rpartition(":")[0]
    return any(os.path.exists(os.path.expanduser(name)) for name in names)  # noqa: PTH110, PTH111
