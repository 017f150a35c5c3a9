"""The grammar of Gemma 4's values, against `jsonschema`."""

import json

import jsonschema
import pytest

from tests.support.constraints import accepts, builder, checkpoint, random_reply
from tests.support.replies import join_events
from tokenmill.frontend.chat.parsers.gemma import Gemma4
from tokenmill.frontend.chat.plan import ReplyFormat

TEXT = {"type": "string"}
TREE = {
    "type": "object",
    "properties": {"z": TEXT, "Kids": {"type": "array", "items": {"$ref": "#/$defs/T"}}},
}
VALUES = [None, 1, 1.5, "", 'a"', "abc", [], ["a"], ["a", "b"], ["a"] * 3, [1, {"a": [True]}], {}]
VALUES += [{"z": "a", "Kids": [{"z": "b"}]}, {"z": "a", "Kids": [{"z": 1}]}, {"z": "a"}]
CLOSED_TREE = TREE | {"additionalProperties": False}


def plan_for(schema):
    parameters = {"properties": {"v": schema}, "required": ["v"], "$defs": {"T": CLOSED_TREE}}
    tool = {"function": {"name": "f", "parameters": parameters, "strict": True}}
    reply_format = ReplyFormat(checkpoint(markers=True), tool_call_parser="gemma4")
    return reply_format.plan([], [tool], "required", False), jsonschema.Draft202012Validator(
        parameters
    )


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": ["string", "null"]},
        {"type": "string", "minLength": 1, "maxLength": 2},
        {"anyOf": [{"enum": ["abc", ""]}, {"type": "integer", "minimum": 1}]},
        {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 2},
        {"type": "array", "maxItems": 1},
        {"type": "object", "additionalProperties": TEXT},
        {"$ref": "#/$defs/T"},
    ],
    ids=json.dumps,
)
def test_values_in_the_models_own_syntax_are_taken_exactly_if_valid(schema):
    plan, validator = plan_for(schema)
    for value in VALUES:
        text = Gemma4().write([("f", {"v": value})])
        assert accepts(plan.structured_outputs, text, True) == validator.is_valid({"v": value}), (
            text
        )
    text = random_reply(builder(True).build(plan.structured_outputs), 0, True, lure='a:<|"|>')
    [call] = join_events(plan.parser([]).feed(text, last=True)).tool_calls
    validator.validate(json.loads(call.arguments))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^a$"}, '"a"', '<|"|>b<|"|>'),
        ({"type": "array", "items": {"type": "array", "uniqueItems": True}}, "[[1,2]]", "[[1,1]]"),
    ],
)
def test_any_other_value_is_json(schema, good, bad):
    grammar = plan_for(schema)[0].structured_outputs
    verdicts = [
        accepts(grammar, f"<|tool_call>call:f{{v:{v}}}<tool_call|>", True) for v in (good, bad)
    ]
    assert verdicts == [True, False]
