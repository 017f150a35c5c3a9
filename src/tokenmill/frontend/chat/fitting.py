"""Fits a conversation to what its chat template can take, so that every text reaches the prompt.

Templates do not declare their restrictions: they raise an error, or silently skip a message. So
the conversation is rendered with a numbered mark in place of each text. If every mark shows, it is
left as it is. Otherwise it gets as few rewrites as make them show.

A rewrite changes a message where it stands, and never moves text to an earlier turn, so that the
prompt of one turn stays a prefix of the next.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tokenmill.config.json import Json, JsonObject
from tokenmill.frontend.cancellation import check_cancelled
from tokenmill.frontend.chat import history
from tokenmill.frontend.chat.conversation import REASONING_KEYS, ROLES, SYSTEM_ROLES
from tokenmill.frontend.chat.parsers.tools import ToolFormat

Messages: TypeAlias = Sequence[JsonObject]
Render: TypeAlias = Callable[[Messages], str]
"""The prompt for these messages, or "" if the template refuses them."""
_Rewrite: TypeAlias = Callable[[Messages], Messages]

_MARK = re.compile(r"TEXT\d+MARK")
_FILLERS = {"user": "Continue.", "assistant": "OK."}


def fit(
    messages: Messages, render: Render, call_format: ToolFormat, *, continued: bool
) -> Messages:
    """`messages` come from `template_messages`. They return as they are if no rewrite helps.

    With `continued`, the reply continues the last of them.
    """
    outline, marks = _outline(messages)

    def is_whole(candidate: Messages) -> bool:
        check_cancelled()
        return _shows(render(candidate), marks)

    if is_whole(outline):
        return messages

    @functools.cache
    def takes_system() -> bool:
        probe, own = _outline([{"role": role, "content": "a"} for role in ("system", "user")])
        return _shows(render(probe), own)

    calls_as_text = functools.partial(history.with_calls_as_text, call_format=call_format)
    # All of them together leave plain user and assistant messages in turn, which any template
    # takes. Those that stray furthest from the model's own form come first, and are dropped first.
    rewrites: list[_Rewrite] = [
        calls_as_text,
        history.with_results_as_text,
        lambda given: _with_system_in_user(given, last=takes_system()),
        lambda given: calls_as_text(given, where=lambda message, _: bool(message["content"])),
        lambda given: calls_as_text(given, where=lambda _, count: count > 1),
        _with_later_system_as_user,
        lambda given: _without_empty(given, keep_last=continued),
        _with_one_system,
        _with_fillers,
        _with_neighbours_joined,
    ]
    needed = _fewest(rewrites, outline, is_whole)
    return _apply(needed, messages) if needed else messages


def with_every_field(tool: JsonObject) -> JsonObject:
    """Fill in what the APIs let a tool leave out, but some templates read without a check."""
    if not isinstance(function := tool.get("function"), dict):
        return tool
    schema = function.get("parameters") or {}
    if isinstance(schema, dict) and isinstance(properties := schema.get("properties", {}), dict):
        described = {name: _described(own) for name, own in properties.items()}
        schema = {"type": "object", **schema, "properties": described}
    return {**tool, "function": _described({**function, "parameters": schema})}


def _described(value: Json) -> Json:
    if isinstance(value, dict) and not value.get("description"):
        return {**value, "description": ""}
    return value


def _fewest(
    rewrites: list[_Rewrite], outline: Messages, is_whole: Callable[[Messages], bool]
) -> list[_Rewrite]:
    """Drop one rewrite after another, until each that is left is needed. None if none help."""
    current = _apply(rewrites, outline)
    whole, count = is_whole(current), 0
    while count != len(rewrites):
        count = len(rewrites)
        for dropped in rewrites:
            rest = [rewrite for rewrite in rewrites if rewrite is not dropped]
            candidate = _apply(rest, outline)
            if candidate == current:
                rewrites = rest
            elif is_whole(candidate):
                rewrites, current, whole = rest, candidate, True
    return rewrites if whole else []


def _apply(rewrites: Sequence[_Rewrite], messages: Messages) -> Messages:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _outline(messages: Messages) -> tuple[Messages, set[str]]:
    """The same conversation with a mark for each text and for each call's arguments; the marks.

    Reasoning has none, since templates drop it on purpose, and neither has a role of one's own.
    """
    marks: set[str] = set()

    def mark() -> str:
        marks.add(text := f"TEXT{len(marks)}MARK")
        return text

    def marked(call: Json) -> Json:
        if not isinstance(call, dict):
            return call
        if isinstance(function := call.get("function"), dict):
            return {**call, "function": marked(function)}
        return {**call, "arguments": {"a": mark()}}

    outline = []
    for message in messages:
        copy = dict(message)
        if message["role"] in ROLES and str(message["content"]).strip():
            copy["content"] = mark()
        if message["role"] == "assistant" and isinstance(calls := copy.get("tool_calls"), list):
            copy["tool_calls"] = [marked(call) for call in calls]
        outline.append(copy)
    return outline, marks


def _shows(prompt: str, marks: set[str]) -> bool:
    return bool(prompt) and marks.issubset(_MARK.findall(prompt.upper()))  # It may change case.


def _split_system(messages: Messages) -> tuple[Messages, Messages]:
    """The system messages that open the conversation, and the rest."""
    head = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return head, messages[len(head) :]


def _with_system_in_user(messages: Messages, *, last: bool) -> Messages:
    """The opening system text goes to the top of the first user message, or of the `last`.

    Mistral's older templates put it in the last themselves, but lose it once a call follows.
    """
    head, rest = _split_system(messages)
    if not head:
        return messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users or (users[0] and not last):
        return [{**_joined(head), "role": "user"}, *rest]
    index = users[-1 if last else 0]
    return [*rest[:index], _joined([*head, rest[index]]) | {"role": "user"}, *rest[index + 1 :]]


def _without_empty(messages: Messages, *, keep_last: bool) -> Messages:
    end = len(messages) - keep_last
    kept = [m for m in messages[:end] if str(m["content"]).strip() or _is_tool_use(m)]
    return [*kept, *messages[end:]] or [{"role": "user", "content": ""}]


def _with_later_system_as_user(messages: Messages) -> Messages:
    head, rest = _split_system(messages)
    return [*head, *({**m, "role": "user"} if m["role"] in SYSTEM_ROLES else m for m in rest)]


def _with_one_system(messages: Messages) -> Messages:
    head, rest = _split_system(messages)
    return [_joined(head), *rest] if head else messages


def _with_fillers(messages: Messages) -> Messages:
    """Adds a short message where a side misses its turn and no joining can help: at the start, and
    across calls and their results, which templates leave out when they check that roles alternate.
    """
    head, rest = _split_system(messages)
    filled = list(head)
    if rest and rest[0]["role"] != "user":
        filled.append({"role": "user", "content": _FILLERS["user"]})
    speaker = "user"
    for message in rest:
        role = str(message["role"])
        if role in _FILLERS and not _is_tool_use(message):
            if role == speaker and filled and _is_tool_use(filled[-1]):
                other = "user" if role == "assistant" else "assistant"
                filled.append({"role": other, "content": _FILLERS[other]})
            speaker = role
        filled.append(message)
    return filled


def _with_neighbours_joined(messages: Messages) -> Messages:
    joined: list[JsonObject] = []
    for role, group in itertools.groupby(messages, lambda m: not _is_tool_use(m) and m["role"]):
        run = list(group)
        joined += [_joined(run)] if role in ("user", "assistant") else run
    return joined


def _is_tool_use(message: JsonObject) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _joined(messages: Messages) -> dict[str, Json]:
    """One message with all their texts, and with the other fields of the first."""
    joined = dict(messages[0])
    for key in ("content", *REASONING_KEYS):
        if texts := [str(message[key]) for message in messages if message.get(key)]:
            joined[key] = "\n\n".join(texts)
    return joined
