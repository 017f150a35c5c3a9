import json
from itertools import permutations, product

import jsonschema
import pytest
from tokenizers import Tokenizer
from tokenizers.models import BPE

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
from tokenmill.frontend.types.structured import lark_expression
from tokenmill.grammar.lark import LarkWriter
from tokenmill.grammar.matcher import GrammarCompiler
from tokenmill.grammar.sets.shapes import roots_with_sets
from tokenmill.grammar.sets.tokens import TokenIndex
from tokenmill.grammar.sets.unique import UniqueItems
from tokenmill.grammar.thinking import ReasoningCursor
from tokenmill.grammar.vocabulary import Vocabulary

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
        ({"enum": ["a long way " * 7 + end for end in ("up", "down")]}, 2),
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


def test_no_token_ends_an_item_and_opens_one_that_can_only_repeat():
    constraint = builder().build(Form(json=set_of({"enum": [[1], [1, 2], None]})), bad_words=["zq"])
    for token_id in encode("[[1],[1,2"):
        constraint.advance(token_id)
    assert encode("],[")[0] not in allowed(constraint)
    assert encode("],")[0] in allowed(constraint)


def tiny_constraint(schema, alphabet, length):
    """Over all texts up to that length, so that tokens end and open items in every way."""
    texts = ["".join(each) for n in range(length) for each in product(alphabet, repeat=n + 1)]
    vocabulary = Vocabulary(Tokenizer(BPE()), [*map(str.encode, texts), b"<end>"], [len(texts)])
    lark = LarkWriter({})
    source = lark.grammar(lark.rule(lark_expression(Form(json=schema))))
    grammar = GrammarCompiler(vocabulary).constraint(source, [len(texts)], canonical=False)
    cursor = ReasoningCursor(b"", b"", "after")
    return texts, UniqueItems(grammar, roots_with_sets(source), cursor, TokenIndex(vocabulary))


@pytest.mark.parametrize(
    ("items", "values"),
    [
        ({"enum": [[1], [1, 2], []]}, ["[1]", "[1,2]", "[]"]),
        ({"enum": ["", "a", 1]}, ['""', '"a"', "1"]),
        pytest.param({"enum": [1, 12, 2]}, ["1", "12", "2"], marks=pytest.mark.slow),
        ({"type": "string", "pattern": "^[a,]?$"}, ['""', '"a"', '","']),
        ({"type": "integer", "minimum": 1, "maximum": 2}, ["1", "2"]),
    ],
)
def test_the_mask_allows_exactly_the_tokens_that_lead_to_a_set(items, values):
    sets = {f"[{','.join(each)}]" for n in range(4) for each in permutations(values, n)}
    beginnings = {text[:end] for text in sets for end in range(len(text) + 1)}
    texts, start = tiny_constraint(set_of(items), sorted(set("".join(sets))), 4)
    for beginning in sorted(beginnings - sets):
        constraint = start.fork()
        for character in beginning:
            constraint.advance(texts.index(character))
        expected = {text for text in texts if beginning + text in beginnings}
        assert {texts[i] for i in allowed(constraint)} == expected, beginning


@pytest.mark.parametrize(
    ("beginning", "bad", "good"),
    [
        ('["","a', '",""', '","a'),
        (r'["\u000aa","\n', 'a"', 'aa"'),
        (r'["\na","\u000a', 'a",', '","'),
        ('[{"a":[],"":"a"},{"":"a","a":', "[]}", '""}'),
        ('[{"a":[],"":"a"},{"":"a","a":[', "]}", "[]]}"),
        ('[{"":["a"],"a":0},{"a":0,"":["', 'a"]}', '"]}'),
    ],
)
def test_no_token_completes_a_repetition_within_itself(beginning, bad, good):
    texts, constraint = tiny_constraint(set_of({}), sorted(set(beginning + bad + good)), 4)
    for character in beginning:
        constraint.advance(texts.index(character))
    assert [text for text in (bad, good) if texts.index(text) in allowed(constraint)] == [good]


@pytest.mark.parametrize(
    ("beginning", "bounds", "expected"),
    [
        ("[-0,", {"minimum": -1, "maximum": 1}, {"-", "1"}),
        ("[0,-", {"minimum": -1, "maximum": 1}, {"1"}),
        ("[0,-1,", {"minimum": -1, "maximum": 1}, {"1"}),
        ("[0,-", {}, {"1"}),
    ],
)
def test_zero_is_used_up_in_both_of_its_spellings(beginning, bounds, expected):
    texts, constraint = tiny_constraint(set_of({"type": "integer", **bounds}), "[],-01", 1)
    for character in beginning:
        constraint.advance(texts.index(character))
    assert {texts[i] for i in allowed(constraint)} == expected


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
