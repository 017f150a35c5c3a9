"""The formats in which a call's arguments are JSON: Hermes, Llama 3, Granite and Mistral."""

import contextlib
import hashlib
import re
from collections.abc import Mapping, Sequence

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
    Calls,
    Tool,
    ToolFormat,
    random_letters,
    repeated,
)
from tokenmill.grammar.lark import LarkWriter, json_value, literal


class Hermes(ToolFormat):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`, once per call."""

    openers = ("<tool_call>",)
    other_markers = ("</tool_call>",)

    def parse(self, scanner: Scanner, calls: Calls) -> Parse[None]:
        yield from _objects(scanner, calls)
        if (yield from scanner.token("</tool_call>")):
            scanner.release()

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> str:
        closer = lark.marker("</tool_call>")
        bodies = [f'"\\n" {_object_grammar(tool)} "\\n" {closer}' for tool in tools]
        return repeated(lark, bodies, f'"\\n" {lark.marker("<tool_call>")}', parallel)

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "\n".join(f"<tool_call>\n{_written(call)}\n</tool_call>" for call in calls)


class Llama3(ToolFormat):
    """`{"name": "f", "parameters": {...}}`, with `;` between calls."""

    openers = ("<|python_tag|>",)
    bare_start = "{"
    one_call_per_turn = True

    def parse(self, scanner: Scanner, calls: Calls) -> Parse[None]:
        yield from _object(scanner, calls)
        while True:
            if (yield from scanner.token(";")):
                scanner.release()
                yield from scanner.whitespace()
            if not (yield from scanner.sees("{")):
                return
            yield from _object(scanner, calls)

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> str:
        return repeated(lark, [_object_grammar(t, "parameters") for t in tools], '"; "', parallel)

    def bare_prefixes(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return tuple(f'{{"name": "{tool.name}"' for tool in tools)

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "; ".join(_written(call, "parameters") for call in calls)


class Granite(ToolFormat):
    """`<|tool_call|>[{"name": "f", "arguments": {...}}, ...]`."""

    openers: tuple[str, ...] = ("<|tool_call|>", "<tool_call>")
    bare_start = "["

    def parse(self, scanner: Scanner, calls: Calls) -> Parse[None]:
        yield from _objects(scanner, calls)

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> str:
        objects = repeated(lark, [_object_grammar(tool) for tool in tools], '", "', parallel)
        return f'" "? "[" {objects} "]"'

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return f"{self.openers[0]}[{', '.join(map(_written, calls))}]"


class MistralList(Granite):
    """Granite's list after `[TOOL_CALLS]`. It also reads the later form, which is `Mistral`."""

    openers = ("[TOOL_CALLS]",)
    other_markers = ("[CALL_ID]", "[ARGS]")
    bare_start = ""

    def parse(self, scanner: Scanner, calls: Calls) -> Parse[None]:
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

    def history_id(self, call_id: str) -> str:
        """Mistral's templates insist on nine letters or digits."""
        if re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


class Mistral(MistralList):
    """`[TOOL_CALLS]f[ARGS]{...}`, once per call, perhaps with `[CALL_ID]id` after the name."""

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> str:
        between = f"({lark.marker('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)? {lark.marker('[ARGS]')}"
        bodies = [f"{literal(tool.name)} {between} {json_value(tool.schema)}" for tool in tools]
        return repeated(lark, bodies, lark.marker("[TOOL_CALLS]"), parallel)

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{dump_json(value)}" for name, value in calls)


def _objects(scanner: Scanner, calls: Calls) -> Parse[None]:
    """One call object, or a list of them."""
    listed = yield from scanner.token("[")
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
            arguments = yield from scanner.value(strict_json)
        if streamed:  # Models do forget the last brace.
            if (yield from scanner.token(",", "}")) != ",":
                break
        elif (yield from scanner.expect(",", "}")) == "}":
            break
    if streamed:
        scanner.release()
        return
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = strict_json(arguments or "{}")
    if tool is None or not isinstance(arguments, Mapping | None):
        raise MismatchError
    calls.whole(tool, dump_json(arguments or {}), scanner)


def _object_grammar(tool: Tool, key: str = "arguments") -> str:
    head = literal(f'{{"name": "{tool.name}", "{key}": ')
    return f'{head} {json_value(tool.schema)} "}}"'


def _written(call: tuple[str, Json], key: str = "arguments") -> str:
    return dump_json({"name": call[0], key: call[1]})
