"""What responses and Anthropic's messages share in being translated onto the chat path."""

import functools
import json
import logging
import re
from collections.abc import Sequence
from typing import TypeAlias

from pydantic import BaseModel, Discriminator, Field
from pydantic_core import from_json

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.parsers.tools import unreadable_arguments
from tokenmill.server.apis.chat.schema import Function
from tokenmill.server.apis.common.wire import FreeObject

logger = logging.getLogger(__name__)

warn_once = functools.lru_cache(256)(logger.warning)

_HOSTED = (
    r"^(advisor_\d+|code_execution_\d+|code_interpreter|file_search|image_generation|mcp"
    r"|programmatic_tool_calling|tool_search_tool_\w+|web_fetch_\d+|web_search\w*)$"
)


class HostedTool(BaseModel):
    """A tool that the API's own servers run, such as web search. It is left out here."""

    type: str = Field(pattern=_HOSTED)
    """Such as `web_search`."""


def by_type(default: str) -> Discriminator:
    """Tells objects apart by their `type`, which may be absent. Hosted tools share one tag."""

    def type_of(value: object) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        tag = default if kind is None else str(kind)
        return "hosted" if re.fullmatch(_HOSTED, tag) else tag

    return Discriminator(type_of)


def leave_out_hosted(tools: Sequence[object]) -> None:
    """Log the hosted tools. A request with no others is there to use them, so it is refused."""
    hosted = [tool.type[:80] for tool in tools if isinstance(tool, HostedTool)]
    if hosted and len(hosted) == len(tools):
        raise InvalidRequestError(
            f"tools[0].type is {hosted[0]!r}, but this server runs no tools of its own; "
            "define a function that the client runs",
            "tools[0].type",
        )
    for kind in hosted:
        warn_once("Leaving out the hosted tool %r: this server runs no tools of its own", kind)


Piece: TypeAlias = str | FreeObject
"""Of a message: a text, or an `image_part`."""


class OwnPart(str):
    """A text that the client sent right after another. It stays a part, as it would in a chat."""

    __slots__ = ()


def as_content(pieces: Sequence[Piece]) -> str | list[FreeObject]:
    """A chat message's `content`. A line break joins texts, except before an `OwnPart`."""
    runs: list[list[str] | FreeObject] = []
    for piece in pieces:
        if not isinstance(piece, str):
            runs.append(piece)
        elif runs and isinstance(runs[-1], list) and not isinstance(piece, OwnPart):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    if len(runs) < 2 and all(isinstance(piece, str) for piece in pieces):
        return "\n".join(map(str, pieces))
    return [{"type": "text", "text": "\n".join(r)} if isinstance(r, list) else r for r in runs]


def omitted(kind: str) -> str:
    """Stands in for what a tool returned, where a refusal would end the agent's run."""
    return f"[The {kind} was left out, because this model cannot read it.]"


class OfferedTools:
    """The functions that a reply may call.

    Templates list tools at the start of the prompt, so a change to that list loses the whole
    prefix cache. A tool that is loaded later is defined where that happened, and is not listed.
    """

    def __init__(self) -> None:
        self._listed: list[Function] = []
        self._loaded: dict[str, Function] = {}
        self._defined: dict[str, Function] = {}
        self._withdrawn: set[str] = set()

    def add(self, function: Function) -> None:
        self._listed.append(function)
        self._defined[function.name] = function

    def load(self, function: Function) -> str:
        """Returns the text that tells the model of it. A definition is never repeated."""
        self._withdrawn.discard(function.name)
        known = self._defined.get(function.name)
        self._defined[function.name] = function  # So that a schema is compared only once.
        if known is function or known == function:
            return f"You can call the function {function.name}."
        self._loaded[function.name] = function
        definition = json.dumps(function.as_json(), ensure_ascii=False)
        return f"You can now call this function: {definition}"

    def withdraw(self, name: str) -> str:
        """Returns the text that tells the model so."""
        self._withdrawn.add(name)
        return f"The function {name} is not available."

    def for_chat(self) -> list[FreeObject]:
        listed = [function for function in self._listed if function.name not in self._loaded]
        return [
            {"function": function.as_json()}
            for function in (*listed, *self._loaded.values())
            if function.name not in self._withdrawn
        ]

    @property
    def unlisted(self) -> frozenset[str]:
        return frozenset(self._loaded)


def forget_reasoning(messages: Sequence[FreeObject], kept_turns: int) -> None:
    """Drop the reasoning from before the user's last `kept_turns` messages."""
    for message in reversed(messages):
        if kept_turns <= 0:
            message.pop("reasoning", None)
        kept_turns -= message["role"] == "user"


def read_arguments(text: str, *, cut: bool) -> FreeObject:
    """Of a call that was `cut` short, what a client would make of its stream.

    Any other must be whole: a partial parse also stops at a stray quote, and drops the rest.
    """
    try:
        arguments: FreeObject = from_json(text or "{}", allow_partial=cut, allow_inf_nan=False)
    except ValueError:
        return unreadable_arguments(text)
    return arguments
