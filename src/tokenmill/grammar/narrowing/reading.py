"""Reads a schema of any draft into terms. Nothing is narrowed yet, so terms can be negated."""

import contextlib
import json
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT3, DRAFT4, DRAFT202012, specification_with

from tokenmill.config.json import Json, JsonObject
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.narrowing.terms import (
    ALL_TYPES,
    ALWAYS,
    ARRAY,
    NEVER,
    NUMBERS,
    OBJECT,
    Choice,
    Keywords,
    Not,
    Schema,
    Term,
    having,
    lacking,
)
from tokenmill.grammar.schema import CLOSED, UNIQUE_ITEMS, canonical, reopened
from tokenmill.grammar.work import spend

if TYPE_CHECKING:
    from referencing._core import Resolver

_T = TypeVar("_T")
_STEPS_TO_READ = 5
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "maxContains", "unevaluatedItems")
_NOUNS: Mapping[type, str] = {str: "a string", list: "an array", dict: "an object"}
_ASSERTIONS = {
    *_SIZES,
    *_BOUNDS,
    *_BOUNDS.values(),
    *_UNSUPPORTED,
    *("type", "multipleOf", "pattern", "format", "required", "propertyNames"),
    *("prefixItems", "items", "contains", "uniqueItems", UNIQUE_ITEMS),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
}


def read_terms(document: JsonObject, *, loose: bool) -> Schema:
    """With `loose`, a subschema that cannot be read allows anything, and `oneOf` is `anyOf`."""
    return _Reader(document, loose).read()


class _Reader:
    """Works through a queue, since a chain of references may be longer than Python's stack."""

    def __init__(self, document: JsonObject, loose: bool) -> None:
        self._document = document
        self._loose = loose
        default = DRAFT4 if isinstance(document.get("id"), str) else DRAFT202012
        self._draft = specification_with(str(document.get("$schema")), default)
        root = self._draft.create_resource(document)
        base = self._id(document) or ""
        # A registry without a way to retrieve documents reads no file and no URL.
        self._resolver = Registry[Json]().with_resource(base, root).resolver(base)
        self._has_closed = CLOSED in json.dumps(document)
        self._reopens = False
        self._schemas: dict[tuple[int, bool], Schema] = {}
        self._queue: list[tuple[JsonObject, Schema, Resolver[Json], bool]] = []

    def read(self) -> Schema:
        root = self._schema(self._document, self._resolver)
        while self._queue:
            source, schema, self._resolver, self._reopens = self._queue.pop()
            spend(_STEPS_TO_READ)
            source = reopened(source) if self._reopens else source
            try:
                schema.terms = [*self._terms(source, schema), *self._conditions(source)]
            except ConstraintError:
                if not self._loose:
                    raise
        return root

    def _id(self, source: JsonObject) -> str | None:
        named = all(isinstance(source.get(key, ""), str) for key in ("id", "$id"))
        return self._draft.create_resource(source).id() if named else None

    def _schema(self, source: Json, resolver: "Resolver[Json]", *, negated: bool = False) -> Schema:
        """A schema that may be negated is read without `closed`, which makes it easier to break."""
        if isinstance(source, bool):
            return ALWAYS if source else NEVER
        if not isinstance(source, dict):
            raise ConstraintError(f"{reprlib.repr(source)} stands where a schema should")
        reopens = self._reopens or (negated and self._has_closed)
        if (key := (id(source), reopens)) not in self._schemas:
            self._schemas[key] = schema = Schema()
            self._queue.append((source, schema, resolver, reopens))
        return self._schemas[key]

    def _child(self, source: Json, *, negated: bool = False) -> Schema:
        resolver = self._resolver
        if isinstance(source, dict) and self._id(source):
            with _resolving(self._id(source)):
                resolver = resolver.in_subresource(self._draft.create_resource(source))
        return self._schema(source, resolver, negated=negated)

    def _optional(self, source: JsonObject, key: str) -> Schema | None:
        return self._child(source[key]) if key in source else None

    def _map(self, source: JsonObject, key: str) -> dict[str, Schema]:
        return {name: self._child(each) for name, each in (_get(source, key, dict) or {}).items()}

    def _list(self, source: JsonObject, key: str, *, negated: bool = False) -> list[Schema]:
        return [self._child(each, negated=negated) for each in _get(source, key, list) or ()]

    def _terms(self, source: JsonObject, schema: Schema) -> Iterator[Term]:
        """In the order of the keywords. The plain ones are one term, where properties are named."""
        plain = [self._keywords(source, schema)] if source.keys() & _ASSERTIONS else []
        for key, value in source.items():
            if plain and key in ("properties", "additionalProperties"):
                yield plain.pop()
            elif key == "const":
                yield _listing([value])
            elif key == "enum":
                yield _listing(_get(source, key, list) or ())
            elif key == "allOf":
                yield from self._list(source, key)
            elif key == "oneOf" and not self._loose:
                yield Choice(self._list(source, key), self._list(source, key, negated=True))
            elif key in ("anyOf", "oneOf"):
                yield Choice(self._list(source, key))
            elif key == "$ref":
                with _resolving(value):
                    target = self._resolver.lookup(_get(source, key, str) or "#")
                yield self._schema(target.contents, target.resolver)
        yield from plain

    def _conditions(self, source: JsonObject) -> Iterator[Term]:
        match source:
            case {"discriminator": {"propertyName": str(tag)}} if {"oneOf", "anyOf"} & {*source}:
                yield Keywords(required=[tag])
        if self._loose:
            return
        if "not" in source:
            yield Not(self._child(source["not"], negated=True))
        if "if" in source and source.keys() & {"then", "else"}:
            test = self._child(source["if"], negated=True)
            then, other = (self._child(source.get(key, True)) for key in ("then", "else"))
            yield Choice([Schema([test, then]), Schema([Not(test), other])])
        for key in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needed in (_get(source, key, dict) or {}).items():
                then_ = (
                    Keywords(required=_names([needed] if isinstance(needed, str) else needed, key))
                    if isinstance(needed, list | str)
                    else self._child(needed)
                )
                yield Choice([Schema([lacking(name)]), Schema([having(name), then_])])

    def _keywords(self, source: JsonObject, schema: Schema) -> Keywords:
        is_old_tuple = isinstance(source.get("items"), list)
        unevaluated = self._optional(source, "unevaluatedProperties")
        unsupported = [key for key in _UNSUPPORTED if source.get(key, True) is not True]
        if "contains" in source and source.get("minContains", 1) != 1:
            unsupported.append("minContains")
        return Keywords(
            types=_types(source),
            limits=_limits(source),
            multiple_of=_number(source, "multipleOf"),
            pattern=_get(source, "pattern", str),
            format=_get(source, "format", str),
            prefix_items=self._list(source, "items" if is_old_tuple else "prefixItems"),
            items=self._optional(source, "additionalItems" if is_old_tuple else "items"),
            contains=None if "minContains" in unsupported else self._optional(source, "contains"),
            unique_items=bool(source.get("uniqueItems") or source.get(UNIQUE_ITEMS)),
            properties=self._map(source, "properties"),
            pattern_properties=self._map(source, "patternProperties"),
            additional_properties=self._optional(source, "additionalProperties"),
            unevaluated_properties=(unevaluated, schema) if unevaluated else None,
            property_names=self._optional(source, "propertyNames"),
            required=_required(source, is_draft_3=self._draft is DRAFT3),
            unsupported=() if self._loose else unsupported,
        )


@contextlib.contextmanager
def _resolving(reference: Json) -> Iterator[None]:
    """`referencing` trusts a document to be well formed, and fails in many ways if it is not."""
    try:
        yield
    except (Unresolvable, AttributeError, TypeError, ValueError) as error:
        raise ConstraintError(f"the reference {reference!r} is not within the schema") from error


def _listing(values: Sequence[Json]) -> Schema:
    """The schema of exactly these values. Arrays and objects are described part by part."""
    scalars = {canonical(value): value for value in values if not isinstance(value, list | dict)}
    options = [Keywords(values=scalars)] if scalars or not values else []
    for value in values:
        if isinstance(value, list):
            size = {"minItems": len(value), "maxItems": len(value)}
            items = [_listing([item]) for item in value]
            options.append(Keywords(ARRAY, limits=size, prefix_items=items, items=NEVER))
        elif isinstance(value, dict):
            named = {name: _listing([item]) for name, item in value.items()}
            exact = Keywords(OBJECT, properties=named, required=[*named], is_constant=True)
            options.append(replace(exact, additional_properties=NEVER))
    return Schema(options if len(options) == 1 else [Choice([Schema([o]) for o in options])])


def _get(source: JsonObject, key: str, kind: type[_T]) -> _T | None:
    if key not in source:
        return None
    if not isinstance(value := source[key], kind):
        raise ConstraintError(f"{key} must be {_NOUNS[kind]}, got {reprlib.repr(value)}")
    return value


def _number(source: JsonObject, key: str) -> float | None:
    value = source.get(key)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ConstraintError(f"{key} must be a number, got {reprlib.repr(value)}")
    if abs(value) > sys.float_info.max:
        raise ConstraintError(f"{key} is beyond the range of a float")
    return value


def _names(value: Json, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ConstraintError(f"{key} must be an array of strings, got {reprlib.repr(value)}")
    return value


def _required(source: JsonObject, *, is_draft_3: bool) -> Sequence[str]:
    """Draft 3 marks a property as required within the property's own schema."""
    listed = source.get("required", [])
    marked = [
        name
        for name, schema in (_get(source, "properties", dict) or {}).items()
        if is_draft_3 and isinstance(schema, dict) and schema.get("required") is True
    ]
    return marked if isinstance(listed, bool) else [*_names(listed, "required"), *marked]


def _types(source: JsonObject) -> frozenset[str]:
    given = source.get("type", "any")
    types = frozenset(_names([given] if isinstance(given, str) else given, "type"))
    if unknown := types - ALL_TYPES - {"any"}:
        raise ConstraintError(f"{min(unknown)!r} is not a type")
    return ALL_TYPES if "any" in types else types | NUMBERS if "number" in types else types


def _limits(source: JsonObject) -> dict[str, float]:
    limits = {key: _number(source, key) for key in _SIZES}
    for key, size in limits.items():
        if size is not None and (size < 0 or size % 1):
            raise ConstraintError(f"{key} must be a whole number, got {size}")
    limits = {key: size and int(size) for key, size in limits.items()}
    for key, exclusive in _BOUNDS.items():
        if isinstance(flag := source.get(exclusive), bool):  # Draft 4.
            limits[exclusive if flag else key] = _number(source, key)
        else:
            limits[key], limits[exclusive] = _number(source, key), _number(source, exclusive)
    return {key: limit for key, limit in limits.items() if limit is not None}
