"""From a conversation's items to chat messages."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tokenmill.server.apis.chat.schema import text_of
from tokenmill.server.apis.common.wire import FreeObject
from tokenmill.server.apis.responses.items import (
    AdditionalToolsItem,
    CallItem,
    CallOutputItem,
    CustomCallItem,
    Item,
    MessageItem,
    ReasoningItem,
    SearchCallItem,
    SearchOutputItem,
)
from tokenmill.server.apis.responses.tools import SEARCH_FUNCTION, Toolbox, function_name


def chat_messages(items: Sequence[Item], toolbox: Toolbox) -> Iterator[FreeObject]:
    """Tools that the items bring go into `toolbox`."""
    has_replied = False
    for from_model, group in itertools.groupby(items, _is_models):
        if from_model:
            has_replied = True
            yield _assistant_message(group)
            continue
        for item in group:
            match item:
                case MessageItem():
                    yield {"role": item.role, "content": text_of(item.content)}
                case CallOutputItem(call_id=None):
                    yield {"role": "user", "content": item.text()}
                case CallOutputItem():
                    yield {"role": "tool", "tool_call_id": item.call_id, "content": item.text()}
                case SearchOutputItem():
                    found = toolbox.load(item.tools) or "No tool was found."
                    yield {"role": "tool", "tool_call_id": item.call_id, "content": found}
                case AdditionalToolsItem() if has_replied:
                    yield {"role": item.role, "content": toolbox.load(item.tools)}
                case AdditionalToolsItem():
                    toolbox.add(item.tools)


def _is_models(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | CallItem | CustomCallItem | SearchCallItem)


def _assistant_message(items: Iterable[Item]) -> FreeObject:
    """The reasoning, text and calls of one reply are several items, but one chat message."""
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[FreeObject] = []

    def call(call_id: str, name: str, arguments: str | FreeObject) -> None:
        calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    for item in items:
        match item:
            case MessageItem():
                texts.append(text_of(item.content))
            case ReasoningItem():
                thoughts += [part.text for part in item.content or item.summary]
            case CallItem():
                call(item.call_id, function_name(item.namespace, item.name), item.arguments)
            case CustomCallItem():
                call(item.call_id, function_name(item.namespace, item.name), {"input": item.input})
            case SearchCallItem():
                call(item.call_id, SEARCH_FUNCTION, item.arguments)
    return {
        "role": "assistant",
        "content": "\n".join(texts),
        "reasoning": "\n".join(thoughts) or None,
        "tool_calls": calls,
    }
