"""Gemma 4's format, whose values are JSON with bare keys and a token for a quotation mark."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from tokenmill.config.json import Json, JsonObject
from tokenmill.frontend.chat.parsers.pythonic import python_value
from tokenmill.frontend.chat.parsers.scanner import MismatchError, Parse, Scanner, dump_json
from tokenmill.frontend.chat.parsers.tools import (
    NAME,
    Calls,
    Tool,
    ToolFormat,
    in_order,
    keywords,
    listed_strings,
    repeated,
    skip_closers,
)
from tokenmill.grammar.lark import LarkWriter, json_value, literal, one_of
from tokenmill.grammar.schema import UNIQUE_ITEMS

_QUOTE = '<|"|>'
_NOT_IN_KEY = r"""\s:,{}\[\]<"'"""
_KEY = re.compile(f"[^{_NOT_IN_KEY}]*")
_REST_OF_KEY = re.compile(r"[^\n:,{}<]*")
_MAX_DEPTH = 100
_SPACE = "[ ]"
"""Allowed within JSON, but not demanded: the model writes none after a comma."""


class Gemma4(ToolFormat):
    """`<|tool_call>call:f{a:<|"|>text<|"|>,b:[1,2]}<tool_call|>`, once per call."""

    openers = ("<|tool_call>",)
    other_markers = ("<tool_call|>", _QUOTE)
    after_opener = ("call:",)
    escaped = (
        *openers,
        *other_markers,
        *("<|tool>", "<tool|>", "<|tool_response>", "<tool_response|>"),
        *("<|think|>", "<|channel>", "<channel|>"),
    )
    text_beside_calls = False

    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        yield from scanner.expect("call:")
        tool = calls.tool((yield from scanner.run(NAME)))
        yield from scanner.whitespace()
        if not (yield from scanner.sees("{")):
            raise MismatchError
        calls.start(tool, scanner)
        yield from _value(scanner, calls, 0)
        calls.end(scanner)
        yield from skip_closers(scanner, "<tool_call|>")

    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        values, closer = _Values(lark), lark.marker("<tool_call|>")
        bodies = [f"{literal(f'call:{t.name}')} {values.arguments(t)} {closer}" for t in tools]
        return {"<|tool_call>": repeated(lark, bodies, lark.marker("<|tool_call>"), parallel)}

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        return "".join(f"<|tool_call>call:{name}{_written(a)}<tool_call|>" for name, a in calls)


def _written(value: Json) -> str:
    if isinstance(value, str) and _QUOTE not in value:
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        members = (f"{_written_key(key)}:{_written(value[key])}" for key in _sorted(value))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return dump_json(value)


def _written_key(key: str) -> str:
    return key if key and _KEY.fullmatch(key) else _written(key)


def _sorted(members: Mapping[str, object]) -> list[str]:
    """The template lists parameters in this order, and the model learned to keep it."""
    return sorted(members, key=str.lower)


def _value(scanner: Scanner, calls: Calls, depth: int) -> Parse[None]:
    """Pass on one value as JSON, while it arrives. JSON's own strings are read too."""
    start = yield from scanner.token(_QUOTE, "{", "[")
    scanner.release()
    if start == _QUOTE:
        yield from calls.stream_string((_QUOTE,), scanner)
        yield from scanner.expect(_QUOTE)
    elif not start:
        calls.write((yield from scanner.value(str if calls.enforced else _scalar)))
    elif depth == _MAX_DEPTH:
        raise MismatchError
    else:
        end, separator = "}" if start == "{" else "]", ""
        calls.write(start)
        while not (yield from scanner.token(end)):
            calls.write(separator)
            if start == "{":
                yield from _key(scanner, calls)
            yield from _value(scanner, calls, depth + 1)
            if (yield from scanner.expect(",", end)) == end:
                break
            scanner.release()
            separator = ", "
        calls.write(end)
    scanner.release()


def _key(scanner: Scanner, calls: Calls) -> Parse[None]:
    if (yield from scanner.sees(_QUOTE, '"', "'")):
        yield from _value(scanner, calls, 0)
    else:  # The template leaves even a key with spaces bare.
        calls.write(dump_json((yield from scanner.run(_REST_OF_KEY)).rstrip()))
    scanner.release()
    yield from scanner.expect(":")
    calls.write(": ")


def _scalar(text: str) -> str:
    """A word that is no literal is a string whose quotes the model has left out."""
    if not text:
        raise ValueError("no value")
    with contextlib.suppress(ValueError):
        return dump_json(python_value(text))
    return dump_json(text)


class _Values:
    """Writes the grammar of values in the model's own syntax, as far as their schemas only give
    types, lengths and listed strings. Any other part is JSON, which llguidance can check."""

    def __init__(self, lark: LarkWriter) -> None:
        self._lark = lark
        self._quote = lark.marker(_QUOTE)
        self._text = lark.rule(f"{self._quote} {lark.text_through(_QUOTE)}")
        number = json_value({"type": "number"})
        scalar = f'{self._text} | {number} | "true" | "false" | "null"'
        self._any = lark.recursive_rule(
            lambda value: f"{scalar} | {self._array(value)} | {self._object(value)}"
        )
        self._definitions: JsonObject = {}
        self._references: dict[str, str] = {}
        """The rule for each definition of the current tool."""

    def arguments(self, tool: Tool) -> str:
        self._definitions = {k: v for k, v in tool.schema.items() if k in ("$defs", "definitions")}
        self._references = {}
        is_plain = tool.parameters() is not None or keywords(tool.schema) == {"type"}
        own = self._members(tool.schema, 0) if is_plain else None
        return own or json_value(tool.schema, _SPACE, lead=f"call:{tool.name}")

    def _of(self, schema: JsonObject, lead: str, depth: int) -> str:
        """`lead` is the text before the value, where that is fixed."""
        is_json = depth > _MAX_DEPTH // 4 or self._may_have_sets(schema)
        own = None if is_json else self._own_syntax(schema, lead, depth + 1)
        return self._lark.rule(
            own or json_value({**schema, **self._definitions}, _SPACE, lead=lead)
        )

    def _may_have_sets(self, schema: JsonObject) -> bool:
        """Items are kept unique only within JSON."""
        text = dump_json([schema[key] for key in keywords(schema)] + [*keywords(schema)])
        text += dump_json(self._definitions) if '"$ref"' in text else ""
        return "uniqueItems" in text or UNIQUE_ITEMS in text

    def _own_syntax(self, schema: JsonObject, lead: str, depth: int) -> str | None:
        used = keywords(schema)
        if texts := listed_strings(schema):
            ends = (self._lark.literal_through(text, _QUOTE) for text in texts)
            return None if _QUOTE in "".join(texts) else f"{self._quote} {one_of(ends)}"
        match schema:
            case _ if not used:
                return self._any
            case {"$ref": str(reference)} if used == {"$ref"}:
                return self._references.get(reference) or self._definition(reference, depth)
            case {"anyOf": [_, *_] as options} if used == {"anyOf"}:
                if len(known := [o for o in options if isinstance(o, Mapping)]) == len(options):
                    return one_of(self._of(option, lead, depth) for option in known)
            case {"type": [_, *_] as kinds} if used <= {"type", "items"}:
                return one_of(self._of({**schema, "type": kind}, lead, depth) for kind in kinds)
            case {"type": "string"} if used <= {"type", "minLength", "maxLength"}:
                return self._string(schema)
            case {"type": "array"} if used <= {"type", "items", "minItems", "maxItems"}:
                items, size = schema.get("items", {}), _bounds(schema, "Items")
                if isinstance(items, Mapping) and size and size[1] != 0:
                    return self._array(self._of(items, "", depth), *size)
            case {"type": "object"}:
                return self._members(schema, depth)
        return None

    def _definition(self, reference: str, depth: int) -> str | None:
        section, _, name = reference.removeprefix("#/").partition("/")
        definitions = self._definitions.get(section)
        target = definitions.get(name) if isinstance(definitions, Mapping) else None
        if not isinstance(target, Mapping):
            return None

        def expression(rule: str) -> str:
            self._references[reference] = rule
            return self._of(target, "", depth)

        return self._lark.recursive_rule(expression)

    def _string(self, schema: JsonObject) -> str | None:
        size = _bounds(schema, "Length")
        if size == (0, None):
            return self._text
        if size is None or size[1] == 0 or not self._lark.is_token(_QUOTE):
            return None
        text = self._lark.text_without(_QUOTE, least=size[0], most=size[1])
        return f"{self._quote} {text} {self._quote}"

    def _array(self, item: str, least: int = 0, most: int | None = None) -> str:
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {"" if most == 1 else more}){"" if least else "?"} "]"'

    def _object(self, value: str) -> str:
        member = self._lark.rule(f'/[^{_NOT_IN_KEY}]+/ ":" {value}')
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _members(self, schema: JsonObject, depth: int) -> str | None:
        if keywords(schema) <= {"type", "additionalProperties"}:
            extra = schema.get("additionalProperties", True)
            if extra is True or isinstance(extra, Mapping):
                return self._object(self._of({} if extra is True else extra, "", depth))
        parameters = Tool("", schema, strict=False).parameters()
        if parameters is None:
            return None
        items = []
        for name in _sorted(by_name := {p.name: p for p in parameters}):
            key = f"{_written_key(name)}:"
            value = self._of(by_name[name].schema, key, depth)
            items.append((f"{self._lark.marker(key)} {value}", by_name[name].required))
        return f'"{{" {in_order(self._lark, items, ",")} "}}"'


def _bounds(schema: JsonObject, suffix: str) -> tuple[int, int | None] | None:
    """The least and the greatest size, or None if they are not plain numbers in that order."""
    least, most = schema.get(f"min{suffix}", 0), schema.get(f"max{suffix}")
    if type(least) is not int or not 0 <= least < 2**16:
        return None
    if most is None:
        return least, None
    return (least, most) if type(most) is int and least <= most < 2**16 else None
