"""Replies against the types of OpenAI's and Anthropic's clients, and against our own document."""

import copy
import functools

import anthropic.types
import jsonschema
import pydantic
import pytest
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.tools import CHAT_TOOLS, WEATHER, call_text

HELLO = [{"role": "user", "content": "Hello"}]
SAID = "<think>Hm.</think>Wait 🦩\n" + call_text("weather", city="Oslo", days=1)

# The clients' types allow any unknown field, and do not tell a null from an absent field. These
# tables add what they leave open. A key is the end of a type's full name.
EXTENSIONS = {
    "CompletionChoice": "stop_reason token_ids prompt_token_ids prompt_logprobs",
    "Choice": "stop_reason token_ids",
    "ChatCompletion": "prompt_text prompt_token_ids prompt_logprobs",
    "ChatCompletionChunk": "prompt_text prompt_token_ids prompt_logprobs",
    "ChatCompletionMessage": "reasoning reasoning_content",
    "ChoiceDelta": "reasoning reasoning_content",
    "ResponseCustomToolCall": "status",
    "ResponseErrorEvent": "error",
    "ResponseFunctionCallArgumentsDoneEvent": "name",
    "Model": "error input_modalities max_model_len parent pinned root state task",
}
"""The only fields that a reply may add."""
NEVER_ABSENT_OR_NULL = {
    "ResponseOutputText": "logprobs",
    "ResponseFunctionCallArgumentsDoneEvent": "name",
}
"""Fields that the API's reference requires, though the types do not."""
NEVER_ABSENT = {
    "CompletionChoice": "logprobs",
    "chat_completion.Choice": "logprobs",
    "chat_completion_chunk.Choice": "finish_reason",
    "ChoiceLogprobs": "content refusal",
    "ChatCompletionMessage": "content refusal",
    "ChatCompletionTokenLogprob": "bytes",
    "TopLogprob": "bytes",
    "Response": "error incomplete_details instructions metadata temperature top_p",
    "FunctionTool": "parameters strict",
    "ResponseErrorEvent": "code param",
    "ErrorObject": "code param",
    "Message": "stop_reason stop_sequence",
    "Delta": "stop_reason stop_sequence",
}
"""Fields that the API requires, though they may be null."""
NULL_OR_ABSENT = {
    "chat_completion_chunk.Choice": "logprobs",
    "Response": "max_output_tokens previous_response_id",
}
"""No other field may be null."""

adapter_of = functools.cache(pydantic.TypeAdapter)


def check(kind, reply):
    """Raises unless `reply` is a `kind` as it stands, with no value converted."""
    faults = list(field_faults(adapter_of(kind).validate_python(reply, strict=True)))
    assert not faults, f"{faults} in {reply}"


def field_faults(value):
    if isinstance(value, list):
        for item in value:
            yield from field_faults(item)
    elif isinstance(value, pydantic.BaseModel):
        kind = f"{type(value).__module__}.{type(value).__name__}"
        extensions, never_absent, nullable = (
            fields_in(table, kind) for table in (EXTENSIONS, NEVER_ABSENT, NULL_OR_ABSENT)
        )
        unknown = set(value.model_extra) - extensions
        yield from (f"{kind}.{name} is unknown" for name in unknown)
        yield from (f"{kind}.{name} is absent" for name in never_absent - value.model_fields_set)
        for name in fields_in(NEVER_ABSENT_OR_NULL, kind):
            if getattr(value, name, None) is None:
                yield f"{kind}.{name} has no value"
        for name in value.model_fields_set - set(value.model_extra):
            field = getattr(value, name)
            if field is None and name not in never_absent | nullable:
                yield f"{kind}.{name} is null"
            yield from field_faults(field)


def fields_in(table, kind):
    return {name for end in table if kind.endswith(f".{end}") for name in table[end].split()}


def without_nulls_that_openai_sends(completion):
    """Its type omits two: a chunk's finish reason, and the scores of an echo's first token."""
    completion = copy.deepcopy(completion)
    for choice in completion["choices"]:
        if choice["finish_reason"] is None:
            choice["finish_reason"] = "stop"
        for name in ("token_logprobs", "top_logprobs") if choice["logprobs"] else ():
            if choice["logprobs"][name][:1] == [None]:
                del choice["logprobs"][name][0]
    return completion


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda reply: reply.update(created="1"), "valid integer"),
        (lambda reply: reply.update(usage=None), "usage is null"),
        (lambda reply: reply["choices"][0].pop("text"), "Field required"),
        (lambda reply: reply["choices"][0].pop("logprobs"), "logprobs is absent"),
        (lambda reply: reply["choices"][0].update(txet=""), "txet is unknown"),
    ],
)
def test_a_faulty_reply_is_caught(server, edit, complaint):
    reply = server.post("/v1/completions", prompt="Hello", max_tokens=1)
    edit(reply)
    with pytest.raises((pydantic.ValidationError, AssertionError), match=complaint):
        check(Completion, reply)


@pytest.mark.parametrize("extra", [{}, {"echo": True, "logprobs": 2, "n": 2}])
def test_completions(server, extra):
    body = {"prompt": "Hello there", "max_tokens": 3, **extra}
    chunks = server.events("/v1/completions", **body, stream_options={"include_usage": True})
    whole = server.post("/v1/completions", **body)
    assert all(choice["finish_reason"] for choice in whole["choices"])
    for reply in (whole, *chunks):
        check(Completion, without_nulls_that_openai_sends(reply))


@pytest.mark.parametrize("extra", [{}, {"tools": CHAT_TOOLS, "logprobs": True, "top_logprobs": 2}])
def test_chat(thinker, extra):
    path, body = "/v1/chat/completions", {"messages": HELLO, **extra}
    with thinker.saying(SAID):
        check(ChatCompletion, thinker.post(path, **body))
        for chunk in thinker.events(path, **body, stream_options={"include_usage": True}):
            check(ChatCompletionChunk, chunk)


@pytest.mark.parametrize("limit", [None, 12])
def test_responses(thinker, limit):
    body = {"input": "Hi", "tools": [{"type": "function", **WEATHER}], "max_output_tokens": limit}
    with thinker.saying(SAID):
        check(Response, thinker.post("/v1/responses", **body))
        events = thinker.events("/v1/responses", **body)
    check(list[ResponseStreamEvent], events)
    calls = [e["name"] for e in events if e["type"] == "response.function_call_arguments.done"]
    assert calls == ([] if limit else ["weather"])


def test_a_response_that_fails(server):
    stuck = {"structured_outputs": {"regex": "ab"}}
    only = server.llm.tokenizer.encode("a")
    events = server.events("/v1/responses", input="Hi", allowed_token_ids=only, **stuck)
    for event in events:
        check(ResponseStreamEvent, event)
    *_, error, last = events
    assert (error["type"], last["type"]) == ("error", "response.failed")
    assert last["response"]["status"] == "failed"
    assert last["response"]["error"]["message"] == error["message"]


def test_models_and_errors(server):
    models = server.http.get("/v1/models").json()
    assert (models.keys(), models["object"]) == ({"object", "data"}, "list")
    assert models["data"]
    check(list[Model], models["data"])
    refusal = server.http.post("/v1/completions", json={}).json()
    assert refusal.keys() == {"error"}
    check(ErrorObject, refusal["error"])


@pytest.mark.parametrize("limit", [99, 12])
def test_anthropics_messages(thinker, limit):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    body = {"messages": HELLO, "tools": tools, "max_tokens": limit}
    with thinker.saying(SAID):
        check(anthropic.types.Message, thinker.post("/v1/messages", **body))
        events = thinker.events("/v1/messages", **body)
    assert events[-1]["type"] == "message_stop"
    check(list[anthropic.types.RawMessageStreamEvent], events)


def test_anthropics_counts_and_errors(server):
    count = server.post("/v1/messages/count_tokens", messages=HELLO)
    check(anthropic.types.MessageTokensCount, count)
    check(anthropic.types.ErrorResponse, server.http.post("/v1/messages", json={}).json())


def test_our_own_document_describes_our_replies(thinker):
    components = thinker.http.get("/openapi.json").json()["components"]

    def validate(name, value):
        root = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(root).validate(value)

    extras = {"return_token_ids": True, "prompt_logprobs": 1, "logprobs": True, "top_p": None}
    tool = {"name": "weather", "input_schema": {}}
    with thinker.saying(SAID):
        for path, request, reply, body in [
            ("completions", "CompletionRequest", "Completion", {"prompt": "a b", **extras}),
            (
                "chat/completions",
                "ChatRequest",
                "ChatCompletion",
                {"messages": HELLO, "tools": CHAT_TOOLS, "tool_choice": None, **extras},
            ),
            (
                "responses",
                "ResponsesRequest",
                "ResponseObject",
                {"input": HELLO, "tools": [{"type": "function", **WEATHER}]},
            ),
            (
                "messages",
                "MessagesRequest",
                "Message",
                {"messages": HELLO, "tools": [tool], "max_tokens": 99},
            ),
        ]:
            validate(request, body)
            validate(reply, thinker.post(f"/v1/{path}", **body))
