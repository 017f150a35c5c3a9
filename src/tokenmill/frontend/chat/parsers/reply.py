"""The one parser of replies, streamed or not."""

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from tokenmill.frontend.chat.parsers.events import CallStart, Content, Event, Reasoning
from tokenmill.frontend.chat.parsers.scanner import MismatchError, Parse, Scanner, Sink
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
        self._has_content = self._cut = False
        self._has_markup = syntax is not None or (reasoning is not None and stage != "after")
        self._named = syntax is not None and syntax.named
        self._thought_event = Content if reasoning and reasoning.stays_in_content else Reasoning
        self._calls = (
            Calls(syntax.tools, self._events.append, syntax.format.new_id, enforced=syntax.enforced)
            if syntax is not None
            else None
        )
        self._parse = self._reply(syntax, reasoning, stage)

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Event]:
        """The events that `text` completes. With `last`, whatever was held back comes out too, and
        `cut` says that the model had not finished."""
        if not self._has_markup:
            return [Content(text)] if text else []
        self._cut = cut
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
        ends: tuple[str, ...] = ()
        if reasoning is not None and stage != "after":
            reasoned = yield from self._reasoning(reasoning, stage, syntax)
            if reasoned and reasoning.answer_tags:
                ends = yield from self._open_answer(*reasoning.answer_tags)
        if syntax is not None and self._calls is not None:
            yield from self._answer(syntax, self._calls, ends)
        else:
            self._plain(self._scanner.release())
            yield from self._until((), ends, self._plain)

    def _reasoning(
        self, reasoning: ReasoningFormat, stage: Stage, syntax: CallSyntax | None
    ) -> Parse[bool]:
        """Returns whether there was any."""
        scanner, enforced = self._scanner, syntax is not None and syntax.enforced
        if not enforced:
            yield from scanner.whitespace()
        others = (reasoning.lead + reasoning.opener,) if enforced else reasoning.short_openers
        if (yield from scanner.accept(reasoning.opener, *others)):
            scanner.release()
        elif stage == "before":
            return False
        if reasoning.stays_in_content:
            self._plain(reasoning.opener)
        self._thought(scanner.release())
        if syntax is None or enforced:  # A grammar makes the model close its reasoning.
            yield from scanner.until((reasoning.closer,), self._thought)
        else:
            yield from self._thoughts_or_calls(reasoning.closer, syntax)
        yield from scanner.accept(reasoning.closer)
        yield from scanner.accept("\n\n", "\n")
        closer = scanner.release()
        if reasoning.stays_in_content:
            self._plain(closer)
        return True

    def _thoughts_or_calls(self, closer: str, syntax: CallSyntax) -> Parse[None]:
        """Models call tools without closing their reasoning, but also draft calls within it. So
        text from the start of a call waits: it is the answer if the model stops without `closer`.
        """
        scanner = self._scanner
        while True:
            marker = yield from scanner.until((closer, *syntax.format.openers), self._thought)
            if marker in (closer, ""):
                return
            yield from scanner.accept(marker)
            yield from scanner.whitespace()
            if (yield from scanner.sees("{", "[", *syntax.format.after_opener, *syntax.tools)):
                break
            self._thought(scanner.release())
        held = [scanner.release()]
        closed = yield from scanner.until((closer,), held.append)
        text, answer = "".join(held), ReplyParser(syntax)
        events = [] if closed or self._cut else answer.feed(text, last=True)
        if any(isinstance(event, CallStart) for event in events):
            self._events += events
            self._calls = answer._calls
        else:
            self._thought(text)

    def _open_answer(self, opener: str, closer: str) -> Parse[tuple[str, ...]]:
        """Skip the tag that opens the answer. Returns its closer, or nothing if it has no tags."""
        if not (yield from self._scanner.accept(opener)):
            return ()
        self._scanner.release()
        return (closer,)

    def _until(self, markers: tuple[str, ...], ends: tuple[str, ...], sink: Sink) -> Parse[str]:
        """`Scanner.until`, which also drops each of `ends`."""
        while (found := (yield from self._scanner.until((*markers, *ends), sink))) in ends:
            yield from self._scanner.accept(found)
            self._scanner.release()
        return found

    def _answer(self, syntax: CallSyntax, calls: Calls, ends: tuple[str, ...]) -> Parse[None]:
        scanner = self._scanner
        if not syntax.enforced:
            yield from scanner.whitespace()
        self._content(scanner.release())
        if not ends and (yield from scanner.sees(*syntax.bare_prefixes)):
            yield from self._attempt(syntax, calls, "")
        openers = syntax.format.openers
        if not syntax.after_text and not (yield from scanner.sees(*openers)):
            openers = ()
        while opener := (yield from self._until(openers, ends, self._content)):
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
            self._events.append(self._thought_event(text))


def _merged(events: list[Event]) -> list[Event]:
    """Neighbours of one kind as one event. A `CallStart` always separates two calls' arguments."""
    if len(events) < 2:  # As for most tokens of a stream.
        return events.copy()
    merged: list[Event] = []
    for _, group in itertools.groupby(events, type):
        run = list(group)
        if len(run) > 1 and not isinstance(first := run[0], CallStart):
            text = "".join(event.text for event in run if not isinstance(event, CallStart))
            run = [replace(first, text=text)]
        merged += run
    return merged
