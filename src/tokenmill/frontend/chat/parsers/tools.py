"""The tools of a request, and what every tool call format has in common."""

import re
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.parsers.events import Arguments, CallStart, Event
from tokenmill.frontend.chat.parsers.scanner import MismatchError, Parse, Scanner, dump_json
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.lark import LarkWriter, literal, one_of
from tokenmill.grammar.schema import CLOSED, closed, closed_everywhere, read_schema

NAME = re.compile(r"[\w.:/-]*")
"""What every format can carry as a tool's name."""

THINK_TAGS = ("<think>", "</think>")

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", CLOSED}
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')


class Parameter(NamedTuple):
    name: str
    schema: JsonObject
    """Stands alone: it has the definitions of the tool's schema."""
    required: bool


@dataclass(frozen=True)
class Tool:
    name: str
    schema: JsonObject
    """Of the arguments, which are always an object."""
    strict: bool

    def loosened(self) -> "Tool":
        """The same tool, without the parts of its schema that cannot be enforced."""
        from tokenmill.grammar.narrowing.rewrite import loosened  # Slow to import.

        schema = loosened(self.schema)
        return self.relaxed() if schema is None else Tool(self.name, schema, strict=False)

    def relaxed(self) -> "Tool":
        """The same tool with a schema that can always be enforced: names and outer types only."""
        parameters = self.parameters()
        if parameters is None:
            return Tool(self.name, {"type": "object"}, strict=False)
        properties: JsonObject = {
            name: {"type": schema["type"]} if schema.get("type") in _TYPES else {}
            for name, schema, _ in parameters
        }
        required = [parameter.name for parameter in parameters if parameter.required]
        schema = closed({"type": "object", "properties": properties, "required": required})
        return Tool(self.name, schema, strict=False)

    def parameters(self) -> list[Parameter] | None:
        """The schema taken apart, if it says no more than which parameters there are."""
        schema = self.schema
        properties, required = schema.get("properties"), schema.get("required", [])
        known = {"type", "properties", "required", "additionalProperties"}
        if (
            not isinstance(properties, Mapping)
            or not isinstance(required, list)
            or not all(isinstance(name, str) and name in properties for name in required)
            or schema.get("additionalProperties") is not False
            or not keywords(schema) <= known
            or _OTHER_REFERENCE.search(dump_json(schema))
        ):
            return None
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        parameters = []
        for name, own in properties.items():
            if not isinstance(own, Mapping) or any(key in own for key in _DEFINITIONS):
                return None
            parameters.append(Parameter(name, {**own, **definitions}, name in required))
        return parameters


def keywords(schema: JsonObject) -> set[str]:
    """The keys of a schema that restrict its values."""
    return schema.keys() - _ANNOTATIONS - set(_DEFINITIONS)


def listed_strings(schema: JsonObject) -> list[str]:
    """The values of a schema that only lists strings. Any other schema has none."""
    values = schema.get("enum")
    if keywords(schema) <= {"type", "enum"} and schema.get("type", "string") == "string":
        texts = [v for v in values if isinstance(v, str)] if isinstance(values, list) else []
        if texts == values:
            return texts
    return []


def read_tools(definitions: Sequence[JsonObject]) -> dict[str, Tool]:
    """Tools by name, from their form in OpenAI's chat API."""
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        try:
            tool = _read_tool(definition)
            if tools.setdefault(tool.name, tool) != tool:
                raise ConstraintError(f"another tool is named {tool.name!r} too")
        except ConstraintError as error:
            message = f"tools[{index}]: {error}"
            match definition:  # An API may have left out or unpacked the tools before it.
                case {"function": {"name": str(name)}}:
                    message += f" (the function {name[:200]!r})"
            raise InvalidRequestError(message, "tools") from error
    return tools


def _read_tool(definition: JsonObject) -> Tool:
    function = definition.get("function")
    if definition.get("type") not in ("function", None) or not isinstance(function, Mapping):
        raise ConstraintError("only tools of type 'function' are supported")
    name = function.get("name")
    if not isinstance(name, str) or not name or not NAME.fullmatch(name):
        raise ConstraintError("a function needs a name of letters, digits and any of _ - . : /")
    schema = read_schema(function.get("parameters") or {"properties": {}})
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise ConstraintError("parameters must be the schema of an object")
    schema = closed_everywhere({**schema, "type": "object"})
    return Tool(name, schema, function.get("strict") is True)


class Calls:
    """Receives the calls that a format finds in one reply."""

    def __init__(
        self,
        tools: Mapping[str, Tool],
        emit: Callable[[Event], None],
        new_id: Callable[[], str],
        *,
        enforced: bool,
    ) -> None:
        self.enforced = enforced
        """Whether the format's grammar shaped the text."""
        self.count = 0
        self.unfinished = False
        self._tools = tools
        self._emit = emit
        self._new_id = new_id

    def tool(self, name: Json) -> Tool:
        """Text that names no tool of the request is not a call."""
        if not isinstance(name, str) or name not in self._tools:
            raise MismatchError
        return self._tools[name]

    def start(self, tool: Tool, scanner: Scanner) -> None:
        """Commit to a call: what was read so far can no longer become content."""
        scanner.release()
        self._emit(CallStart(self.count, self._new_id(), tool.name))
        self.count += 1
        self.unfinished = True

    def write(self, text: str) -> None:
        if text:
            self._emit(Arguments(self.count - 1, text))

    def end(self, scanner: Scanner) -> None:
        scanner.release()
        self.unfinished = False

    def whole(self, tool: Tool, arguments: str, scanner: Scanner) -> None:
        self.start(tool, scanner)
        self.write(arguments)
        self.end(scanner)

    def stream(self, tool: Tool, scanner: Scanner) -> Parse[None]:
        """A call whose arguments come next, as a JSON object."""
        yield from scanner.whitespace()
        if not (yield from scanner.sees("{")):
            raise MismatchError
        self.start(tool, scanner)
        yield from scanner.bracketed(self.write)
        self.end(scanner)

    def stream_string(self, ends: tuple[str, ...], scanner: Scanner) -> Parse[str]:
        """Raw text as a JSON string, up to the first of `ends`. Returns that one, unread, or ""."""
        self.write('"')
        end = yield from scanner.until(ends, lambda text: self.write(dump_json(text)[1:-1]))
        self.write('"' if end else "")
        return end


class ToolFormat(ABC):
    """One way to write calls: how to read it, how to enforce it, and how to write it."""

    openers: tuple[str, ...]
    """Markers that begin calls, the usual one first."""
    other_markers: tuple[str, ...] = ()
    after_opener: tuple[str, ...] = ()
    """How a call goes on after an opener, if not with a bracket or the tool's name."""
    escaped: tuple[str, ...] = ()
    """Markers that are ordinary text in user and tool messages, as the turn tokens are."""
    bare_start = ""
    """The character with which calls may begin a reply without any opener."""
    one_call_per_turn = False
    """Whether the format's chat templates refuse a message with several calls."""
    text_follows_calls = False
    """Whether the format's models write their calls first, and then any text."""
    text_beside_calls = True
    """Whether the format's chat templates have a place for the text of a message with calls."""
    result_follows_each_call = False
    """Whether they take one call to a message, and then its result."""

    @abstractmethod
    def parse(self, scanner: Scanner, calls: Calls, opener: str) -> Parse[None]:
        """Read what follows `opener`, which may be "". What it leaves unreleased is content."""

    @abstractmethod
    def grammar(self, lark: LarkWriter, tools: Sequence[Tool], parallel: bool) -> dict[str, str]:
        """What follows each opener: one call, or with `parallel` one or more.

        The key "" has the calls without an opener. Their first literal must cover one of the
        `bare_prefixes`, or llguidance's greedy lexer would take it for the start of plain text.
        """

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        """(name, arguments) pairs as the model would write them."""

    def bare_prefixes(self, tools: Sequence[Tool]) -> tuple[str, ...]:
        """How the grammar's calls without an opener begin."""
        return ()

    def new_id(self) -> str:
        return "call_" + random_letters(24)

    def history_id(self, call_id: str, name: str, index: int) -> str:
        """The id of an earlier call, as the chat template accepts it. `index` counts the calls of
        the whole conversation."""
        return call_id


def unreadable_arguments(text: str) -> dict[str, Json]:
    """Keeps arguments that are not JSON, for places that take only an object."""
    return {"INVALID_JSON": text}


def skip_closers(scanner: Scanner, *closers: str) -> Parse[None]:
    """Drop each of these, in this order, that the model has not forgotten."""
    for closer in closers:
        if (yield from scanner.token(closer)):
            scanner.release()


def random_letters(count: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(count))


def repeated(lark: LarkWriter, calls: Sequence[str], separator: str, parallel: bool) -> str:
    """Any one of `calls`; with `parallel`, any number of them with a separator between."""
    call = lark.rule(one_of(calls))
    return f"{call} ({separator} {call})*" if parallel else call


def in_order(lark: LarkWriter, items: Sequence[tuple[str, bool]], separator: str) -> str:
    """(expression, required) items in their order, with a separator between those present."""
    first = later = '""'
    for expression, required in reversed(items):
        item = lark.rule(expression)
        present = f"{item} {later}"
        first = lark.rule(present if required else one_of([present, first]))
        later = lark.rule(f"({literal(separator)} {item}){'' if required else '?'} {later}")
    return first
