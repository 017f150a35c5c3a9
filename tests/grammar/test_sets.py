import json

import jsonschema
import pytest

from tests.support.constraints import (
    EOS,
    accepts,
    allowed,
    builder,
    encode,
    random_reply,
    tokenizer,
)
from tokenmill.frontend.types.structured import StructuredOutputsParams as Form

COLOURS = {"enum": ["red", "rose", "blue"]}
FLAGS = {"properties": {"on": {"type": "boolean"}}, "additionalProperties": False, "type": "object"}


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


@pytest.mark.parametrize(
    ("items", "good", "bad"),
    [
        (COLOURS, ['["rose", "blue", "red"]', "[]"], ['["red", "red"]', '["red","blue","red"]']),
        ({"type": "string"}, ['["a", "a b", "ab", ""]'], ['["a.", "b", "a."]', '["", ""]']),
        ({"type": "string"}, [r'["\"", "\\", "]"]'], [r'["\"", "\""]', r'["\n", "\u000a"]']),
        ({"type": "number"}, ["[1, 12, 1.5, -1]"], ["[12, 1, 12]", "[1, 1.0]", "[1, 1 ]"]),
        ({}, ['[1, true, "1", [1, 1], null]'], ["[null, null]", "[[1], [ 1 ]]"]),
        (
            {"type": "object"},
            ['[{"a": 1}, {"a": 2}]'],
            ['[{"a": 1, "b": "c"}, {"b": "c", "a": 1}]'],
        ),
        (set_of({}), ["[[1, 2], [2, 1], [1]]"], ["[[1, 1]]", "[[1], [1]]"]),
    ],
)
def test_the_mask_stops_a_repetition(items, good, bad):
    assert [text for text in good + bad if accepts(Form(json=set_of(items)), text)] == good


@pytest.mark.parametrize(
    ("items", "count"),
    [
        (COLOURS, 3),
        ({"type": "boolean"}, 2),
        ({"type": "integer", "minimum": 9, "maximum": 12}, 4),
        ({"type": "string", "pattern": "^[ab]{2}$"}, 4),
        (FLAGS, 3),
        ({"enum": [[1], [1, 2], None]}, 3),
    ],
)
def test_a_walk_that_must_use_every_value_meets_no_dead_end(items, count):
    schema = set_of(items, minItems=count, maxItems=count)
    start = builder().build(Form(json=schema))
    replies = {random_reply(start.fork(), seed) for seed in range(4)}
    assert len(replies) > 1
    for reply in replies:
        jsonschema.validate(json.loads(reply), schema)


@pytest.mark.xfail(strict=True, reason="a token that ends an item is not checked against that item")
def test_no_token_ends_an_item_and_opens_one_that_can_only_repeat():
    constraint = builder().build(Form(json=set_of({"enum": [[1], [1, 2], None]})), bad_words=["zq"])
    for token_id in encode("[[1],[1,2"):
        constraint.advance(token_id)
    assert encode("],[")[0] not in allowed(constraint)


def test_a_set_that_has_every_value_closes():
    constraint = builder().build(Form(json=set_of(COLOURS)))
    for token_id in encode('["red", "blue", "rose'):
        constraint.advance(token_id)
    texts = [tokenizer().decode([token_id]) for token_id in allowed(constraint)]
    assert '"]' in texts
    assert not any("," in text for text in texts)


def test_only_sets_are_held_to_it():
    node = {"set": set_of({}), "list": {"type": "array"}, "next": {"$ref": "#"}}
    form = Form(json={"type": "object", "properties": node}, reasoning_parser="qwen3")
    assert accepts(form, '<think>{"set": [1, 1]} ["</think>{"set": [1], "list": [1, 1]}')
    assert not accepts(form, '<think>["</think>{"next": {"next": {"set": [1, 1]}}}')


def test_a_fork_has_its_own_items():
    start = builder().build(Form(json=set_of({"type": "integer"})), bad_words=["zq"])
    for token_id in encode("[1,"):
        start.advance(token_id)
    for constraint in (start.fork(), start):
        for token_id in [*encode("2]"), EOS]:
            assert token_id in allowed(constraint)
            constraint.advance(token_id)
