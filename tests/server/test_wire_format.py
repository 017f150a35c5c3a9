"""Replies against OpenAI's own OpenAPI document, and against ours."""

from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.tools import CHAT_TOOLS, WEATHER, call_text

DOCUMENT = Path(__file__).parents[3] / "shared/data/openai_openapi/openapi.yaml"
HELLO = [{"role": "user", "content": "Hello"}]
SAID = "<think>Hm.</think>Wait 🦩\n" + call_text("weather", city="Oslo", days=1)


def as_json_schema(node):
    """The document says OpenAPI 3.1, but uses `nullable` from 3.0."""
    if isinstance(node, list):
        return [as_json_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: as_json_schema(value) for key, value in node.items()}
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


def checker(schemas):
    def check(name, value):
        root = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": schemas}}
        jsonschema.Draft202012Validator(root).validate(value)

    return check


@pytest.fixture(scope="module")
def check():
    if not DOCUMENT.exists():
        pytest.skip("OpenAI's OpenAPI document is not beside the checkout")
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    schemas = yaml.load(DOCUMENT.read_bytes(), loader)["components"]["schemas"]
    # It omits the nulls that OpenAI sends: a chunk's finish reason, and an echo's first scores.
    choice = schemas["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    choice["finish_reason"]["nullable"] = True
    for name in ("token_logprobs", "top_logprobs"):
        choice["logprobs"]["anyOf"][0]["properties"][name]["items"]["nullable"] = True
    return checker(as_json_schema(schemas))


@pytest.mark.parametrize("extra", [{}, {"echo": True, "logprobs": 2, "n": 2}])
def test_completions(server, check, extra):
    body = {"prompt": "Hello there", "max_tokens": 3, **extra}
    chunks = server.events("/v1/completions", **body, stream_options={"include_usage": True})
    for reply in (server.post("/v1/completions", **body), *chunks):
        check("CreateCompletionResponse", reply)


@pytest.mark.parametrize("extra", [{}, {"tools": CHAT_TOOLS, "logprobs": True, "top_logprobs": 2}])
def test_chat(thinker, check, extra):
    path, body = "/v1/chat/completions", {"messages": HELLO, **extra}
    with thinker.saying(SAID):
        check("CreateChatCompletionResponse", thinker.post(path, **body))
        for chunk in thinker.events(path, **body, stream_options={"include_usage": True}):
            check("CreateChatCompletionStreamResponse", chunk)


@pytest.mark.parametrize("limit", [None, 12])
def test_responses(thinker, check, limit):
    body = {"input": "Hi", "tools": [{"type": "function", **WEATHER}], "max_output_tokens": limit}
    with thinker.saying(SAID):
        check("Response", thinker.post("/v1/responses", **body))
        for event in thinker.events("/v1/responses", **body):
            check("ResponseStreamEvent", event)


def test_a_response_that_fails(server, check):
    stuck = {"structured_outputs": {"regex": "ab"}}
    only = server.llm.tokenizer.encode("a")
    events = server.events("/v1/responses", input="Hi", allowed_token_ids=only, **stuck)
    for event in events:
        check("ResponseStreamEvent", event)
    *_, error, last = events
    assert (error["type"], last["type"]) == ("error", "response.failed")
    assert last["response"]["status"] == "failed"
    assert last["response"]["error"]["message"] == error["message"]


def test_models_and_errors(server, check):
    check("ListModelsResponse", server.http.get("/v1/models").json())
    check("ErrorResponse", server.http.post("/v1/completions", json={}).json())


def test_our_own_document_describes_our_replies(thinker):
    check = checker(thinker.http.get("/openapi.json").json()["components"]["schemas"])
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
            check(request, body)
            check(reply, thinker.post(f"/v1/{path}", **body))
