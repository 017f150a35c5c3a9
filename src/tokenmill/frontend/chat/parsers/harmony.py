"""gpt-oss's harmony format, in which reasoning, text and a call are each a message of their own.

A message is `<|start|>assistant`, a header with its channel and any recipient, `<|message|>`, a
body and `<|end|>`. The prompt has begun the first, and an EOS token ends the last.
"""

import contextlib
import re
from collections.abc import Sequence

from tokenmill.config.json import Json
from tokenmill.frontend.chat.parsers.reply import CallSyntax, ReplyParser
from tokenmill.frontend.chat.parsers.scanner import MismatchError, Parse, Scanner, Sink, dump_json
from tokenmill.frontend.chat.parsers.tools import Calls, Tool, ToolFormat
from tokenmill.frontend.types.reasoning import HARMONY, ReasoningFormat, Stage
from tokenmill.grammar.lark import LarkWriter, json_value, literal, one_of

_ENDINGS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER_STARTS = ("<|start|>", "<|channel|>", " to=", "<|constrain|>", "<|message|>")
_BODY_ENDS = (*_ENDINGS, "<|start|>", "<|channel|>")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)?")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)([^\s<]+)")
_ROLE_OR_TYPE = re.compile(r"<\|start\|>(assistant)?|<\|constrain\|>\w*")


class Harmony(ToolFormat):
    """`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}`.

    The recipient may also come before the channel. The model stops after one call.
    """

    openers = ("<|channel|>",)
    other_markers = HARMONY.markers
    escaped = (*other_markers, *_ENDINGS)
    text_beside_calls = False
    result_follows_each_call = True

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        """`opener` is the recipient in the header that has been read."""
        yield from calls.stream(calls.tool(opener.removeprefix("functions.")), scanner)

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        channel, end = f'{lark.marker("<|channel|>")} "commentary"', HARMONY.header_end(lark)
        calls = []
        for tool in tools:
            to = literal(f"to=functions.{tool.name}")
            header = f'({channel} " " {to} | " " {to} {channel})'
            calls.append(f"{header} {end} {json_value(tool.schema)}")
        return {"": lark.rule(one_of(calls))}

    def answers(self, lark: LarkWriter, call: str, form: str | None) -> list[str]:
        """What a reply may be besides `call`: an answer in this `form`, or else any text. The model
        may announce its call, or that text, in a message on the commentary channel."""
        if form is not None:
            return [HARMONY.final(lark, form)]
        answer = HARMONY.final(lark, lark.text_without(*_BODY_ENDS))
        header = f'{lark.marker("<|channel|>")} "commentary" {lark.marker("<|message|>")}'
        return [answer, f"{header} {HARMONY.rest_of_message(lark)} ({call} | {answer})"]

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "<|end|><|start|>assistant".join(
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dump_json(a)}"
            for name, a in calls
        )


class HarmonyParser(ReplyParser):
    """The analysis channel is reasoning and the others are content, but for messages to a tool."""

    def __init__(
        self,
        syntax: CallSyntax | None,
        reasoning: ReasoningFormat | None,
        stage: Stage,
        *,
        enforced: bool,
    ) -> None:
        """`enforced` tells that the reply follows a grammar. Its final message is then the last,
        and whatever looks like a marker there is part of the answer, as in a JSON string."""
        super().__init__(syntax, reasoning, stage)
        self._has_markup = True
        self._enforced = enforced
        self._used: set[Sink] = set()

    def _reply(
        self, syntax: CallSyntax | None, reasoning: ReasoningFormat | None, stage: Stage
    ) -> Parse[None]:
        scanner, analysis = self._scanner, self._thought if reasoning else self._plain
        if stage != "before":
            yield from self._body(analysis if stage == "inside" else self._plain)
        while (yield from scanner.peek()):
            if not (yield from scanner.sees(*_HEADER_STARTS)):
                yield from self._body(self._plain)
                continue
            pieces: list[str] = []
            yield from scanner.until(("<|message|>", *_ENDINGS), pieces.append)
            header = "".join(pieces)
            channel = "".join(_CHANNEL.findall(header)[-1:])
            if (yield from scanner.accept("<|message|>")):
                scanner.release()
                lead = yield from self._call(syntax, header)
            elif self._cut and not (yield from scanner.peek()):
                return
            else:  # The model has left out the marker, so the header runs into the body.
                lead = _CHANNEL.sub("", _ROLE_OR_TYPE.sub("", header)).strip()
            ends = () if self._enforced and channel == "final" else _BODY_ENDS
            yield from self._body(analysis if channel == "analysis" else self._plain, lead, ends)

    def _call(self, syntax: CallSyntax | None, header: str) -> Parse[str]:
        """Read the call, if `header` begins one. Returns the text that is left over."""
        if (recipient := _RECIPIENT.search(header)) is None:
            return ""
        if syntax is not None and self._calls is not None:
            count = self._calls.count
            with contextlib.suppress(MismatchError):
                yield from syntax.format.parse(self._scanner, self._calls, recipient[1])
            if self._calls.count > count:
                yield from self._scanner.whitespace()
                self._scanner.release()
                return ""
        if self._cut and not (yield from self._scanner.peek()):
            return ""
        return f"{recipient[0]} {self._scanner.release()}"

    def _body(self, sink: Sink, lead: str = "", ends: tuple[str, ...] = _BODY_ENDS) -> Parse[None]:
        """A line break separates it from any earlier text of its kind."""
        gap = "\n" if sink in self._used else ""

        def write(text: str) -> None:
            nonlocal gap
            if text:
                sink(gap + text)
                self._used.add(sink)
                gap = ""

        write(lead)
        yield from self._scanner.until(ends, write)
        yield from self._scanner.accept(*_ENDINGS)
        self._scanner.release()
