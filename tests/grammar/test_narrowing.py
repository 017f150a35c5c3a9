"""Narrowed schemas against the `jsonschema` package."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.matcher import BYTES_END, byte_constraint
from tokenmill.grammar.narrowing.rewrite import loosened, narrowed
from tokenmill.grammar.schema import closed_everywhere
from tokenmill.grammar.work import bounded_request

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def taken(schema, values):
    start = byte_constraint(narrowed(schema))

    def takes(value):
        constraint = start.fork()
        try:
            for token_id in [*json.dumps(value, separators=(",", ":")).encode(), BYTES_END]:
                constraint.advance(token_id)
        except ConstraintError:
            return False
        return True

    return [value for value in values if takes(value)]


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


OBJECTS = [{}, {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": "x"}, {"a": 1, "b": 1, "c": 1}]
SCALARS = [None, True, False, 0, 1, 2, 5, "", "a", "ab", "b", [], {}]
ABC = record(a=INTEGER, b=INTEGER, c=INTEGER)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"propertyNames": STRING, "uniqueItems": False, "if": INTEGER, "x": 1}, OBJECTS),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER}, OBJECTS),
        ({"propertyNames": {"pattern": "^[ab]", "maxLength": 1}}, [*OBJECTS, {"ab": 1}]),
        ({**ABC, "propertyNames": {"not": {"const": "b"}}}, OBJECTS),
        ({"patternProperties": {"a": INTEGER, ".": {"maximum": 0}}}, [*OBJECTS, {"a": 0}]),
        ({**ABC, "minProperties": 2}, OBJECTS),
        ({**ABC, "maxProperties": 2}, OBJECTS),
        ({**ABC, "minProperties": 1, "maxProperties": 1, "additionalProperties": False}, OBJECTS),
        ({**ABC, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, OBJECTS),
        ({**ABC, "not": {"required": ["a", "b"]}}, OBJECTS),
        ({**ABC, "dependentRequired": {"a": ["b"]}}, OBJECTS),
        ({**DRAFT_7, **ABC, "dependencies": {"b": {"required": ["c"]}}}, OBJECTS),
        ({**ABC, "if": record("a", a={"const": 1}), "then": {"required": ["b"]}}, OBJECTS),
        (
            {"allOf": [record(a={})], "anyOf": [record(b={})], "unevaluatedProperties": False},
            OBJECTS,
        ),
        (
            {"oneOf": [{"type": "integer", "minimum": 1}, {"type": "integer", "maximum": 2}]},
            SCALARS,
        ),
        ({"oneOf": [{**STRING, "pattern": "a"}, {**STRING, "pattern": "b"}]}, SCALARS),
        ({"oneOf": [{"enum": [1, 2, "a"]}, {"enum": [2.0, True]}]}, SCALARS),
        ({"not": {"enum": ["a", 1, True, None]}}, SCALARS),
        ({"not": {"enum": [[1], {"a": 1}]}, "properties": {"a": {}}}, [[1], [2], [], {"a": 1}, {}]),
        ({"enum": [[1, "a"], {"a": [1]}, 2], "maxItems": 1}, [[1, "a"], {"a": [1]}, {"a": []}, 2]),
        ({"enum": [{"a": 1}, {}], "unevaluatedProperties": False}, OBJECTS),
        ({"not": {"type": ["null", "string"]}}, SCALARS),
        ({"anyOf": [{"not": {}}, STRING]}, SCALARS),
        ({"type": "array", "contains": STRING}, [[], [1], ["a"], [1, "a", 2]]),
        ({"type": "array", "not": {"contains": STRING}}, [[], [1], ["a"], [1, "a", 2]]),
        ({**DRAFT_4, **INTEGER, "minimum": 1, "exclusiveMinimum": True}, SCALARS),
        ({**DRAFT_7, "items": [INTEGER], "additionalItems": False}, [[1], [1, 1], ["a"]]),
        (record(a={"not": {"const": 1}}, b={"$ref": "#/properties/a"}), [*OBJECTS, {"b": 2}]),
        ({"$defs": {"x": {"$anchor": "x", **INTEGER}}, "$ref": "#x"}, SCALARS),
        ({"$defs": {"unused": {"$ref": "other.json"}}, **INTEGER}, SCALARS),
        ({**STRING, "format": "path"}, SCALARS),
    ],
)
def test_exactly_the_valid_values_are_taken(schema, values):
    validator = validator_for(schema)(schema)
    valid = [value for value in values if validator.is_valid(value)]
    assert valid
    assert taken(schema, values) == valid


def test_only_draft_3_requires_a_property_from_within():
    schema, draft_3 = (
        {"properties": {"a": {"required": True}}},
        "http://json-schema.org/draft-03/schema#",
    )
    assert taken(schema, OBJECTS[:2]) == [{}, {"a": 1}]
    assert taken({**schema, "$schema": draft_3}, OBJECTS[:2]) == [{"a": 1}]


def test_formats_tell_branches_apart():
    schema = {**STRING, "oneOf": [{"format": name} for name in ("hostname", "ipv4", "ipv6")]}
    # An address of version 4 is a host name too, so it fits two branches.
    assert taken(schema, ["a.b", "::1", "1.2.3.4", "a b"]) == ["a.b", "::1"]


def random_schema(rng, depth):
    def sub():
        return random_schema(rng, depth - 1)

    def name():
        return rng.choice("ab")

    leaves = [
        lambda: {"type": rng.sample(["null", "integer", "number", "string", "array", "object"], 3)},
        lambda: {"enum": rng.sample([*SCALARS, {"a": 1}], 4)},
        lambda: {rng.choice(["minimum", "exclusiveMaximum", "multipleOf"]): rng.choice([1, 2])},
        lambda: {rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): 1},
        lambda: {"pattern": rng.choice(["a", "^b", "^(?!ab)"])},
        lambda: {"required": [name()]},
        lambda: {"dependentRequired": {name(): [name()]}},
    ]
    branches = [
        lambda: {rng.choice(["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]): [sub(), sub()]},
        lambda: {rng.choice(["not", "not", "items", "contains", "propertyNames"]): sub()},
        lambda: {rng.choice(["additionalProperties", "unevaluatedProperties"]): sub()},
        lambda: {rng.choice(["properties", "properties", "patternProperties"]): {name(): sub()}},
        lambda: {"if": sub(), "then": sub(), "else": sub()},
    ]
    makers = rng.sample(leaves + branches * 3 if depth else leaves, rng.choice([1, 2]))
    return {key: value for make in makers for key, value in make().items()}


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_invalid_value_is_ever_taken(count):
    values = [*SCALARS, 1.5, *OBJECTS, {"b": "a", "a": 2}, {"ab": None}, {"a": {"b": 1}}]
    values += [[1], ["a"], [2, "b"], [[], None]]
    rng, num_valid, num_taken = random.Random(0), 0, 0
    for _ in range(count):
        schema = random_schema(rng, 2)
        is_valid = Draft202012Validator(schema).is_valid
        num_valid += sum(map(is_valid, values))
        try:
            accepted = taken(schema, values)
        except ConstraintError:
            continue
        assert [value for value in accepted if not is_valid(value)] == [], schema
        num_taken += len(accepted)
    assert num_taken > 0.85 * num_valid


def test_long_chains_and_wide_unions():
    chain = {str(i): record(next={"$ref": f"#/$defs/{i + 1}"}) for i in range(1200)}
    schema = {"$ref": "#/$defs/0", "$defs": {**chain, "1200": INTEGER}}
    assert taken(schema, [{"next": {}}, {"next": 1}]) == [{"next": {}}]
    assert taken({"oneOf": [{"const": i, "title": "x"} for i in range(1000)]}, [999, 1000]) == [999]
    tagged = {"oneOf": [record("tag", tag={"const": i}) for i in range(400)]}
    assert taken(tagged, [{"tag": 399}, {}]) == [{"tag": 399}]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"oneOf": [INTEGER, {"type": "number"}]}), 'write "anyOf"'),
        (record("a", a={**INTEGER, "minimum": 2, "maximum": 1}), "'a' can have no value: minimum"),
        ({"contains": INTEGER, "maxContains": 1}, "maxContains is not supported"),
        ({"properties": []}, "properties must be an object"),
        ({"items": 3}, "3 stands where a schema should"),
        ({"minimum": 10**400}, "minimum is beyond the range"),
        ({"maxLength": "3"}, "maxLength must be a number"),
        ({"dependentRequired": {f"a{i}": [f"b{i}"] for i in range(40)}}, "too many combinations"),
    ],
)
def test_refusals_name_their_cause(schema, cause):
    with bounded_request(10_000), pytest.raises(ConstraintError, match=re.escape(cause)):
        narrowed(schema)


def test_thousands_of_optional_keys_are_refused_before_they_are_compiled():
    with pytest.raises(ConstraintError, match="more than 2000 optional properties"):
        narrowed(record(**{f"p{i}": INTEGER for i in range(2001)}))


@pytest.mark.parametrize(
    "schema",
    [
        {**INTEGER, "minimum": 1, "format": None, "required": None, "items": None},
        {"$ref": "http://json-schema.org/draft-07/schema#/definitions/nonNegativeInteger"},
        {"anyOf": [{"$ref": "#"}, {**INTEGER, "minimum": 0}]},
        {"anyOf": [{"const": i} for i in range(100)]},
    ],
)
def test_a_schema_that_llguidance_takes_as_it_is_is_never_refused(schema):
    with bounded_request(100):
        assert taken(schema, [-1, 1, "a"]) == [1]


def test_the_schemas_of_a_request_share_a_bound_whatever_is_cached():
    schemas = [{"not": {"const": i}} for i in range(100)]
    counts = []
    for _ in range(2):
        with bounded_request(200):
            kept = [schema for schema in schemas if loosened(schema) == schema]
            assert all(map(narrowed, kept))
            counts.append(len(kept))
    assert 1 < counts[0] == counts[1] < len(schemas)


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [record("a", a=INTEGER), record("b", a=INTEGER, b=INTEGER)]},
        {**ABC, "not": {"$ref": "#/$defs/a"}, "$defs": {"a": record("a", a=INTEGER)}},
        {**ABC, "if": {"$ref": "#/$defs/a"}, "then": False, "$defs": {"a": record("a", a={})}},
    ],
)
def test_closing_objects_lets_no_invalid_value_in(schema):
    accepted = taken(closed_everywhere(schema), OBJECTS)
    assert {"b": 1} in accepted
    assert all(map(Draft202012Validator(schema).is_valid, accepted))


def test_loosening_drops_only_what_cannot_be_enforced():
    assert loosened(ABC) == ABC
    schema = record("a", a={**STRING, "pattern": r"(.)\1", "maxLength": 2}, b={"$ref": "x.json"})
    values = [{"a": "xy", "b": 1}, {"a": "xxx"}, {}]
    assert taken(loosened(schema), values) == values[:1]
    assert loosened(record("a", a=False)) is None
