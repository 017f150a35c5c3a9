"""Flags derived from `EngineArgs`.

A command takes the engine's options, flattened, by declaring `engine: EngineFlags`; the model is
then its first positional argument, or `--model`. With `engine: OptionalEngineFlags = None` the
model may be left out.
"""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, ArgumentCollection, CycloptsError, Group, Parameter

from tokenmill.config.args import EngineArgs
from tokenmill.config.flag_text import flag_of, kinds
from tokenmill.server.options import MODEL_OPTIONS, ServerOptions

_ENGINE_GROUPS = {
    "Model": "model revision dtype quantization load_format weight_cache runner max_model_len",
    "Device": "device backend num_threads enforce_eager compilation_config deterministic",
    "Scheduling": "max_num_seqs max_num_batched_tokens long_prefill_token_threshold "
    "max_num_queued_reqs scheduling_policy async_scheduling speculative_config",
    "KV cache": "kv_cache_memory_bytes gpu_memory_utilization enable_prefix_caching "
    "kv_transfer_config",
    "Requests and replies": "seed generation_config override_generation_config chat_template "
    "default_chat_template_kwargs escape_turn_tokens",
    "Limits of a request": "max_logprobs max_request_tokens max_request_logprobs "
    "max_tokenizer_window max_bad_words_chars max_schema_steps max_audio_seconds",
    "Images": "language_model_only mmproj mm_processor_kwargs limit_mm_per_prompt "
    "allowed_media_domains allowed_local_media_path media_fetch_timeout max_image_bytes "
    "max_image_pixels max_request_image_bytes max_request_image_pixels max_queued_image_bytes "
    "mm_processor_cache_gb",
    "Adapters": "enable_lora max_loras max_lora_rank",
    "Parallelism": "tensor_parallel_size pipeline_parallel_size data_parallel_size "
    "enable_expert_parallel distributed_executor_backend max_replica_restarts",
}
_SERVER_GROUPS = {
    "Server": "",  # And every option that no group names.
    "Several models": "models memory_budget_bytes",
    "Served adapters": "lora_modules allow_runtime_lora_updating",
    "Security": "api_key allowed_origins ssl_certfile ssl_keyfile ssl_ca_certs ssl_cert_reqs",
    "Logs and traces": "disable_uvicorn_access_log disable_log_stats enable_log_requests "
    "max_log_len enable_request_id_headers otlp_traces_endpoint",
}
_SHORT_FORMS = {
    "tensor_parallel_size": ("-tp",),
    "pipeline_parallel_size": ("-pp",),
    "data_parallel_size": ("-dp",),
    "enable_expert_parallel": ("-ep",),
    "compilation_config": ("-cc", "-O"),
}


def as_flags(options: type, groups: Mapping[str, str], rank: int) -> type:
    """A view of a dataclass for cyclopts, which keeps its own package free of flag syntax.

    Calling the view makes an `options`. `groups` gives each heading of the help page the names
    of its fields; the first also gets those that are not named, and has the sort key `rank`.
    """
    headings = [Group(title, sort_key=place) for place, title in enumerate(groups, rank)]
    group_of = {name: group for group in headings for name in groups[group.name].split()}
    annotations = {}
    for name, hint in typing.get_type_hints(options).items():
        if name == "_":
            continue
        is_object = Mapping in kinds(hint)
        flag = Parameter(
            group=group_of.get(name, headings[0]),
            alias=_SHORT_FORMS.get(name),
            json_list=name != "api_key",  # For `--api-key`, `[]` would mean no key.
            metavar="JSON" if is_object else None,
            show_default=False if getattr(options, name, None) in (False, ()) else None,
        )
        if kinds(hint) == {Sequence}:
            flag = Parameter.combine(flag, Parameter(consume_multiple=1, negative=()))
        if kinds(hint) == {str, bool}:  # `VllmFlags` takes such a flag off when it has no text.
            hint = str | None
        annotations[name] = Annotated[dict[str, object] | None if is_object else hint, flag]

    def construct(_: type, /, **values: object) -> object:
        return options(**values)

    members = {
        "__annotations__": annotations,
        "__new__": construct,
        # Once pydantic is imported, cyclopts has it check that each value is of its own type.
        "__get_pydantic_core_schema__": staticmethod(lambda *_: {"type": "any"}),
    }
    return type(f"{options.__name__}Flags", (options,), members)


def need_model(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """A cyclopts configuration hook for a command whose model may be left out."""
    engine = {flag_of(field.name) for field in dataclasses.fields(EngineArgs)}
    typed = [each.name for each in arguments if each.tokens]
    given = [name for name in typed if name in {*engine, *map(flag_of, MODEL_OPTIONS)}]
    if "--models" in typed and given and "--model" not in given:
        raise CycloptsError(
            msg=f"{', '.join(given)} would apply only to MODEL, and there is none; give each "
            "model its options in the --models file"
        )
    is_optional = {*engine, "--url"} <= {each.name for each in arguments}
    if is_optional and given and "--model" not in given:
        raise CycloptsError(
            msg=f"{', '.join(given)} cannot be set for a running server; name a model to load, "
            "or give such flags to `tokenmill serve`"
        )


if TYPE_CHECKING:
    _Engine = EngineArgs
    _Server = ServerOptions
else:
    _Engine = as_flags(EngineArgs, _ENGINE_GROUPS, rank=10)
    _Server = as_flags(ServerOptions, _SERVER_GROUPS, rank=30)
EngineFlags = Annotated[_Engine, Parameter(name="*")]
OptionalEngineFlags = Annotated[_Engine | None, Parameter(name="*")]
ServerFlags = Annotated[_Server | None, Parameter(name="*", negative_bool=(), consume_multiple=1)]
