"""Puts tools, earlier calls, results and reasoning into messages, where a template does not."""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.conversation import SYSTEM_ROLES, content_text
from tokenmill.frontend.chat.parsers.scanner import dump_json, strict_json
from tokenmill.frontend.chat.parsers.tools import ToolFormat, unreadable_arguments
from tokenmill.frontend.types.reasoning import ReasoningFormat


def with_description(
    messages: Sequence[JsonObject], tools: Sequence[JsonObject], call_format: ToolFormat
) -> list[JsonObject]:
    """Describe the tools in the system message. Not every template takes one, so if there is none
    the description opens the first message."""
    description = "\n".join(
        [
            "You can call these functions:",
            *(dump_json(tool.get("function")) for tool in tools),
            "",
            "To call one, reply in this form:",
            call_format.write([("function_name", {"parameter_name": "value"})]),
            "If no function is needed, answer in plain text.",
        ]
    )
    if not messages:
        return []
    first, *rest = messages
    parts = [description, _text(first)]
    if first.get("role") in SYSTEM_ROLES:
        parts.reverse()
    return [{**first, "content": "\n\n".join(filter(None, parts))}, *rest]


def with_calls_as_text(
    messages: Sequence[JsonObject],
    call_format: ToolFormat,
    where: Callable[[JsonObject, int], bool] = lambda message, count: True,
) -> list[JsonObject]:
    """Move the calls into the content, `where` that holds of a message and its number of calls."""

    def rewrite(message: JsonObject) -> JsonObject:
        calls = message.get("tool_calls")
        if not isinstance(calls, list | tuple) or not calls or not where(message, len(calls)):
            return message
        text, written = _text(message), call_format.write([_read_call(call) for call in calls])
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        if call_format.text_follows_calls:
            return {**kept, "content": written + text}
        return {**kept, "content": "\n".join(filter(None, [text, written]))}

    return [rewrite(message) for message in messages]


def with_reasoning_as_text(
    messages: Sequence[JsonObject], reasoning: ReasoningFormat
) -> list[JsonObject]:
    """Put the reasoning back before each answer, between its markers, as the model wrote it."""

    def rewrite(message: JsonObject) -> JsonObject:
        thought, text = message.get("reasoning_content"), _text(message)
        if message["role"] != "assistant" or not thought or reasoning.closer in text:
            return message
        answer = text.join(reasoning.answer_tags) if reasoning.answer_tags else f"\n{text}"
        return {**message, "content": f"{reasoning.opener}{thought}{reasoning.closer}{answer}"}

    return [rewrite(message) for message in messages]


def with_results_as_text(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """Each run of tool results becomes one user message, so that roles still alternate."""
    rewritten: list[JsonObject] = []
    for is_result, run in itertools.groupby(messages, lambda m: m.get("role") == "tool"):
        if is_result:
            results = (f"<tool_response>\n{_text(message)}\n</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def with_accepted_ids(messages: Sequence[JsonObject], call_format: ToolFormat) -> list[JsonObject]:
    def renamed(holder: JsonObject, key: str) -> dict[str, Json]:
        call_id = holder.get(key)
        changed = {key: call_format.history_id(call_id)} if isinstance(call_id, str) else {}
        return {**holder, **changed}

    rewritten = [renamed(message, "tool_call_id") for message in messages]
    for message in rewritten:
        if isinstance(calls := message.get("tool_calls"), list | tuple):
            message["tool_calls"] = [
                renamed(call, "id") if isinstance(call, Mapping) else call for call in calls
            ]
    return list(rewritten)


def with_readable_arguments(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """Templates need an object, but clients send back whatever the model wrote, even cut short."""

    def readable(call: Json) -> Json:
        function = call.get("function") if isinstance(call, Mapping) else None
        if isinstance(call, Mapping) and isinstance(function, Mapping):
            text = function.get("arguments")
            if isinstance(text, str) and not _is_object(text):
                return {**call, "function": {**function, "arguments": unreadable_arguments(text)}}
        return call

    return [
        {**message, "tool_calls": [readable(call) for call in calls]}
        if isinstance(calls := message.get("tool_calls"), list | tuple)
        else message
        for message in messages
    ]


def _is_object(arguments: str) -> bool:
    """Nothing, or null, stands for an empty one."""
    try:
        return isinstance(json.loads(arguments.strip() or "{}"), dict | None)
    except (ValueError, RecursionError):
        return False


def _read_call(call: Json) -> tuple[str, Json]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise InvalidRequestError("each of tool_calls needs a function with a name", "messages")
    arguments: Json = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = strict_json(arguments)
    return name, arguments


def _text(message: JsonObject) -> str:
    return content_text(message.get("content") or "", "a message's content")
