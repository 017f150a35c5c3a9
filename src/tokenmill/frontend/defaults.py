"""Default sampling settings and chat template, from the engine's options and the model's files."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.config.args import EngineArgs
from tokenmill.config.json import read_object
from tokenmill.errors import ConfigError, InvalidRequestError
from tokenmill.files import option_path, read_text
from tokenmill.frontend.chat.conversation import Record, template_kwargs
from tokenmill.frontend.types.sampling_params import SamplingParams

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
        if field in ("top_k", "max_tokens") and isinstance(value, float) and value.is_integer():
            value = int(value)
        setattr(params, field, value)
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


def with_chat_template(text: TextAssets, option: str | None) -> TextAssets:
    """`text`, with the template that the `chat_template` option asks for as the one in use."""
    if option is None:
        return text
    from tokenmill.frontend.chat.template import compile_template  # Jinja is slow to import.

    try:
        source = text.chat_templates.get(option, option)
        if "{{" not in source and "{%" not in source:
            source = read_text(option_path("chat_template", option))
        compile_template(source)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"chat_template: {error}") from None
    templates = {**text.chat_templates, "default": source, "tool_use": source}
    return dataclasses.replace(text, chat_templates=templates)


def chat_settings(args: EngineArgs) -> tuple[Record, bool]:
    """The options that shape every chat's prompt, besides its template. Checks them."""
    name = "default_chat_template_kwargs"
    try:
        return template_kwargs(args.default_chat_template_kwargs, name), args.escape_turn_tokens
    except InvalidRequestError as error:
        raise ConfigError(str(error)) from None


def _generation_config(option: str, model_file: Mapping[str, object]) -> Mapping[str, object]:
    if option == "auto":
        return model_file
    if option == "vllm":
        return {}
    path = option_path("generation_config", option)
    try:
        return read_object(path / "generation_config.json" if path.is_dir() else path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"generation_config: {error}") from None
