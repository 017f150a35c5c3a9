"""The one parser of replies, streamed or not."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from tokenmill.frontend.chat.parsers.events import CallStart, Content, Event, Reasoning
from tokenmill.frontend.chat.parsers.scanner import MismatchError, Parse, Scanner
from tokenmill.frontend.chat.parsers.tools import Calls, Tool, ToolFormat
from tokenmill.frontend.types.reasoning import ReasoningFormat, Stage

_Reason = TypeVar("_Reason", bound=str)


@dataclass(frozen=True)
class CallSyntax:
    """Which calls a reply may hold, and where."""

    format: ToolFormat
    tools: Mapping[str, Tool]
    bare_prefixes: tuple[str, ...]
    """Text that is tried as a call at the start of the answer, though no opener precedes it."""
    after_text: bool = True
    enforced: bool = False
    """The reply follows a grammar. What that grammar would take for text is never a call."""
    named: bool = False


class ReplyParser:
    """Turns one reply's text into events. However the text is cut, they join to the same reply.

    All text comes out again, apart from the markup of reasoning and calls and the whitespace
    around it. A call is reported once it names a tool of the request and its arguments begin.
    """

    def __init__(
        self,
        syntax: CallSyntax | None = None,
        reasoning: ReasoningFormat | None = None,
        stage: Stage = "before",
    ) -> None:
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._spaces: list[str] = []
        self._has_content = False
        self._has_markup = syntax is not None or (reasoning is not None and stage != "after")
        self._named = syntax is not None and syntax.named
        self._calls = (
            Calls(syntax.tools, self._events.append, syntax.format.new_id, enforced=syntax.enforced)
            if syntax is not None
            else None
        )
        self._parse = self._reply(syntax, reasoning, stage)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """The events that `text` completes. With `last`, whatever was held back comes out too."""
        if not self._has_markup:
            return [Content(text)] if text else []
        self._scanner.feed(text, last=last)
        next(self._parse, None)
        events = _merged(self._events)
        self._events.clear()
        return events

    def finish_reason(self, reason: _Reason) -> _Reason | Literal["tool_calls", "length"]:
        """OpenAI's reason, from the engine's. A reply that stops inside a call was cut short."""
        if reason != "stop" or self._calls is None:
            return reason
        if self._calls.unfinished:
            return "length"
        return "tool_calls" if self._calls.count and not self._named else reason

    def _reply(
        self, syntax: CallSyntax | None, reasoning: ReasoningFormat | None, stage: Stage
    ) -> Parse[None]:
        if reasoning is not None and stage != "after":
            yield from self._reasoning(reasoning, stage, syntax is not None and syntax.enforced)
        if syntax is not None and self._calls is not None:
            yield from self._answer(syntax, self._calls)
        else:
            self._plain(self._scanner.release())
            yield from self._scanner.until((), self._plain)

    def _reasoning(self, reasoning: ReasoningFormat, stage: Stage, exact: bool) -> Parse[None]:
        scanner = self._scanner
        if not exact:
            yield from scanner.whitespace()
        if (yield from scanner.accept(reasoning.opener)):
            scanner.release()
        elif stage == "before":
            return
        self._thought(scanner.release())
        yield from scanner.until((reasoning.closer,), self._thought)
        yield from scanner.accept(reasoning.closer)
        yield from scanner.accept("\n\n", "\n")
        scanner.release()

    def _answer(self, syntax: CallSyntax, calls: Calls) -> Parse[None]:
        scanner = self._scanner
        if not syntax.enforced:
            yield from scanner.whitespace()
        self._content(scanner.release())
        if (yield from scanner.sees(*syntax.bare_prefixes)):
            yield from self._attempt(syntax, calls, "")
        openers = syntax.format.openers
        if not syntax.after_text and not (yield from scanner.sees(*openers)):
            openers = ()
        while opener := (yield from scanner.until(openers, self._content)):
            yield from scanner.accept(opener)
            yield from self._attempt(syntax, calls, opener)
        if not calls.count:
            self._plain("".join(self._spaces))

    def _attempt(self, syntax: CallSyntax, calls: Calls, opener: str) -> Parse[None]:
        with contextlib.suppress(MismatchError):
            yield from syntax.format.parse(self._scanner, calls, opener)
        self._content(self._scanner.release())

    def _content(self, text: str) -> None:
        """Whitespace waits for more text, since next to a call it is only layout."""
        if body := text.rstrip():
            spaced = "".join([*self._spaces, body])
            after_calls = self._calls is not None and self._calls.count and not self._has_content
            self._plain(spaced.lstrip() if after_calls else spaced)
            self._spaces.clear()
            self._has_content = True
        self._spaces.append(text[len(body) :])

    def _plain(self, text: str) -> None:
        if text:
            self._events.append(Content(text))

    def _thought(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))


def _merged(events: list[Event]) -> list[Event]:
    """Neighbours of one kind as one event. A `CallStart` always separates two calls' arguments."""
    merged: list[Event] = []
    for _, group in itertools.groupby(events, type):
        run = list(group)
        if len(run) > 1 and not isinstance(first := run[0], CallStart):
            text = "".join(event.text for event in run if not isinstance(event, CallStart))
            run = [replace(first, text=text)]
        merged += run
    return merged
