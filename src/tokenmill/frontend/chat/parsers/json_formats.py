"""The formats in which a call's arguments are JSON: Hermes, Llama 3, Granite, and their kin."""

import contextlib
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tokenmill.config.json import Json
from tokenmill.frontend.chat.parsers.scanner import (
    MismatchError,
    Parse,
    Scanner,
    dump_json,
    strict_json,
)
from tokenmill.frontend.chat.parsers.tools import (
    NAME,
    THINK_TAGS,
    Calls,
    Tool,
    ToolFormat,
    random_letters,
    repeated,
    skip_closers,
)
from tokenmill.grammar.lark import LarkWriter, json_value, literal, one_of

_Spelling: TypeAlias = tuple[str, str]
"""One way to write a call object: the text that it begins with, and the grammar of its rest."""

_ARGUMENTS_FIRST = '{"arguments": '
_MAX_SCHEMA_PARTS = 250
"""Arguments before the name are matched against all schemas at once, which takes several items of
llguidance's parser for each of their parts. It has room for 2,000."""


class Hermes(ToolFormat):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`, once per call."""

    openers = ("<tool_call>",)
    other_markers = ("</tool_call>",)

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from _objects(scanner, calls)
        yield from skip_closers(scanner, "</tool_call>")

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        call = _any_of(_in_either_order(lark, tools))
        body = f'"\\n" {call} "\\n" {lark.marker("</tool_call>")}'
        separator = f'"\\n" {lark.marker("<tool_call>")}'
        return {"<tool_call>": repeated(lark, [body], separator, parallel)}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "\n".join(f"<tool_call>\n{_written(call)}\n</tool_call>" for call in calls)


class Llama3(ToolFormat):
    """`{"name": "f", "parameters": {...}}`, with `;` between calls."""

    openers = ("<|python_tag|>",)
    bare_start = "{"
    one_call_per_turn = True

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from _object(scanner, calls)
        while True:
            if (yield from scanner.token(";")):
                scanner.release()
                yield from scanner.whitespace()
            if not (yield from scanner.sees("{")):
                return
            yield from _object(scanner, calls)

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        spellings = []
        for tool in tools:
            rest = lark.rule(f'{json_value(tool.schema, tool=tool.name)} "}}"')
            spellings += [(f'{head}, "parameters": ', rest) for head in self.bare_prefixes([tool])]
        calls = repeated(lark, [_any_of(spellings)], '"; "', parallel)
        return dict.fromkeys([*self.openers, ""], calls)

    def bare_prefixes(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        leads = ("{", '{"type": "function", ')
        return tuple(f'{lead}"name": "{tool.name}"' for tool in tools for lead in leads)

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "; ".join(_written(call, "parameters") for call in calls)


class Granite(ToolFormat):
    """`<|tool_call|>[{"name": "f", "arguments": {...}}, ...]`.

    Granite 3.1 also spells the marker `<tool_call>`, and puts the arguments before the name.
    """

    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")
    bare_start = "["

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from _objects(scanner, calls)
        if opener == "<tool_call>" and (yield from scanner.token("</tool_call>")):
            scanner.release()

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        spellings = _in_either_order(lark, tools)
        call = lark.rule(_any_of(spellings))
        end = f'(", " {call})* "]"' if parallel else '"]"'
        rests = {opener: self._after(lark, opener, f"{call} {end}") for opener in self.openers}
        if self.bare_start:
            rests[""] = f"{_any_of(spellings, lead='[')} {end}"
        return rests

    def _after(self, lark: LarkWriter, opener: str, items: str) -> str:
        """What follows an opener. `items` is the list without its opening bracket."""
        return f'" "? "[" {items}'

    def bare_prefixes(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        heads = [_ARGUMENTS_FIRST, *(f'{{"name": "{tool.name}"' for tool in tools)]
        return tuple(f"[{head}" for head in heads) if self.bare_start else ()

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return f"{self.openers[0].removesuffix('[')}[{', '.join(map(_written, calls))}]"


class Phi4Mini(Granite):
    """Granite's list after `functools`, or between `<|tool_call|>` and `<|/tool_call|>`."""

    openers = ("functools[", "<|tool_call|>")  # Without its bracket, the first is a common word.
    other_markers = ("<|/tool_call|>",)

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from _objects(scanner, calls, in_list=opener == "functools[")
        yield from skip_closers(scanner, "<|/tool_call|>")

    def _after(self, lark: LarkWriter, opener: str, items: str) -> str:
        return items if opener == "functools[" else f'"[" {items} {lark.marker("<|/tool_call|>")}?'


class Nemotron(Granite):
    """Granite's list between `<TOOLCALL>` and `</TOOLCALL>`."""

    openers = ("<TOOLCALL>",)
    other_markers = ("</TOOLCALL>",)
    escaped = (*openers, *other_markers, *THINK_TAGS)
    bare_start = ""

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from _objects(scanner, calls)
        yield from skip_closers(scanner, "</TOOLCALL>")

    def _after(self, lark: LarkWriter, opener: str, items: str) -> str:
        return f'"[" {items} {lark.marker("</TOOLCALL>")}'

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return f"{super().write(calls)}</TOOLCALL>"


class MistralList(Granite):
    """Granite's list after `[TOOL_CALLS]`. It also reads the later form, which is `Mistral`."""

    openers = ("[TOOL_CALLS]",)
    other_markers = ("[CALL_ID]", "[ARGS]")
    bare_start = ""

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from scanner.whitespace()
        if (yield from scanner.sees("[", "{")):
            yield from _objects(scanner, calls)
            return
        tool = calls.tool((yield from scanner.run(NAME)))
        if (yield from scanner.token("[CALL_ID]")):
            yield from scanner.run(NAME)
        yield from scanner.token("[ARGS]")
        yield from calls.stream(tool, scanner)

    def new_id(self) -> str:
        return random_letters(9)

    def history_id(self, call_id: str, name: str, index: int) -> str:
        """Mistral's templates insist on nine letters or digits."""
        if re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


class Mistral(MistralList):
    """`[TOOL_CALLS]f[ARGS]{...}`, once per call, perhaps with `[CALL_ID]id` after the name."""

    escaped = (
        *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "[TOOL_CONTENT]"),
        *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    )

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        between = f"({lark.marker('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)? {lark.marker('[ARGS]')}"
        bodies = [f"{literal(tool.name)} {between} {json_value(tool.schema)}" for tool in tools]
        return {"[TOOL_CALLS]": repeated(lark, bodies, lark.marker("[TOOL_CALLS]"), parallel)}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{dump_json(value)}" for name, value in calls)


def _objects(scanner: Scanner, calls: Calls, *, in_list: bool = False) -> Parse[None]:
    """One call object, or a list of them. With `in_list`, the opening bracket has been read."""
    listed = in_list or (yield from scanner.token("["))
    yield from _object(scanner, calls)
    while listed and (yield from scanner.expect(",", "]")) == ",":
        yield from _object(scanner, calls)
    scanner.release()


def _object(scanner: Scanner, calls: Calls) -> Parse[None]:
    """A name and arguments, in either order. Arguments that follow the name are streamed."""
    yield from scanner.expect("{")
    tool: Tool | None = None
    arguments: Json = None
    streamed = False
    while True:
        keys = () if streamed else ('"name"', '"arguments"', '"parameters"')
        key = yield from scanner.expect(*keys, '"id"', '"type"')
        yield from scanner.expect(":")
        yield from scanner.whitespace()
        if key == '"name"':
            tool = calls.tool((yield from scanner.value(strict_json)))
        elif key not in keys:
            yield from scanner.value(strict_json)
        elif tool is not None and (yield from scanner.sees("{")):
            yield from calls.stream(tool, scanner)
            streamed = True
        else:
            arguments = yield from scanner.value(str if calls.enforced else strict_json)
        if streamed:  # Models do forget the last brace.
            if (yield from scanner.token(",", "}")) != ",":
                break
        elif (yield from scanner.expect(",", "}")) == "}":
            break
    if streamed:
        scanner.release()
        return
    if isinstance(arguments, str):
        if calls.enforced and tool is not None:  # The grammar has checked this text.
            calls.whole(tool, arguments, scanner)
            return
        with contextlib.suppress(ValueError):
            arguments = strict_json(arguments or "{}")
    if tool is None or not isinstance(arguments, Mapping | None):
        raise MismatchError
    calls.whole(tool, dump_json(arguments or {}), scanner)


def _in_either_order(lark: LarkWriter, tools: Sequence[Tool]) -> list[_Spelling]:
    """Arguments that come first fit the schema of the tool that is named after them.

    With very many tools, or very large ones, the name must come first.
    """
    spellings, named_last = [], []
    for tool in tools:
        name, arguments = (
            f'"name": "{tool.name}"',
            lark.rule(json_value(tool.schema, tool=tool.name)),
        )
        spellings.append((f'{{{name}, "arguments": ', f'{arguments} "}}"'))
        named_last.append(f"{arguments} {literal(f', {name}}}')}")
    if sum(_count_parts(tool.schema) for tool in tools) > _MAX_SCHEMA_PARTS:
        return spellings
    return [*spellings, (_ARGUMENTS_FIRST, lark.rule(one_of(named_last)))]


def _count_parts(value: Json) -> int:
    """Its objects, and the items of its lists."""
    if isinstance(value, Mapping):
        return 1 + sum(map(_count_parts, value.values()))
    return sum(_count_parts(item) or 1 for item in value) if isinstance(value, list) else 0


def _any_of(spellings: Sequence[_Spelling], lead: str = "") -> str:
    return one_of(f"{literal(lead + head)} {rest}" for head, rest in spellings)


def _written(call: tuple[str, Json], key: str = "arguments") -> str:
    return dump_json({"name": call[0], key: call[1]})
