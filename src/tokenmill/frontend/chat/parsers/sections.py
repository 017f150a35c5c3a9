"""The formats with tokens around each call and around all calls: DeepSeek and Kimi K2."""

import re
from abc import abstractmethod
from collections.abc import Sequence

from tokenmill.config.json import Json
from tokenmill.frontend.chat.parsers.scanner import Parse, Scanner, dump_json
from tokenmill.frontend.chat.parsers.tools import (
    NAME,
    THINK_TAGS,
    Calls,
    Tool,
    ToolFormat,
    repeated,
    skip_closers,
)
from tokenmill.grammar.lark import LarkWriter, json_value, literal


def _deepseek(words: str) -> str:
    """Its tokens have full-width bars, and SentencePiece's mark in place of each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_SEPARATOR = _deepseek("tool sep")
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"


class _Section(ToolFormat):
    """The opener, the calls and `_end`. A call is `_call`, a head that names the tool, JSON
    arguments, and the `_closers`."""

    _end: str
    _call: str
    _closers: tuple[str, ...]
    _between = ""

    @abstractmethod
    def _read_name(self, scanner: Scanner) -> Parse[str]:
        """Read a head."""

    @abstractmethod
    def _head(self, name: str, index: int) -> str: ...

    def _named_arguments(self, lark: LarkWriter, tool: Tool) -> str:
        """The grammar of a head and the arguments."""
        head = self._head(tool.name, 0)
        return f"{lark.marker(head)} {json_value(tool.schema, lead=head)}"

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from scanner.expect(self._call)
        while True:
            yield from scanner.whitespace()
            yield from calls.stream(calls.tool((yield from self._read_name(scanner))), scanner)
            yield from skip_closers(scanner, "```", self._closers[-1])
            if not (yield from scanner.token(self._call)):
                break
        yield from skip_closers(scanner, self._end)

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        opener, closer = lark.marker(self._call), lark.marker("".join(self._closers))
        bodies = [f"{self._named_arguments(lark, tool)} {closer}" for tool in tools]
        calls = repeated(lark, bodies, f"{literal(self._between)} {opener}", parallel)
        return {self.openers[0]: f"{opener} {calls} {lark.marker(self._end)}"}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        written = (
            "".join([self._call, self._head(name, index), dump_json(arguments), *self._closers])
            for index, (name, arguments) in enumerate(calls)
        )
        return f"{self.openers[0]}{self._between.join(written)}{self._end}"


class DeepSeekV31(_Section):
    """A head is the name and the separator token. It also reads the heads of `DeepSeekV3`."""

    openers = (_deepseek("tool calls begin"),)
    _end, _call = _deepseek("tool calls end"), _deepseek("tool call begin")
    _closers: tuple[str, ...] = (_deepseek("tool call end"),)
    other_markers = (_end, _call, _SEPARATOR, *_closers)
    after_opener = (_call,)
    escaped = (
        *openers,
        *other_markers,
        *THINK_TAGS,
        *map(_deepseek, ("tool outputs begin", "tool outputs end")),
        *map(_deepseek, ("tool output begin", "tool output end")),
    )

    def _read_name(self, scanner: Scanner) -> Parse[str]:
        first = yield from scanner.run(NAME)
        yield from scanner.expect(_SEPARATOR)
        name = (yield from scanner.run(NAME)) if first == "function" else ""
        yield from scanner.token("```json", "```")
        return name or first

    def _head(self, name: str, index: int) -> str:
        return name + _SEPARATOR


class DeepSeekV3(DeepSeekV31):
    """V3's and R1's head is `function`, the separator and the name. The arguments are fenced."""

    _closers = ("\n```", *DeepSeekV31._closers)
    _between = "\n"

    def _head(self, name: str, index: int) -> str:
        return f"function{_SEPARATOR}{name}\n```json\n"


class KimiK2(_Section):
    """A head is the call's id, such as `functions.f:0`, and a token that opens the arguments."""

    openers = ("<|tool_calls_section_begin|>",)
    _end, _call = "<|tool_calls_section_end|>", "<|tool_call_begin|>"
    _closers = ("<|tool_call_end|>",)
    other_markers = (_end, _call, _KIMI_ARGUMENTS, *_closers)
    after_opener = (_call,)
    escaped = (*openers, *other_markers, *THINK_TAGS)

    def history_id(self, call_id: str, name: str, index: int) -> str:
        """The model imitates earlier ids, and only its own form of them names the tool."""
        return f"functions.{name}:{index}"

    def _read_name(self, scanner: Scanner) -> Parse[str]:
        call_id = yield from scanner.run(NAME)
        yield from scanner.expect(_KIMI_ARGUMENTS)
        return re.sub(r"^functions\.|:\d+$", "", call_id)

    def _head(self, name: str, index: int) -> str:
        return self.history_id("", name, index) + _KIMI_ARGUMENTS

    def _named_arguments(self, lark: LarkWriter, tool: Tool) -> str:
        call_id = f"{literal(f'functions.{tool.name}:')} /[0-9]{{1,6}}/"
        return f"{call_id} {lark.marker(_KIMI_ARGUMENTS)} {json_value(tool.schema)}"
