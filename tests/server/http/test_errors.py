import codecs
import json
import logging

import anthropic
import openai
import pytest

from tests.support.server import running_server
from tests.support.tools import CHAT_TOOLS

C, CH = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"content-type": "application/json"}
BARE_SCHEMA = {"type": "json_schema", "json_schema": {"type": "object"}}


def with_content(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (C, {"prompt": None}, "prompt"),
        (C, {"prompt": []}, "prompt"),
        (C, {"prompt": ""}, "prompt"),
        (C, {"prompt": [10**30]}, "prompt"),
        (C, {"prompt": [1, "a"]}, "prompt[0]"),
        (C, {"prompt": ["a"] * 5, "n": 1000}, "prompt"),
        (C, {"temperature": -1}, "temperature"),
        (C, {"temperature": "hot"}, "temperature"),
        (C, {"max_tokens": -1}, "max_tokens"),
        (C, {"n": 0}, "n"),
        (C, {"logprobs": 21}, "logprobs"),
        (C, {"logprobs": -2}, "logprobs"),
        (C, {"logit_bias": {"word": 1}}, "logit_bias.word"),
        (C, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (C, {"priority": 1}, "priority"),
        (C, {"suffix": "end"}, "suffix"),
        (C, {"best_of": 3}, "best_of"),
        (C, {"use_beam_search": True, "n": 21}, "n"),
        (C, {"guided_regex": "("}, "guided_regex"),
        (C, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (C, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        (CH, {"messages": []}, "messages"),
        (CH, {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        (CH, with_content(5), "messages[0].content"),
        (CH, with_content([{"type": "video_url", "video_url": {}}]), "messages[0].content[0]"),
        (CH, with_content([{"type": "text", "text": 5}]), "messages[0].content[0].text"),
        (CH, {"top_logprobs": 2}, "top_logprobs"),
        (CH, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CH, {"response_format": {"type": "xml"}}, "response_format"),
        (CH, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CH, {"response_format": BARE_SCHEMA}, "response_format.json_schema.schema"),
        (CH, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        (CH, {"thinking_token_budget": -8}, "thinking_token_budget"),
        (CH, {"tool_choice": "required"}, "tool_choice"),
        (CH, {"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice"),
        (CH, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CH, {"modalities": ["text", "audio"]}, "modalities"),
        (CH, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CH, {"functions": [{"name": "f"}]}, "functions"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [10**12]}, "tokens"),
    ],
)
def test_a_refusal_names_its_field(server, path, body, param):
    valid = {C: {"prompt": "Hello"}, CH: {"messages": HELLO}}.get(path, {})
    error = server.refusal(path, **valid | body)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b'{"prompt": "a"',
        b"[]",
        b"null",
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "\\udc00": 1}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "x": ' + b"[" * 5000 + b"]" * 5000 + b"}",
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
    ],
    ids=lambda data: repr(data[:40]),
)
def test_a_malformed_body_gets_a_400(server, data):
    response = server.http.post(C, content=data, headers=JSON)
    assert response.status_code == 400
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_by_a_windows_editor_is_read(server, encoding):
    data = codecs.encode(json.dumps({"prompt": "é"}, ensure_ascii=False) + "\r\n", encoding)
    response = server.http.post("/tokenize", content=data, headers=JSON)
    assert response.json() == server.post("/tokenize", prompt="é")


def test_wrong_routes_methods_and_media_types(server):
    missing, method = server.http.get("/v1/nothing"), server.http.get(C)
    form = server.http.post(C, data={"prompt": "a"})
    assert [r.status_code for r in (missing, method, form)] == [404, 405, 415]
    assert "/v1/nothing" in missing.json()["error"]["message"]
    assert method.headers["allow"] == "POST"
    assert "application/json" in form.json()["error"]["message"]
    assert server.http.get("/v1/messages/batches").json()["type"] == "error"


def test_a_wrong_model_is_a_404_that_lists_the_right_ones(client):
    with pytest.raises(openai.NotFoundError, match="org/alias") as caught:
        client.chat.completions.create(model="gpt-4", messages=HELLO)
    assert caught.value.code == "model_not_found"


def test_an_unknown_field_is_accepted_and_logged_once(server, caplog):
    harmless = {"user": "u", "best_of": 1, "suffix": ""}
    with caplog.at_level(logging.WARNING, "tokenmill"):
        for _ in range(2):
            server.post(C, prompt="a", max_tokens=1, mirostat=2, **harmless)
    assert caplog.messages == ["Ignoring the unknown request field 'mirostat'"]


@pytest.mark.parametrize("route", ["completions", "chat", "responses", "messages"])
def test_a_reply_that_cannot_go_on_is_an_error_streamed_or_not(client, claude, server, route):
    sdk, create, body = {
        "completions": (openai, client.completions.create, {"prompt": "a"}),
        "chat": (openai, client.chat.completions.create, {"messages": HELLO}),
        "responses": (openai, client.responses.create, {"input": "a"}),
        "messages": (anthropic, claude.messages.create, {"messages": HELLO, "max_tokens": 9}),
    }[route]
    [first] = server.llm.tokenizer.encode("a")
    extra = {"structured_outputs": {"regex": "ab"}, "allowed_token_ids": [first]}
    for stream, error in ((False, sdk.BadRequestError), (True, sdk.APIError)):
        with pytest.raises(error, match="allowed_token_ids"):
            list(create(model="tiny", stream=stream, extra_body=extra, **body))


def test_a_stopped_engine_fails_health_and_requests(tiny_model):
    with running_server(tiny_model) as server:
        assert server.http.get("/health").status_code == 200
        server.llm.shutdown()
        assert server.http.get("/health").status_code == 503
        assert server.refusal(C, 503, prompt="a")["type"] == "server_error"


def test_the_deepest_body_that_parses_is_no_server_error(server):
    deep = {}
    for _ in range(190):
        deep = {"items": deep}
    function = {"name": "f", "parameters": deep}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}
    for path, body in [
        (CH, {"messages": HELLO, "tools": [{"function": function}], "tool_choice": "required"}),
        (CH, {"messages": [*HELLO, call], "chat_template_kwargs": deep, "documents": [deep]}),
        (CH, {"messages": HELLO, "structured_outputs": {"json": deep}}),
        ("/v1/responses", {"input": "a", "tools": [{"type": "function", **function}]}),
    ]:
        response = server.http.post(path, json=body | {"max_tokens": 1, "max_output_tokens": 1})
        assert response.status_code in (200, 400)
