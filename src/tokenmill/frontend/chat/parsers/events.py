"""What a reply's text turns into. No event holds empty text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias, assert_never


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Comes once per call. Indexes count from 0, and a call is complete when another starts."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A piece of the JSON text of a call's arguments."""

    index: int
    text: str


Event: TypeAlias = Reasoning | Content | CallStart | Arguments


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Reply:
    reasoning: str
    content: str
    tool_calls: tuple[ToolCall, ...]


def join_events(events: Iterable[Event]) -> Reply:
    """The whole reply, as a client would assemble it from a stream."""
    reasoning: list[str] = []
    content: list[str] = []
    calls: list[tuple[CallStart, list[str]]] = []
    for event in events:
        match event:
            case Reasoning():
                reasoning.append(event.text)
            case Content():
                content.append(event.text)
            case CallStart():
                calls.append((event, []))
            case Arguments():
                calls[event.index][1].append(event.text)
            case _:
                assert_never(event)
    tool_calls = tuple(ToolCall(start.id, start.name, "".join(parts)) for start, parts in calls)
    return Reply("".join(reasoning), "".join(content), tool_calls)
