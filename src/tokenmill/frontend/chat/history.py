"""Puts tools, earlier calls, results and reasoning into messages, where a template does not."""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.conversation import REASONING_KEYS, SYSTEM_ROLES, content_text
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
        answer = text.join(reasoning.answer_tags) if reasoning.answer_tags else reasoning.gap + text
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
    """A result gets the new id of the latest call with its own."""
    new_ids: dict[str, str] = {}
    indexes = itertools.count()

    def renamed(call: Json) -> Json:
        index = next(indexes)
        if not isinstance(call, Mapping) or not isinstance(old := call.get("id"), str):
            return call
        new_ids[old] = call_format.history_id(old, _read_call(call)[0], index)
        return {**call, "id": new_ids[old]}

    rewritten = [dict(message) for message in messages]
    for message in rewritten:
        if isinstance(calls := message.get("tool_calls"), list | tuple):
            message["tool_calls"] = [renamed(call) for call in calls]
        if isinstance(old := message.get("tool_call_id"), str):
            name = str(message.get("name") or "unknown")
            message["tool_call_id"] = new_ids.get(old) or call_format.history_id(old, name, 0)
    return list(rewritten)


def with_calls_alone(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """Take the text out of messages with calls. It opens the answer that ends the model's turn.

    Until there is one it joins the reasoning, which templates show only that long.
    """
    rewritten: list[JsonObject] = []
    waiting: dict[int, str] = {}
    for message in messages:
        if "tool_calls" in message:
            if (text := _text(message)).strip():
                waiting[len(rewritten)] = text
            rewritten.append({**message, "content": ""})
        elif waiting and message["role"] == "assistant":
            texts = filter(None, [*waiting.values(), _text(message)])
            rewritten.append({**message, "content": "\n\n".join(texts)})
            waiting = {}
        elif waiting and message["role"] != "tool":
            rewritten += [{"role": "assistant", "content": "\n\n".join(waiting.values())}, message]
            waiting = {}
        else:
            rewritten.append(message)
    for index, text in waiting.items():
        thought = str(rewritten[index].get("reasoning_content") or "").rstrip()
        rewritten[index] = _with_thought(rewritten[index], f"{thought}\n\n{text}".lstrip())
    return rewritten


def with_result_after_each_call(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """A message with several calls becomes one for each, followed by the results with its id."""
    exchanges: list[list[JsonObject]] = []
    by_id: dict[str, list[JsonObject]] = {}
    unanswered: dict[int, list[JsonObject]] = {}
    for message in messages:
        if message["role"] == "tool" and exchanges:
            in_turn = next(iter(unanswered.values()), exchanges[-1])
            exchange = by_id.get(str(message.get("tool_call_id", "")), in_turn)
            unanswered.pop(id(exchange), None)
            exchange.append(message)
            continue
        by_id, unanswered = {}, {}
        if not isinstance(calls := message.get("tool_calls"), list):
            exchanges.append([message])
            continue
        for index, call in enumerate(calls):
            rest = {"role": "assistant", "content": ""} if index else message
            exchange = [{**rest, "tool_calls": [call]}]
            exchanges.append(exchange)
            unanswered[id(exchange)] = exchange
            if isinstance(call, Mapping) and call.get("id"):
                by_id[str(call["id"])] = exchange
    return [message for exchange in exchanges for message in exchange]


def without_padding(messages: Sequence[JsonObject], before: str, after: str) -> list[JsonObject]:
    """The model wrote this white space around its reasoning, and the template writes it again."""
    return [
        _with_thought(message, thought.removeprefix(before).removesuffix(after))
        if isinstance(thought := message.get("reasoning_content"), str) and thought.strip()
        else message
        for message in messages
    ]


def _with_thought(message: JsonObject, thought: str) -> JsonObject:
    return {**message, **dict.fromkeys(REASONING_KEYS, thought)}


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
