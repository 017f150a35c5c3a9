"""Calls in Python's syntax, as Llama 3.2, Llama 4, LFM2 and OLMo 3 write them."""

import ast
import contextlib
from collections.abc import Callable, Mapping, Sequence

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
    in_order,
    repeated,
)
from tokenmill.grammar.lark import LarkWriter, json_value, literal, one_of

_CLOSERS = {"<|python_start|>": "<|python_end|>", "<|tool_call_start|>": "<|tool_call_end|>"}


class Pythonic(ToolFormat):
    """`[f(a=1, b="x"), g()]`. Each call is sent whole, once its parenthesis closes.

    Under the grammar the values are JSON, and arguments that are more than a list of parameters
    are `**{...}`.
    """

    openers: tuple[str, ...] = (*_CLOSERS, "<|python_tag|>")
    other_markers = tuple(_CLOSERS.values())
    bare_start = "["

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from scanner.expect("[")
        while True:
            yield from _call(scanner, calls)
            if (yield from scanner.expect(",", "]")) == "]" or (yield from scanner.token("]")):
                break
        scanner.release()
        if (yield from scanner.token(*self.other_markers)):
            scanner.release()

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        rests = {tool.name: lark.rule(f'{_grammar(lark, tool)} ")"') for tool in tools}
        first, later = (
            [f"{literal(f'{lead}{name}(')} {rest}" for name, rest in rests.items()]
            for lead in ("[", ", ")
        )
        calls = lark.rule(f'{one_of(first)} {f"{one_of(later)}*" if parallel else ""} "]"')
        return {
            opener: f"{calls} {lark.marker(_CLOSERS[opener])}?" if opener in _CLOSERS else calls
            for opener in (*self.openers, "")
        }

    def bare_prefixes(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        return tuple(f"[{tool.name}(" for tool in tools)

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return f"[{', '.join(_written(call, self._literal) for call in calls)}]"

    def _literal(self, value: Json) -> str:
        return repr(value)


class Lfm2(Pythonic):
    """The list between `<|tool_call_start|>` and `<|tool_call_end|>`, with double quotes."""

    openers = ("<|tool_call_start|>",)
    other_markers = ("<|tool_call_end|>",)
    escaped = (*openers, *other_markers, *THINK_TAGS, "<|tool_list_start|>", "<|tool_list_end|>")
    text_follows_calls = True

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return f"<|tool_call_start|>{super().write(calls)}<|tool_call_end|>"

    def _literal(self, value: Json) -> str:
        return repr(value) if isinstance(value, bool | None) else dump_json(value)


class Olmo3(ToolFormat):
    """`<function_calls>f(a=1, b="x")</function_calls>`, with a line for each call."""

    openers = ("<function_calls>",)
    other_markers = ("</function_calls>",)
    escaped = (*openers, *other_markers, "<functions>", "</functions>")

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from _call(scanner, calls)
        while not (yield from scanner.token(*self.other_markers)) and (yield from scanner.peek()):
            yield from _call(scanner, calls)
        scanner.release()

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        bodies = [f'{literal(f"{tool.name}(")} {_grammar(lark, tool)} ")"' for tool in tools]
        calls = repeated(lark, bodies, literal("\n"), parallel)
        return {self.openers[0]: f"{calls} {lark.marker(self.other_markers[0])}"}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        lines = "\n".join(_written(call, dump_json) for call in calls)
        return f"{self.openers[0]}{lines}{self.other_markers[0]}"


def python_value(text: str) -> Json:
    """JSON, or a Python literal in which JSON's constants may occur. Or `ValueError`."""
    with contextlib.suppress(ValueError):
        return strict_json(text)
    try:
        tree = _JsonConstants().visit(ast.parse(text.strip(), mode="eval"))
        return strict_json(dump_json(ast.literal_eval(tree)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"not a literal: {error}") from error


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        constants = {"true": True, "false": False, "null": None}
        return ast.Constant(constants[node.id]) if node.id in constants else node


def _written(call: tuple[str, Json], spell: Callable[[Json], str]) -> str:
    name, values = call
    if isinstance(values, Mapping) and all(map(NAME.fullmatch, values)):
        return f"{name}({', '.join(f'{key}={spell(value)}' for key, value in values.items())})"
    return f"{name}(**{spell(values)})"


def _call(scanner: Scanner, calls: Calls) -> Parse[None]:
    yield from scanner.whitespace()
    tool = calls.tool((yield from scanner.run(NAME)))
    yield from scanner.expect("(")
    arguments = yield from _arguments(scanner, str if calls.enforced else _as_json)
    calls.whole(tool, arguments, scanner)


def _arguments(scanner: Scanner, as_json: Callable[[str], str]) -> Parse[str]:
    """Keyword arguments, through the closing parenthesis, as the text of a JSON object."""
    members = []
    while not (yield from scanner.token(")")):
        if (yield from scanner.accept("**")):
            if not (yield from scanner.sees("{")):
                raise MismatchError
            members.append((yield from scanner.value(as_json))[1:-1])
        elif key := (yield from scanner.run(NAME)):
            yield from scanner.expect("=")
            members.append(f"{dump_json(key)}: {(yield from scanner.value(as_json))}")
        else:
            raise MismatchError
        if (yield from scanner.expect(",", ")")) == ")":
            break
    return "{" + ", ".join(filter(None, members)) + "}"


def _as_json(text: str) -> str:
    return dump_json(python_value(text))


def _grammar(lark: LarkWriter, tool: Tool) -> str:
    parameters = tool.parameters()
    if parameters is None or not all(p.name and NAME.fullmatch(p.name) for p in parameters):
        return f'"**" {json_value(tool.schema)}'
    items = [(f"{literal(p.name + '=')} {json_value(p.schema)}", p.required) for p in parameters]
    return in_order(lark, items, ", ")
