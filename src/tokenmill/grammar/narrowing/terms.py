"""A JSON schema as logic: a conjunction of terms, with its references resolved."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tokenmill.config.json import Json
from tokenmill.grammar.patterns.search import is_found
from tokenmill.grammar.work import spend

TYPES = ("null", "boolean", "number", "integer", "string", "array", "object")
ALL_TYPES = frozenset(TYPES)
NUMBERS = frozenset({"number", "integer"})


@dataclass(eq=False)
class Schema:
    """All its terms hold. Their order is that of an object's keys. Schemas may form cycles."""

    terms: Sequence["Term"] = ()

    @functools.cached_property
    def negated(self) -> "Schema":
        return Schema([Not(self)])


@dataclass(frozen=True, eq=False)
class Keywords:
    """The keywords of one schema that do not combine other schemas."""

    types: frozenset[str] = ALL_TYPES
    """With `number` it always has `integer`."""
    values: Mapping[str, Json] | None = None
    """Scalars from `enum` or `const`, by their `canonical` text."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """By keyword, such as `minimum` or `maxItems`."""
    multiple_of: float | None = None
    pattern: str | None = None
    absent_pattern: str | None = None
    format: str | None = None
    prefix_items: Sequence[Schema] = ()
    items: Schema | None = None
    contains: Schema | None = None
    unique_items: bool = False
    properties: Mapping[str, Schema] = field(default_factory=dict)
    pattern_properties: Mapping[str, Schema] = field(default_factory=dict)
    additional_properties: Schema | None = None
    unevaluated_properties: tuple[Schema, Schema] | None = None
    """The keyword's value, and the schema that has the keyword."""
    property_names: Schema | None = None
    required: Sequence[str] = ()
    unsupported: Sequence[str] = ()
    is_constant: bool = False
    """It describes an object from `enum` or `const`, and so evaluates none of its properties."""

    def of_property(self, name: str) -> list[Schema]:
        spend(len(self.pattern_properties) // 2)
        found = [self.properties[name]] if name in self.properties else []
        found += [s for pattern, s in self.pattern_properties.items() if is_found(pattern, name)]
        return found or ([self.additional_properties] if self.additional_properties else [])

    def of_item(self, index: int) -> list[Schema]:
        schema = self.prefix_items[index] if index < len(self.prefix_items) else self.items
        return [schema] if schema else []


@dataclass(frozen=True, eq=False)
class Choice:
    options: Sequence[Schema]
    rivals: Sequence[Schema] = ()
    """For a `oneOf`: each option again, in the form that the other options' values must break."""


@dataclass(frozen=True, eq=False)
class Not:
    schema: Schema


Term: TypeAlias = Schema | Keywords | Choice | Not

ALWAYS = Schema()
NEVER = Schema([Keywords(types=frozenset())])
ARRAY = frozenset({"array"})
OBJECT = frozenset({"object"})


def flatten(terms: Iterable[Term]) -> list[Keywords | Choice | Not]:
    """With nested conjunctions opened, and no term twice."""
    flat: list[Keywords | Choice | Not] = []
    for term in terms:
        flat += flatten(term.terms) if isinstance(term, Schema) else [term]
    spend(len(flat) // 2)
    return list(dict.fromkeys(flat))


def having(name: str, schema: Schema = ALWAYS) -> Keywords:
    properties = {} if schema is ALWAYS else {name: schema}
    return Keywords(OBJECT, properties=properties, required=[name])


def lacking(name: str) -> Keywords:
    return Keywords(properties={name: NEVER})
