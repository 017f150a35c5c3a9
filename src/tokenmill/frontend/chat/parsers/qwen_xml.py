"""Qwen3-Coder's format: tags for the function and each parameter, with strings unquoted."""

import re
from collections.abc import Mapping, Sequence

from tokenmill.config.json import Json, JsonObject
from tokenmill.frontend.chat.parsers.pythonic import python_value
from tokenmill.frontend.chat.parsers.scanner import (
    MismatchError,
    Parse,
    Scanner,
    dump_json,
)
from tokenmill.frontend.chat.parsers.tools import (
    NAME,
    Calls,
    Parameter,
    Tool,
    ToolFormat,
    keywords,
)
from tokenmill.grammar.lark import LarkWriter, json_value, literal, one_of

_FUNCTION = "<function="
_KEY = re.compile(r"[^<>\n]*")
_VALUE_END = "\n</parameter>"
_SLOPPY_VALUE_ENDS = (_VALUE_END, "</parameter>", "\n<parameter=", "\n</function>")
_KINDS: Mapping[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class QwenXml(ToolFormat):
    """`<tool_call><function=f><parameter=a>value</parameter></function></tool_call>`.

    A line break follows each tag and each value. Under the grammar, a value that is not a plain
    string is JSON, and arguments that are more than a list of parameters are one JSON object.
    """

    openers = ("<tool_call>", _FUNCTION)  # Qwen3-Coder often leaves out the first.
    other_markers = ("</tool_call>",)

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        if opener != _FUNCTION:
            yield from scanner.expect(_FUNCTION)
        tool = calls.tool((yield from scanner.run(NAME)))
        yield from scanner.expect(">")
        yield from scanner.whitespace()
        if (yield from scanner.sees("{")):
            yield from calls.stream(tool, scanner)
        elif (yield from scanner.sees("<parameter=", "</function>")):
            yield from _parameters(tool, scanner, calls)
        else:
            raise MismatchError
        for closer in ("</function>", "</tool_call>"):
            if (yield from scanner.token(closer)):
                scanner.release()

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        bodies = []
        for tool in tools:
            head = literal(f"{tool.name}>\n")
            parameters = tool.parameters()
            if parameters is None or not all(_KEY.fullmatch(p.name) for p in parameters):
                bodies.append(f'{head} {json_value(tool.schema)} "\\n"')
            else:
                bodies.append(" ".join([head, *(_grammar(lark, p) for p in parameters)]))
        function = lark.rule(f'{one_of(bodies)} "</function>"')
        closer = f'"\\n" {lark.marker("</tool_call>")}'
        rests = {
            "<tool_call>": f'"\\n" {literal(_FUNCTION)} {function} {closer}',
            _FUNCTION: f"{function} ({closer})?",
        }
        call = one_of(f"{lark.marker(opener)} {rest}" for opener, rest in rests.items())
        more = f' ("\\n" {call})*' if parallel else ""
        return {opener: rest + more for opener, rest in rests.items()}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        lines = []
        for name, arguments in calls:
            lines += ["<tool_call>", f"<function={name}>"]
            if isinstance(arguments, Mapping):
                for key, value in arguments.items():
                    text = value if isinstance(value, str) else dump_json(value)
                    lines += [f"<parameter={key}>", text, "</parameter>"]
            else:
                lines.append(dump_json(arguments))
            lines += ["</function>", "</tool_call>"]
        return "\n".join(lines)


def _parameters(tool: Tool, scanner: Scanner, calls: Calls) -> Parse[None]:
    properties = tool.schema.get("properties")
    ends = (_VALUE_END,) if calls.enforced else _SLOPPY_VALUE_ENDS
    calls.start(tool, scanner)
    calls.write("{")
    separator = ""
    while (yield from scanner.token("<parameter=")):
        key = yield from scanner.run(_KEY)
        yield from scanner.expect(">")
        if calls.enforced or not (yield from scanner.sees(_VALUE_END)):
            yield from scanner.accept("\n")
        scanner.release()
        calls.write(f"{separator}{dump_json(key)}: ")
        separator = ", "
        found = properties.get(key) if isinstance(properties, Mapping) else None
        schema = found if isinstance(found, Mapping) else {}
        types = _types(schema, tool.schema)
        if _is_unquoted(schema) if calls.enforced else types == {"string"}:
            calls.write('"')
            end = yield from scanner.until(ends, lambda text: calls.write(dump_json(text)[1:-1]))
            calls.write('"' if end else "")
        else:
            pieces: list[str] = []
            end = yield from scanner.until(ends, pieces.append)
            text = "".join(pieces)
            calls.write(text if calls.enforced else dump_json(_typed(text, types)))
        if not end:
            raise MismatchError
        yield from scanner.accept(_VALUE_END, "</parameter>")
        scanner.release()
    if not (yield from scanner.peek()):
        raise MismatchError
    calls.write("}")
    calls.end(scanner)


def _typed(text: str, types: set[str]) -> Json:
    """The value that `text` spells, as JSON or Python, if the schema takes it; else the text."""
    try:
        value = python_value(text)
    except ValueError:
        return text
    kinds = _KINDS.get(type(value), set())
    return value if kinds and ("string" not in types or kinds & types) else text


def _types(schema: Json, root: JsonObject, depth: int = 0) -> set[str]:
    """The JSON types that a schema names, looking through unions and local references."""
    if not isinstance(schema, Mapping) or depth > 4:
        return set()
    kind = schema.get("type")
    if kind is not None:
        return {str(name) for name in (kind if isinstance(kind, list) else [kind])}
    values = schema.get("enum", [schema.get("const")])
    if isinstance(values, list) and all(isinstance(value, str) for value in values):
        return {"string"}
    parts: list[Json] = []
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(alternatives := schema.get(key), list):
            parts += alternatives
    if isinstance(reference := schema.get("$ref"), str):
        target: Json = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        parts.append(target)
    return {name for part in parts for name in _types(part, root, depth + 1)}


def _is_unquoted(schema: JsonObject) -> bool:
    """Whether the grammar has this value as raw text: any string, or one of several lines."""
    if "enum" not in schema:
        return keywords(schema) == {"type"} and schema["type"] == "string"
    values = schema["enum"]
    return (
        keywords(schema) <= {"type", "enum"}
        and schema.get("type", "string") == "string"
        and isinstance(values, list)
        and bool(values)
        and all(isinstance(value, str) and "\n" not in value for value in values)
    )


def _grammar(lark: LarkWriter, parameter: Parameter) -> str:
    values = parameter.schema.get("enum")
    if not _is_unquoted(parameter.schema):
        value = f"{json_value(parameter.schema)} {literal(_VALUE_END)}"
    elif isinstance(values, list):
        value = one_of(literal(f"{text}{_VALUE_END}") for text in values)
    else:
        value = lark.text_through(_VALUE_END)
    head = literal(f"<parameter={parameter.name}>\n")
    return f'({head} {value} "\\n"){"" if parameter.required else "?"}'
