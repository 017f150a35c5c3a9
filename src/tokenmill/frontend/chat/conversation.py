"""From messages as OpenAI clients send them to the plain data that chat templates expect."""

import json
import reprlib
from collections.abc import Mapping
from typing import TypeAlias, TypeGuard

from tokenmill.config.json import Json
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.structured import pydantic_schema

Record: TypeAlias = dict[str, Json]

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_KEY_BY_PART_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
_IMAGE_PART_TYPES = ("image_url", "image_pil", "image", "input_image")


def plain(value: object, param: str) -> Json:
    """A copy made of JSON's types only, so that a template can call no method of the caller's."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item, param) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, param) for item in value]
    if isinstance(value, type):
        return pydantic_schema(value, param)
    if callable(dump := getattr(value, "model_dump", None)):  # A reply of the openai client.
        return plain(dump(), param)
    raise InvalidRequestError(
        f"{param} must hold only JSON data, got a {type(value).__name__}", param
    )


def records(value: object, param: str) -> list[Record]:
    """A plain copy of a list of objects."""
    try:
        items = plain(value, param)
    except RecursionError:
        raise InvalidRequestError(f"{param} is nested too deeply", param) from None
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return items
    raise InvalidRequestError(
        f"{param} must be a list of objects, got {reprlib.repr(value)}", param
    )


def template_kwargs(value: object, param: str = "chat_template_kwargs") -> Record:
    """A plain copy of extra variables for the template."""
    try:
        variables = plain(value or {}, param)
    except RecursionError:
        raise InvalidRequestError(f"{param} is nested too deeply", param) from None
    if not isinstance(variables, dict) or "messages" in variables:
        raise InvalidRequestError(f"{param} must be an object, without the key 'messages'", param)
    return variables


def template_messages(messages: object, chat_template: str) -> list[Record]:
    """Copies in which no value is null, `content` is a string and call arguments are objects."""
    knows_developer = "'developer'" in chat_template or '"developer"' in chat_template
    conversation = [
        _message(message, f"messages[{index}]")
        for index, message in enumerate(records(messages, "messages"))
    ]
    if not conversation:
        raise _refusal("messages must hold at least one message")
    for message in conversation:
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
    return conversation


def _message(given: Record, where: str) -> Record:
    message: Record = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not role:
        raise _refusal(f"{where} needs a role")
    if "content" not in message and role in ("system", "developer", "user"):
        raise _refusal(f"{where} needs content")
    message["content"] = content_text(message.get("content", ""), f"{where}.content")

    # Templates test for the key, so an empty list must leave no trace.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise _refusal(f"{where}.tool_calls must be a list")
        message["tool_calls"] = [
            _tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    for key in REASONING_KEYS:
        if key in message:
            message["reasoning_content"] = message[key]
            message.setdefault("thinking", message[key])
            break
    return message


def content_text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _refusal(f"{where} must be a string or a list of text parts")
    return "\n".join(part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def is_image_part(part: object) -> TypeGuard[Mapping[str, object]]:
    """vLLM also takes one without a `type`, such as `{"image_url": url}`."""
    if not isinstance(part, Mapping):
        return False
    if (kind := part.get("type")) is None:
        return "image_url" in part or "image_pil" in part or "image" in part
    return isinstance(kind, str) and kind in _IMAGE_PART_TYPES


def part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise _refusal(f"{where} must be an object with a type and a text")
    kind = part.get("type", "text")
    key = _TEXT_KEY_BY_PART_TYPE.get(str(kind))
    if key is None:
        raise _refusal(f"{where} has type {reprlib.repr(kind)}, which this model does not take")
    text = part.get(key)
    if not isinstance(text, str):
        raise _refusal(f"{where}.{key} must be a string")
    return text


def _tool_call(call: Json, where: str) -> Json:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise _refusal(f"{where} must be an object with a function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except ValueError as error:
            raise _refusal(f"the arguments of {where} are not valid JSON: {error}") from None
    function["arguments"] = {} if arguments is None else arguments
    return call


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "messages")
