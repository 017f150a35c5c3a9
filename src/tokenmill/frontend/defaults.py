"""What the operator and the model's files decide for requests that do not say."""

import codecs
import json
import os
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError, InvalidRequestError
from tokenmill.frontend.params import SamplingParams

_FIELD_OF_KEY = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "max_new_tokens": "max_tokens",
}


class SamplingDefaults(NamedTuple):
    params: SamplingParams
    max_tokens: int | None
    """None unless the operator or the file set it; the APIs differ in what they do then."""


def sampling_defaults(args: EngineArgs, model_file: Mapping[str, object]) -> SamplingDefaults:
    """The operator's overrides, then the generation config, then the API's own defaults."""
    overrides = args.override_generation_config or {}
    for key in overrides:
        if key not in _FIELD_OF_KEY:
            raise ConfigError(
                f"override_generation_config does not support {key!r}; "
                f"it takes {', '.join(_FIELD_OF_KEY)}"
            )
    settings = {**_generation_config(args.generation_config, model_file), **overrides}
    params = SamplingParams()
    for key, field in _FIELD_OF_KEY.items():
        if (value := settings.get(key)) is None:
            continue
        whole = isinstance(value, float) and value.is_integer() and field in ("top_k", "max_tokens")
        setattr(params, field, int(value) if whole and isinstance(value, float) else value)
        try:
            params = params.clone()
        except InvalidRequestError as error:
            raise ConfigError(
                f"override_generation_config: {error}"
                if key in overrides
                else f"generation_config.json: {error}; generation_config='vllm' ignores that file"
            ) from None
    has_limit = settings.get("max_new_tokens") is not None
    return SamplingDefaults(params, params.max_tokens if has_limit else None)


def chosen_chat_template(option: str | None, names: Collection[str]) -> str | None:
    """The `chat_template` option as checked Jinja source, or as one of the model's `names`."""
    if option is None or option in names:
        return option
    from tokenmill.frontend.chat_template import compile_template  # Jinja is slow to import.

    is_source = "{{" in option or "{%" in option
    source = option if is_source else _read_text(Path(option), "chat_template")
    if "{" not in source:
        raise ConfigError(f"chat_template: {option} holds no Jinja template")
    try:
        compile_template(source)
    except InvalidRequestError as error:
        raise ConfigError(f"chat_template: {error}") from None
    return source


def _generation_config(option: str, model_file: Mapping[str, object]) -> Mapping[str, object]:
    if option == "auto":
        return model_file
    if option == "vllm":
        return {}
    path = Path(option).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it never raises
        path /= "generation_config.json"
    text = _read_text(path, "generation_config")
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"generation_config: {path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(
            f"generation_config: {path} holds {reprlib.repr(settings)}, not an object"
        )
    return settings


def _read_text(path: Path, option: str) -> str:
    try:
        data = path.expanduser().read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"{option}: cannot read {path}: {error}") from None
