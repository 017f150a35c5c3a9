"""Arguments as a tag for each parameter, in which a string has no quotes.

Only the schema tells `1` from `"1"`. Under the grammar, a value that is not a plain string is JSON,
and arguments that are more than a list of parameters are one JSON object.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.config.json import Json, JsonObject
from tokenmill.frontend.chat.parsers.pythonic import python_value
from tokenmill.frontend.chat.parsers.scanner import MismatchError, Parse, Scanner, dump_json
from tokenmill.frontend.chat.parsers.tools import Calls, Parameter, Tool, keywords, listed_strings
from tokenmill.grammar.lark import LarkWriter, json_value, literal, one_of

_KINDS: Mapping[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


@dataclass(frozen=True)
class ParameterTags:
    """A parameter is `opener`, its name, `after_name`, its value and `closer`."""

    opener: str
    after_name: tuple[str, ...]
    closer: str
    gap: str = "\n"
    """Between two tags of `after_name`, and after each parameter."""
    padding: str = ""
    """On both sides of a value."""
    other_ends: tuple[str, ...] = ()
    """What ends a value whose closer the model has left out."""

    def parse(self, tool: Tool, scanner: Scanner, calls: Calls, end: str) -> Parse[None]:
        """A call whose arguments come next. `end` is the tag after them, which stays unread."""
        yield from scanner.whitespace()
        if (yield from scanner.sees("{")):
            yield from calls.stream(tool, scanner)
            return
        if not (yield from scanner.sees(self.opener, end)):
            raise MismatchError
        calls.start(tool, scanner)
        calls.write("{")
        separator = ""
        while (yield from scanner.token(self.opener)):
            name = yield from scanner.run(self._name)
            for tag in self.after_name:
                yield from scanner.expect(tag)
            if calls.enforced or not (yield from scanner.sees(self._value_end)):
                yield from scanner.accept(self.padding)
            scanner.release()
            calls.write(f"{separator}{dump_json(name)}: ")
            separator = ", "
            yield from self._value(tool, name, scanner, calls)
            yield from scanner.accept(self._value_end, self.closer)
            scanner.release()
        if not (yield from scanner.peek()):
            raise MismatchError
        calls.write("}")
        calls.end(scanner)

    def grammar(self, lark: LarkWriter, tool: Tool, head: str) -> str:
        """What follows `head`, which names the tool."""
        parameters = tool.parameters()
        if parameters is None or not all(self._name.fullmatch(p.name) for p in parameters):
            return f"{json_value(tool.schema, lead=head)} {literal(self.gap)}"
        return " ".join(self._grammar(lark, parameter) for parameter in parameters)

    def write(self, arguments: Json) -> str:
        if not isinstance(arguments, Mapping):
            return dump_json(arguments) + self.gap
        return "".join(
            f"{self._head(name)}{value if isinstance(value, str) else dump_json(value)}"
            f"{self._value_end}{self.gap}"
            for name, value in arguments.items()
        )

    @property
    def _name(self) -> re.Pattern[str]:
        return re.compile(rf"[^<>\n{self.after_name[0][0]}]*")

    @property
    def _value_end(self) -> str:
        return self.padding + self.closer

    def _head(self, name: str) -> str:
        return f"{self.opener}{name}{self.gap.join(self.after_name)}{self.padding}"

    def _value(self, tool: Tool, name: str, scanner: Scanner, calls: Calls) -> Parse[None]:
        properties = tool.schema.get("properties")
        found = properties.get(name) if isinstance(properties, Mapping) else None
        schema = found if isinstance(found, Mapping) else {}
        if calls.enforced and not self._is_unquoted(schema):
            try:
                yield from scanner.value(str)
            finally:
                calls.write(scanner.release())
            return
        types, ends = _types(schema, tool.schema), [self._value_end]
        ends += () if calls.enforced else (self.closer, *self.other_ends)
        if calls.enforced or types == {"string"}:
            end = yield from calls.stream_string(tuple(ends), scanner)
        else:
            pieces: list[str] = []
            end = yield from scanner.until(tuple(ends), pieces.append)
            calls.write(dump_json(_typed("".join(pieces), types)))
        if not end:
            raise MismatchError

    def _is_unquoted(self, schema: JsonObject) -> bool:
        """Whether the grammar has this value as raw text: any string, or one of several lines."""
        if texts := listed_strings(schema):
            return not any("\n" in text or self.closer in text for text in texts)
        return keywords(schema) == {"type"} and schema["type"] == "string"

    def _grammar(self, lark: LarkWriter, parameter: Parameter) -> str:
        head, end = self._head(parameter.name), self._value_end
        if not self._is_unquoted(parameter.schema):
            value = f"{json_value(parameter.schema, lead=head)} {lark.marker(end)}"
        elif texts := listed_strings(parameter.schema):
            value = one_of(lark.literal_through(text, end) for text in texts)
        else:
            value = lark.text_through(end)
        return (
            f"({lark.marker(head)} {value} {literal(self.gap)}){'' if parameter.required else '?'}"
        )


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
