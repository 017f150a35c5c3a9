"""Flags derived from `EngineArgs`, and how the text of any flag is read.

A command takes the engine's options, flattened, by declaring `engine: EngineFlags`; the model is
then its first positional argument, or `--model`. With `engine: OptionalEngineFlags = None` the
model may be left out.
"""

import json
import re
import typing
from collections.abc import Mapping, Sequence
from decimal import Decimal
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated

from cyclopts import UNSET, App, Argument, ArgumentCollection, Group, Parameter, Token

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError

_ENGINE_GROUPS = {
    "Model": "model revision dtype quantization load_format runner max_model_len",
    "Device": "device backend num_threads enforce_eager compilation_config deterministic",
    "Scheduling": "max_num_seqs max_num_batched_tokens max_num_queued_reqs scheduling_policy "
    "async_scheduling speculative_config",
    "KV cache": "kv_cache_memory_bytes gpu_memory_utilization enable_prefix_caching "
    "kv_transfer_config",
    "Requests and replies": "seed max_logprobs generation_config override_generation_config "
    "chat_template",
    "Adapters": "enable_lora max_loras max_lora_rank",
    "Parallelism": "tensor_parallel_size pipeline_parallel_size data_parallel_size "
    "distributed_executor_backend",
}
_SHORT_FORMS = {
    "tensor_parallel_size": ("-tp",),
    "pipeline_parallel_size": ("-pp",),
    "data_parallel_size": ("-dp",),
    "compilation_config": ("-cc", "-O"),
}
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _kinds(hint: object) -> set[object]:
    """The outermost types that a hint allows, `None` aside."""
    if typing.get_origin(hint) in (typing.Union, UnionType):
        return {kind for member in typing.get_args(hint) for kind in _kinds(member)} - {NoneType}
    return {typing.get_origin(hint) or hint}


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
        is_object = Mapping in _kinds(hint)
        flag = Parameter(
            group=group_of.get(name, headings[0]),
            alias=_SHORT_FORMS.get(name),
            json_list=name != "api_key",  # For `--api-key`, `[]` would mean no key.
            metavar="JSON" if is_object else None,
            show_default=False if getattr(options, name, None) in (False, ()) else None,
        )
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


if TYPE_CHECKING:
    _Engine = EngineArgs
else:
    _Engine = as_flags(EngineArgs, _ENGINE_GROUPS, rank=10)
EngineFlags = Annotated[_Engine, Parameter(name="*")]
OptionalEngineFlags = Annotated[_Engine | None, Parameter(name="*")]


def read_values(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """A cyclopts configuration hook that reads integers and JSON objects as vLLM does.

    Left alone, cyclopts would round `1.5` to an integer, and flatten an object into strings.
    """
    for argument in arguments:
        kinds, tokens = _kinds(argument.hint), argument.tokens
        if kinds == {int}:
            tokens[:] = [_with_plain_integer(argument, token) for token in tokens]
        elif kinds in ({Mapping}, {dict}) and tokens and tokens[0].implicit_value is UNSET:
            value = _from_keys(tokens) if tokens[0].keys else _json_object(argument, tokens[0])
            tokens[:] = [tokens[0].evolve(value="", keys=(), implicit_value=value)]


def _with_plain_integer(argument: Argument, token: Token) -> Token:
    if token.implicit_value is not UNSET:
        return token
    match = re.fullmatch(r"([+-]?\d{1,30}(?:_\d{3})*(?:\.\d+)?)([kmgKMG]?)", token.value.strip())
    if match:
        number = Decimal(match[1]) * _MULTIPLES.get(match[2], 1) if match[2] else Decimal(match[1])
        if number == int(number):
            return token.evolve(value=str(int(number)))
    raise ConfigError(
        f"{token.keyword or argument.name} must be a whole number such as 4096, 4k (4000) or "
        f"4K (4096), got {token.value!r}"
    )


def _json_object(argument: Argument, token: Token) -> object:
    value = _json_or_text(token.value)
    if argument.name == "--compilation-config" and type(value) is int:
        return {"mode": value}
    if not isinstance(value, dict):
        flag = token.keyword or argument.name
        raise ConfigError(f"{flag} must be a JSON object, got {token.value!r}")
    return value


def _from_keys(tokens: Sequence[Token]) -> object:
    """The object that flags such as `--speculative-config.method ngram` spell key by key."""
    root: dict[str, object] = {}
    for token in tokens:
        *parents, last = (key.replace("-", "_") for key in token.keys)
        level: object = root
        for key in parents:
            level = level.setdefault(key, {}) if isinstance(level, dict) else None
        if not isinstance(level, dict) or last in level:
            raise ConfigError(f"{token.keyword} sets what another flag has set")
        level[last] = _json_or_text(token.value)
    return root


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
