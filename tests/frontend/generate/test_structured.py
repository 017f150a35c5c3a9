import json
import re

import jsonschema
import pydantic
import pydantic.v1
import pytest

from tests.support.constraints import (
    EOS,
    VOCAB_SIZE,
    accepts,
    allowed,
    allows,
    builder,
    checkpoint,
    encode,
    random_reply,
)
from tests.support.models import write_llama
from tests.support.sentencepiece import sentencepiece_tokenizer
from tokenmill import LLM, SamplingParams
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.frontend.types.structured import StructuredOutputsParams as Form


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def closed(**properties):
    return record(**properties) | {"additionalProperties": False}


NESTED = closed(zebra={"$ref": "#/$defs/Outer"}, apple={"enum": ["é", 1, None]}) | {
    "$defs": {
        "Outer": closed(inner={"type": "array", "items": {"$ref": "#/$defs/Inner"}, "maxItems": 2}),
        "Inner": closed(
            n={"type": "integer", "minimum": 3, "maximum": 70}, s={"$ref": "#/$defs/S"}
        ),
        "S": {"type": "string", "maxLength": 4},
    }
}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, kv_cache_memory_bytes=2**22) as llm:
        yield llm


def complete(llm, form=None, **settings):
    params = SamplingParams(structured_outputs=form, **{"max_tokens": 300, "seed": 1, **settings})
    return llm.generate("Reply:", params, use_tqdm=False)[0].outputs


@pytest.mark.parametrize("order", [list, reversed])
def test_nested_definitions_in_any_order_and_keys_as_declared(order):
    schema = NESTED | {"$defs": dict(order(NESTED["$defs"].items()))}
    for seed in range(10):
        value = json.loads(random_reply(builder().build(Form(json=schema)), seed))
        jsonschema.validate(value, schema)
        assert list(value) == ["zebra", "apple"]


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (Form(json_object=True), ['{"a": [1]}', json.dumps({"a": [{}]}, indent=4)], ["[]", "{} "]),
        (Form(json_object=True), ["{\n\t}"], ["{\n\n}", "{  }", "{\n" + " " * 25 + "}"]),
        (Form(json_object=True, disable_any_whitespace=True), ['{"a": 1, "b": 2}'], ["{ }"]),
        (Form(json_object=True, whitespace_pattern=" {0,3}"), ["{   }", "{}"], ["{\n}"]),
        (Form(json='\ufeff{"type":\r\n"integer"}'), ["-12"], ["1.5", ""]),
        (Form(json={}), ["null", '"é"'], ["x"]),
        (Form(json=record(a={})), ['{"a": 1, "b": 2}'], ['{"b": 2}']),
        (
            Form(json=record(a=record()), disable_additional_properties=True),
            ['{"a": {}}'],
            ['{"a": {}, "b": 2}', '{"a": {"b": 2}}'],
        ),
        (Form(regex=r"^\d+/\d$"), ["12/3"], ["12/", "٣/3", "12/34"]),
        (Form(regex="a\nb|"), ["a\nb", ""], ["a"]),
        (Form(regex=""), [""], ["a"]),
        (
            Form(choice=["a", "ab", '"\\', "😀\x7f\n", ""]),
            ["a", "ab", '"\\', "😀\x7f\n", ""],
            ["b"],
        ),
        (Form(grammar='?start: N ("+" N)*\nN: /[0-9]+/ // sums'), ["1+23"], ["1+"]),
        (Form(grammar='%import common.INT\n%ignore " "\nstart: INT "}" INT'), ["1 } 2"], ["1 2"]),
        (
            Form(grammar='\ufeffroot ::= "(" root ")" | x-y\r\n\r\nx-y ::= [a-c]+\r\n'),
            ["(ab)"],
            ["(a"],
        ),
    ],
)
def test_what_each_form_accepts(form, good, bad):
    assert [text for text in good + bad if accepts(form, text)] == good


def test_a_sentencepiece_model_adds_no_space(tmp_path):
    model = write_llama(tmp_path, vocab_size=320)
    sentencepiece_tokenizer().save(f"{model}/tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    with LLM(model, kv_cache_memory_bytes=2**20) as llm:
        for text in ("ab é 北", " ab", "</s>"):
            assert complete(llm, Form(choice=[text]))[0].text == text
        jsonschema.validate(json.loads(complete(llm, Form(json=NESTED))[0].text), NESTED)


def test_many_choices_and_long_ones():
    assert accepts(Form(choice=[f"w{i}" for i in range(5000)]), "w4999")
    text = "Voilà 北京 😀, " * 60
    assert random_reply(builder().build(Form(choice=[text])), 0) == text


def test_text_that_spells_a_control_token_stays_text(llm):
    for text in ("<|im_end|>", "a<|im_start|>"):
        assert complete(llm, Form(choice=[text]))[0].text == text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"json_object": False}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "empty choice"),
        ({"choice": "ab"}, "choice must be a list"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"json": {"const": "\ud800"}}, "surrogate"),
        ({"regex": "a", "reasoning_parser": "x"}, "deepseek_r1"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[" * 100_000}, "not JSON"),
        ({"json": {"const": {1}}}, "type set"),
        ({"json": {"minimum": float("nan")}}, "not JSON"),
        ({"json": '{"items":' * 400 + "{}" + "}" * 400}, "100 deep"),
        ({"json": "[]"}, "not a JSON object"),
        ({"json": {"type": "text"}}, "text"),
        ({"json": {"maxContains": 1, "x-guidance": {"lenient": True}}}, "maxContains"),
        ({"json": {"type": "integer", "not": {"multipleOf": 2}}}, '"not"'),
        ({"json": {"pattern": "(?<!a)b"}}, "(?<! is not supported"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/Missing"}}, "Missing"),
        ({"json": {"$ref": "#"}}, "no text"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-"),
        ({"json": {}, "whitespace_pattern": "("}, "unclosed group"),
        ({"json": {}, "whitespace_pattern": "x"}, "whitespace_pattern"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": ""}, "start"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InvalidRequestError, match=re.escape(cause)) as refusal:
        builder().build(Form(**fields))
    assert refusal.value.param == "structured_outputs"


def test_a_reference_reads_no_file(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with pytest.raises(InvalidRequestError, match=r"schema\.json"):
        builder().build(Form(json={"$ref": path.as_uri()}))


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [VOCAB_SIZE]}, "allowed_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"allowed_token_ids": [81], "bad_words": ["a"]}, "bad_words"),
        ({"allowed_token_ids": [81], "structured_outputs": Form(regex="b")}, "structured_outputs"),
        ({"stop_token_ids": [81], "structured_outputs": Form(regex="a")}, "structured_outputs"),
    ],
)
def test_a_request_without_a_first_token_is_refused(request_, param):
    assert encode("a") == [81]
    with pytest.raises(InvalidRequestError) as refusal:
        builder().build(**request_)
    assert refusal.value.param == param


def test_no_constraint_is_built_for_a_plain_request():
    assert builder().build(None, None, [], {EOS}) is None


def test_a_bad_word_is_banned_with_and_without_its_space():
    constraint = builder().build(bad_words=["New York", " cat"])
    assert not any(allows(constraint, encode(text)[0]) for text in ("cat", " cat"))
    for text in ("New York", " New York"):
        new, york = encode(text)
        assert allows(constraint, york)
        constraint.advance(new)
        assert not allows(constraint, york)
        constraint.advance(81)


@pytest.mark.parametrize("markers", [False, True])
@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        (
            "",
            ["7", "<think>\nhm {\n</think>\n\n7", "<think></think>7"],
            ["hm</think>7", "<think>7"],
        ),
        ("<think>\n", ["hm</think>\n7", "</think>7"], ["7", "a</think>b</think>7"]),
        ("<think>\nSo far", [" so good</think>7"], ["7"]),
        ("<think>\n\n</think>\n\n", ["7"], ["<think></think>7"]),
    ],
)
def test_the_grammar_starts_where_the_reasoning_ends(markers, prompt, good, bad):
    form = Form(json={"type": "integer"}, reasoning_parser="qwen3")
    prompt = f"<|im_start|>user\nWhat is <think>?<|im_end|>\n<|im_start|>assistant\n{prompt}"
    assert [text for text in good + bad if accepts(form, text, markers, prompt)] == good


def test_reasoning_cannot_end_unnoticed_by_spelling_out_its_token():
    form = Form(regex="7", reasoning_parser="qwen3")
    constraint = builder(True).build(form, prompt_token_ids=encode("<think>", True))
    *beginning, last = encode("hm</think>")
    for token_id in beginning:
        constraint.advance(token_id)
    assert not allows(constraint, last)


def test_the_template_tells_of_reasoning_and_the_checkpoint_of_end_tokens():
    thinker = checkpoint("{{ m.split('</think>')[-1] }}", markers=True, eos_token_ids={0, EOS})
    build = ConstraintBuilder(thinker, VOCAB_SIZE).build
    seven, think = encode("7<think>", True)
    assert allowed(build(Form(regex="7", reasoning_parser="none"))).tolist() == [seven]
    constraint = build(Form(regex="7"))
    assert allowed(constraint).tolist() == [seven, think]
    constraint.advance(seven)
    assert allowed(constraint).tolist() == [0, EOS]


def test_a_random_model_writes_valid_json_in_each_choice(llm):
    choices = complete(llm, Form(json=NESTED), n=3)
    assert [choice.finish_reason for choice in choices] == ["stop"] * 3
    assert len({choice.text for choice in choices}) == 3
    for choice in choices:
        jsonschema.validate(json.loads(choice.text), NESTED)


def test_whitespace_is_bounded_under_a_bias_towards_it(llm):
    bias = {encode(text)[0]: 100 for text in ("\n", " ", "\t", "\n\n")}
    schema = closed(a={"type": "boolean"})
    (choice,) = complete(llm, Form(json=schema), logit_bias=bias)
    assert choice.finish_reason == "stop"
    assert "\n" in choice.text
    jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize(
    "settings",
    [
        {"stop": ["b"]},
        {"stop_token_ids": [82]},
        {"min_tokens": 50},
        {"logit_bias": {EOS: 100}},
        {"logit_bias": {EOS: -100}, "top_k": 1},
    ],
)
def test_stop_means_valid_whatever_else_is_set(llm, settings):
    (choice,) = complete(llm, Form(regex="[0-9]ab[0-9]"), **settings)
    valid = bool(re.fullmatch("[0-9]ab[0-9]", choice.text))
    assert valid == (choice.finish_reason == "stop")
    assert valid or "stop_token_ids" in settings


def test_a_cut_reply_says_length_and_ignore_eos_pads(llm):
    assert complete(llm, Form(regex="[0-9]{9}"), max_tokens=3)[0].finish_reason == "length"
    (choice,) = complete(llm, Form(choice=["yes"]), ignore_eos=True, max_tokens=4)
    assert (choice.text, choice.finish_reason, len(choice.token_ids)) == ("yes", "length", 4)


def test_a_grammar_takes_any_spelling_from_the_allowed_tokens(llm):
    letters = [encode(letter)[0] for letter in "helo"]
    (choice,) = complete(llm, Form(choice=["hello"]), allowed_token_ids=[*letters, EOS])
    assert (choice.text, choice.finish_reason, len(choice.token_ids)) == ("hello", "stop", 6)


def test_a_dead_end_ends_only_its_own_request(llm):
    stuck = SamplingParams(structured_outputs=Form(regex="ab"), allowed_token_ids=[81])
    free = SamplingParams(seed=3, max_tokens=8)
    failed, other = llm.generate(["Reply:"] * 2, [stuck, free], use_tqdm=False)
    assert (failed.outputs[0].text, failed.outputs[0].finish_reason) == ("a", "error")
    assert "allowed_token_ids and structured_outputs" in failed.outputs[0].stop_reason
    assert other.outputs[0].token_ids == complete(llm, seed=3, max_tokens=8)[0].token_ids


@pytest.mark.parametrize("base", [pydantic.BaseModel, pydantic.v1.BaseModel])
def test_a_pydantic_class_is_a_schema(llm, base):
    class Switch(base):
        on: bool

    form = Form(json=Switch, disable_additional_properties=True)
    assert list(json.loads(complete(llm, form)[0].text)) == ["on"]
    tools = [{"type": "function", "function": {"name": "f", "parameters": Switch}}]
    chat, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=60, seed=1)
    (reply,) = llm.chat(chat, params, False, tools=tools, tool_choice="required")[0].outputs
    assert list(json.loads(reply.tool_calls[0].function.arguments)) == ["on"]
    with pytest.raises(InvalidRequestError, match="int is not a pydantic model"):
        Form(json=int)
