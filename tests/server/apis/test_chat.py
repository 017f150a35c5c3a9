import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.server import running_server
from tokenmill.server.apis.chat.schema import ChatRequest

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def prompt_ids(server, messages, **body):
    reply = server.post(PATH, messages=messages, max_tokens=0, return_token_ids=True, **body)
    return reply["prompt_token_ids"]


def deltas(server, key="content", **body):
    chunks = server.events(PATH, messages=HELLO, **body)
    return [text for c in chunks if (text := c["choices"][0]["delta"].get(key))]


def content(server, **body):
    [choice] = server.post(PATH, messages=HELLO, **body)["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


def test_the_openai_client_streams_what_it_gets_whole(client):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 8, "seed": 1, "logprobs": True}
    whole = client.chat.completions.create(**body)
    *chunks, last = client.chat.completions.create(
        **body, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert [c.finish_reason for c in choices if c.finish_reason] == ["length"]
    assert [entry for c in choices if c.logprobs for entry in c.logprobs.content] == (
        whole.choices[0].logprobs.content
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_the_prompt_has_the_ids_that_transformers_gives(server, reference_tokenizer):
    messages = [*HELLO, {"role": "assistant", "content": "Hi!"}, {"role": "user", "content": "é?"}]

    def expected(messages, **options):
        return reference_tokenizer.apply_chat_template(messages, return_dict=False, **options)

    assert prompt_ids(server, messages) == expected(messages, add_generation_prompt=True)
    assert prompt_ids(server, messages, add_generation_prompt=False) == expected(messages)
    assert prompt_ids(server, messages[:2], continue_final_message=True) == expected(
        messages[:2], continue_final_message=True
    )


def test_a_chat_has_one_bos_even_if_the_tokenizer_adds_its_own(tmp_path):
    from tokenizers import Tokenizer, processors

    from tests.support.models import write_llama

    model = write_llama(tmp_path)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(f"{model}/tokenizer.json")
    template = "{{ bos_token }}{{ messages[0].content }}{{ suffix }}"
    with running_server(model, chat_template=template) as server:
        [hello, mark] = tokenizer.encode("Hello!", add_special_tokens=False).ids
        assert prompt_ids(server, HELLO) == [1, hello]
        assert prompt_ids(server, HELLO, add_special_tokens=True) == [1, 1, hello]
        assert prompt_ids(server, HELLO, chat_template_kwargs={"suffix": "!"}) == [1, hello, mark]

        body = {"prompt": "Hello!", "echo": True, "logprobs": 0, "max_tokens": 0}
        [choice] = server.post("/v1/completions", **body)["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("Hello!", [0, 0, 5])
        [choice] = server.post("/v1/completions", **body, add_special_tokens=False)["choices"]
        assert choice["logprobs"]["tokens"] == ["Hello", "!"]
        assert server.post("/tokenize", prompt="Hello")["tokens"] == [1, hello]
        assert server.post("/tokenize", prompt="Hello", add_special_tokens=False)["count"] == 1


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_a_list_of_text_parts_is_the_plain_string(server, role):
    parts = [{"role": role, "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    plain = [{"role": role.replace("developer", "system"), "content": "Be brief."}, *HELLO]
    assert prompt_ids(server, parts) == prompt_ids(server, plain)


def test_null_is_the_same_as_absent(server):
    body = {"seed": 4, "max_tokens": 4}
    nulls = dict.fromkeys([*ChatRequest.model_fields, *ChatRequest.refused, *ChatRequest.ignored])
    message = HELLO[0] | dict.fromkeys(["name", "tool_calls", "tool_call_id", "audio"])
    assert (
        server.post(PATH, **nulls | body | {"messages": [message]})["choices"]
        == server.post(PATH, messages=HELLO, **body)["choices"]
    )


def test_logprobs_have_one_entry_per_token_with_raw_bytes(server):
    with server.saying("你好 🦩"):
        reply = server.post(PATH, messages=HELLO, logprobs=True)
        top = server.post(PATH, messages=HELLO, logprobs=True, top_logprobs=3)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert len(entries) == reply["usage"]["completion_tokens"]
    assert all(entry["top_logprobs"] == [] for entry in entries)
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "你好 🦩<|im_end|>"
    for entry in top["choices"][0]["logprobs"]["content"]:
        scores = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(scores) == 3
        assert scores == sorted(scores, reverse=True)


def test_streams_hold_whole_characters(server):
    with server.saying("龘靐 🦩👩‍👩‍👧"):
        assert "".join(deltas(server)) == "龘靐 🦩👩‍👩‍👧"


def test_no_part_of_a_stop_string_is_streamed(server):
    with server.saying("a END OF time, the END OF TEXT and more"):
        assert "".join(deltas(server, stop="END OF TEXT")) == "a END OF time, the "
        assert content(server, stop="END OF TEXT") == "a END OF time, the "
        assert "".join(deltas(server, stop="and more still")).endswith("TEXT and more")


def test_seeded_choices_differ_and_repeat(server):
    def stream():
        texts, reasons = ["", "", ""], []
        for chunk in server.events(PATH, messages=HELLO, n=3, seed=7, max_tokens=6):
            [choice] = chunk["choices"]
            texts[choice["index"]] += choice["delta"].get("content", "")
            reasons += [choice["index"]] if choice["finish_reason"] else []
        assert sorted(reasons) == [0, 1, 2]
        return texts

    texts = stream()
    whole = server.post(PATH, messages=HELLO, n=3, seed=7, max_tokens=6)["choices"]
    assert len(set(texts)) == 3
    assert texts == stream() == [choice["message"]["content"] for choice in whole]


def test_either_limit_caps_and_without_one_the_context_does(server):
    def usage(messages=HELLO, **body):
        reply = server.post(PATH, messages=messages, ignore_eos=True, **body)
        assert reply["choices"][0]["finish_reason"] == "length"
        return reply["usage"]

    assert usage(max_tokens=2)["completion_tokens"] == 2
    assert usage(max_completion_tokens=3)["completion_tokens"] == 3
    assert usage(max_completion_tokens=0, max_tokens=5)["completion_tokens"] == 0
    long = usage([{"role": "user", "content": " a" * 1995}])
    assert long["total_tokens"] == 2048
    assert long["completion_tokens"] > 16


def test_a_chat_over_the_limit_is_refused_before_any_event(client):
    messages = [{"role": "user", "content": " a" * 3000}]
    with pytest.raises(openai.BadRequestError, match=r"2048.*30\d\d"):
        client.chat.completions.create(model="tiny", messages=messages, stream=True)


def test_token_ids_and_prompt_logprobs_stream_too(server):
    body = {"seed": 1, "max_tokens": 5, "return_token_ids": True, "prompt_logprobs": 1}
    whole = server.post(PATH, messages=HELLO, **body)
    first, *rest = server.events(PATH, messages=HELLO, **body)
    assert len(whole["prompt_logprobs"]) == len(whole["prompt_token_ids"])
    assert all(first[key] == whole[key] for key in ("prompt_token_ids", "prompt_logprobs"))
    streamed = [id_ for chunk in rest for id_ in chunk["choices"][0].get("token_ids", [])]
    assert streamed == whole["choices"][0]["token_ids"]


class Address(pydantic.BaseModel):
    zone: Literal["north", "south"]
    city: str = pydantic.Field(max_length=6)


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    homes: list[Address] = pydantic.Field(min_length=1, max_length=2)
    adult: bool


def test_parse_gives_a_nested_model_with_keys_in_order(client):
    reply = client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Person, seed=1
    )
    message = reply.choices[0].message
    assert isinstance(message.parsed.homes[0], Address)
    assert list(json.loads(message.content)) == ["name", "homes", "adult"]


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def test_whitespace_is_bounded_when_the_model_prefers_it(server):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    [newline] = server.llm.tokenizer.encode("\n")
    text = content(
        server, response_format=json_schema(schema), logit_bias={newline: 100}, max_tokens=400
    )
    jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("order", [1, -1])
def test_definitions_may_come_in_any_order(server, order):
    definitions = [
        ("Outer", {"type": "array", "items": {"$ref": "#/$defs/Inner"}, "maxItems": 2}),
        ("Inner", {"type": "array", "items": {"$ref": "#/$defs/Leaf"}, "maxItems": 2}),
        ("Leaf", {"enum": ["x", 1]}),
    ]
    schema = {"$defs": dict(definitions[::order]), "$ref": "#/$defs/Outer"}
    text = content(server, response_format=json_schema(schema), seed=2)
    jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("schema", [{"$ref": "#/$defs/Gone"}, {"type": "text"}, {"not": {}}])
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema):
    error = server.refusal(PATH, messages=HELLO, response_format=json_schema(schema), stream=True)
    assert error["param"] == "response_format"
    assert error["message"].startswith("response_format")


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-c]"}}, r"\d{3}-[a-c]"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "a" ("b" | "c")'}}, "ab|ac"),
        ({"structured_outputs": {"json": {"enum": ["x"]}}}, r'\s*"x"\s*'),
        ({"guided_choice": ["left", "right"]}, "left|right"),
    ],
)
def test_structured_outputs(server, body, pattern):
    assert re.fullmatch(pattern, content(server, seed=1, **body))


def test_json_object(server):
    bias = {server.llm.tokenizer.encode(text)[0]: 100 for text in ("{", "}")}
    body = {"response_format": {"type": "json_object"}, "logit_bias": bias, "max_tokens": 9}
    assert json.loads(content(server, **body)) == {}


def test_reasoning_has_its_own_field_streamed_or_not(thinker):
    with thinker.saying("<think>Two and two.</think>\n\nFour."):
        message = thinker.post(PATH, messages=HELLO)["choices"][0]["message"]
        assert message["reasoning"] == message["reasoning_content"] == "Two and two."
        assert "".join(deltas(thinker, "reasoning")) == "Two and two."
        assert "".join(deltas(thinker)) == message["content"] == "Four."
        assert deltas(thinker, "reasoning", include_reasoning=False) == []


def test_a_grammar_applies_only_after_reasoning(thinker):
    body = {"structured_outputs": {"choice": ["yes", "no"]}, "seed": 1, "max_tokens": 8}
    [thinking] = thinker.post(PATH, messages=HELLO, reasoning_effort="low", **body)["choices"]
    assert thinking["message"]["reasoning"]
    assert (thinking["message"]["content"], thinking["finish_reason"]) == ("", "length")
    assert content(thinker, reasoning_effort="none", **body) in ("yes", "no")


def test_think_tags_are_text_for_a_model_that_does_not_reason(server):
    with server.saying("<think>a</think>b"):
        assert content(server) == "<think>a</think>b"


def test_an_earlier_refusal_stays_in_the_prompt(server):
    def tokens(**fields):
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", **fields}]
        return server.post("/tokenize", messages=messages)["tokens"]

    assert tokens(content=None, refusal="I cannot.") == tokens(content="I cannot.")
