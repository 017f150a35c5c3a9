"""Finds the schemas with sets in a grammar, and follows them down to a value's parts."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tokenmill.config.json import Json, JsonObject
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.schema import HAS_SETS, LEAD, TOOL, UNIQUE_ITEMS

_SCHEMA = re.compile(rf'%json (?=\{{"{HAS_SETS}": true)')
_LITERAL = re.compile(r'(?<!\\)("(?:\\.|[^"\\])*") $')
_MAX_LEAD = 400


@dataclass(frozen=True, eq=False)
class Shape:
    """One alternative for an array or an object, in a schema that `narrowed` wrote."""

    schema: JsonObject
    definitions: JsonObject

    @property
    def is_set(self) -> bool:
        return UNIQUE_ITEMS in self.schema

    @property
    def item_schemas(self) -> list[Json]:
        return [*_list(self.schema.get("prefixItems")), self.schema.get("items", True)]

    def of_item(self, index: int) -> Iterator["Shape"]:
        schemas = self.item_schemas
        return _shapes(schemas[min(index, len(schemas) - 1)], self.definitions)

    def of_property(self, name: str) -> Iterator["Shape"]:
        """A key that is not named may be of any pattern."""
        by_pattern = _map(self.schema.get("patternProperties")).values()
        others = {"anyOf": [*by_pattern, self.schema.get("additionalProperties")]}
        return _shapes(_map(self.schema.get("properties")).get(name, others), self.definitions)


@dataclass(frozen=True)
class Root:
    lead: bytes
    """The text before the value, as far as the grammar spells it out, such as a tool's name."""
    shapes: Sequence[Shape]
    tool: bytes
    """The name in the call object, if the value is its arguments."""


@functools.lru_cache(16)
def roots_with_sets(grammar: str) -> Sequence[Root]:
    """One for each expression from `json_value` that has a set."""
    roots = []
    for found in _SCHEMA.finditer(grammar):
        literal = _LITERAL.search(grammar, max(found.start() - _MAX_LEAD, 0), found.start())
        try:
            schema, _ = json.JSONDecoder().raw_decode(grammar, found.end())
            tool = str(schema.get(TOOL, "")).encode()
            spelled = json.loads(literal[1]) if literal else ""
            lead = str(schema.get(LEAD, spelled)).encode().rstrip()
        except (ValueError, RecursionError) as error:
            raise ConstraintError(f"{HAS_SETS} is reserved") from error
        roots.append(Root(lead, root_shapes(schema), tool))
    return roots


def root_shapes(document: JsonObject) -> list[Shape]:
    return list(_shapes(document, _map(document.get("$defs"))))


def _shapes(schema: Json, definitions: JsonObject) -> Iterator[Shape]:
    pending, seen = [schema], set[int]()
    while pending:
        if (each := _map(pending.pop())) and id(each) not in seen:
            seen.add(id(each))
            pending += [*_list(each.get("anyOf")), *_list(each.get("allOf"))]
            pending.append(definitions.get(str(each.get("$ref")).removeprefix("#/$defs/")))
            if each.get("type") in ("array", "object"):
                yield Shape(each, definitions)


def _map(value: Json) -> JsonObject:
    return value if isinstance(value, Mapping) else {}


def _list(value: Json) -> Sequence[Json]:
    return value if isinstance(value, list) else ()
