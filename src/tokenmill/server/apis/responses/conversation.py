"""From a conversation's items to chat messages."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tokenmill.server.apis.chat.schema import text_of
from tokenmill.server.apis.chat.translation import OwnPart, Piece, as_content, omitted
from tokenmill.server.apis.common.wire import FreeObject
from tokenmill.server.apis.responses.items import (
    AdditionalToolsItem,
    CallItem,
    CallOutputItem,
    CustomCallItem,
    InputImage,
    Item,
    MediaPart,
    MessageItem,
    Part,
    ReasoningItem,
    SearchCallItem,
    SearchOutputItem,
)
from tokenmill.server.apis.responses.tools import SEARCH_FUNCTION, Toolbox, function_name


def chat_messages(
    items: Sequence[Item], toolbox: Toolbox, num_earlier: int, takes_images: bool
) -> Iterator[FreeObject]:
    """Tools that the items bring go into `toolbox`. The first `num_earlier` are not of `input`."""
    has_replied = False
    placed = (
        (f"input[{at - num_earlier}]" if at >= num_earlier else f"previous_response_id[{at}]", item)
        for at, item in enumerate(items)
    )
    for from_model, group in itertools.groupby(placed, lambda pair: _is_models(pair[1])):
        if from_model:
            has_replied = True
            yield _assistant_message(group, takes_images)
            continue
        for where, item in group:
            match item:
                case MessageItem():
                    pieces = _message_pieces(item, where, takes_images)
                    yield {"role": item.role, "content": as_content(pieces)}
                case CallOutputItem():
                    pieces = _pieces(item.output, f"{where}.output", with_images=takes_images)
                    role = "user" if item.call_id is None else "tool"
                    yield {
                        "role": role,
                        "tool_call_id": item.call_id,
                        "content": as_content(pieces),
                    }
                case SearchOutputItem():
                    found = toolbox.load(item.tools) or "No tool was found."
                    yield {"role": "tool", "tool_call_id": item.call_id, "content": found}
                case AdditionalToolsItem() if has_replied:
                    yield {"role": item.role, "content": toolbox.load(item.tools)}
                case AdditionalToolsItem():
                    toolbox.add(item.tools)


def _message_pieces(item: MessageItem, where: str, takes_images: bool) -> list[Piece]:
    pieces = _pieces(item.content, f"{where}.content")
    if takes_images:
        pieces[1:] = (OwnPart(each) if isinstance(each, str) else each for each in pieces[1:])
    return pieces


def _pieces(
    content: str | Sequence[Part | MediaPart], where: str, *, with_images: bool = True
) -> list[Piece]:
    def piece(position: int, part: Part | MediaPart) -> Piece:
        if not isinstance(part, InputImage):
            return text_of([part.note() if isinstance(part, MediaPart) else part])
        if with_images:
            return part.as_part(f"{where}[{position}]")
        return omitted("image")

    return [content] if isinstance(content, str) else [piece(*pair) for pair in enumerate(content)]


def _is_models(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | CallItem | CustomCallItem | SearchCallItem)


def _assistant_message(items: Iterable[tuple[str, Item]], takes_images: bool) -> FreeObject:
    """The reasoning, text and calls of one reply are several items, but one chat message."""
    pieces: list[Piece] = []
    thoughts: list[str] = []
    calls: list[FreeObject] = []

    def call(call_id: str, name: str, arguments: str | FreeObject) -> None:
        calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    for where, item in items:
        match item:
            case MessageItem():
                pieces += _message_pieces(item, where, takes_images) or [""]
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
        "content": as_content(pieces),
        "reasoning": "\n".join(thoughts) or None,
        "tool_calls": calls,
    }
