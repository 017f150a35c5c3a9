"""Reading JSON schemas, and the few rewrites that grammars need."""

import json
from collections.abc import Mapping

from tokenmill.config.json import Json, JsonObject
from tokenmill.grammar.constraint import ConstraintError

UNIQUE_ITEMS = "x-unique-items"
"""Stands for `uniqueItems` in a grammar: llguidance ignores it, and `sets` enforces it."""
HAS_SETS = "x-has-sets"
"""The first key of a schema that has `UNIQUE_ITEMS` somewhere."""
TOOL = "x-tool"
"""In a schema that has sets: the tool whose arguments it describes."""
LEAD = "x-lead"
"""In a schema that has sets: the text before its value."""
CLOSED = "x-closed"
"""Marks an `additionalProperties` that `closed` added, which does not count where a value must
break the schema."""

_MAX_DEPTH = 100
_COMBINING = (
    *("allOf", "anyOf", "oneOf", "$ref", "then", "else", "dependencies", "dependentSchemas"),
    *("patternProperties", "minProperties", "unevaluatedProperties"),
)
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")


def read_schema(source: object) -> JsonObject:
    """A schema from its text or its Python form, checked to be plain JSON."""
    try:
        parsed = json.loads(source.removeprefix("\ufeff")) if isinstance(source, str) else source
        schema: Json = json.loads(json.dumps(parsed, allow_nan=False, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConstraintError(f"the schema is not JSON: {error}") from error
    if _depth(schema) > _MAX_DEPTH:
        raise ConstraintError(f"the schema is nested more than {_MAX_DEPTH} deep")
    if schema is True:
        return {}
    if not isinstance(schema, Mapping):
        raise ConstraintError("the schema is not a JSON object")
    return schema


def canonical(value: Json) -> str:
    """The same text for values that JSON Schema calls equal, such as 1 and 1.0."""
    if isinstance(value, list):
        return f"[{','.join(map(canonical, value))}]"
    if isinstance(value, dict):
        members = sorted(f"{json.dumps(key)}:{canonical(item)}" for key, item in value.items())
        return f"{{{','.join(members)}}}"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def class_schema(cls: type) -> JsonObject:
    """The schema of a pydantic model, of version 2 or 1."""
    method = getattr(cls, "model_json_schema", None) or getattr(cls, "schema", None)
    if not callable(method):
        raise ConstraintError(
            f"{cls.__name__} is not a pydantic model; pass pydantic.TypeAdapter(...).json_schema()"
        )
    try:
        schema = method()
    except Exception as error:  # pydantic's own, which the offline engine does not import.
        raise ConstraintError(f"{cls.__name__} has no JSON schema: {error}") from error
    return read_schema(schema)


def _depth(value: Json) -> int:
    level, depth = [value], 0
    while level := [
        child
        for item in level
        if isinstance(item, dict | list)
        for child in (item.values() if isinstance(item, dict) else item)
    ]:
        depth += 1
    return depth


def _as_dict(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def closed(schema: JsonObject) -> JsonObject:
    """Forbid keys beyond `properties`, unless the schema allows or requires such keys."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not any(key in schema for key in ("additionalProperties", *_COMBINING))
    ):
        return {**schema, "additionalProperties": False, CLOSED: True}
    return schema


def reopened(schema: JsonObject) -> JsonObject:
    """Undoes `closed`."""
    if schema.get(CLOSED) is not True:
        return schema
    return {key: schema[key] for key in schema if key not in (CLOSED, "additionalProperties")}


def closed_everywhere(schema: JsonObject) -> JsonObject:
    """`closed` at every depth. The parts of an `allOf` stay open to each other's keys."""

    def visit(value: Json) -> Json:
        if isinstance(value, list):
            return [visit(item) for item in value]
        return closed_everywhere(value) if isinstance(value, Mapping) else value

    result = dict(closed(schema))
    for key, value in schema.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, Mapping):
            result[key] = {name: visit(item) for name, item in value.items()}
        elif key in _SCHEMAS:
            result[key] = visit(value)
    return result
