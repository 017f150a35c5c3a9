"""Ollama's API through its official client, against OpenAI's API on the same server."""

import json
import math

import jsonschema
import numpy as np
import ollama
import pytest
from PIL import Image

from tests.support.images import file_of, part, user
from tests.support.server import running_server
from tests.support.small_models import write_folder
from tests.support.tools import CHAT_TOOLS, WEATHER_SCHEMA, call_text
from tokenmill.server.apis.ollama.schema import OllamaChatRequest, RunRequest
from tokenmill.server.apis.ollama.translation import as_chat

HELLO = [{"role": "user", "content": "Hello"}]
OPTIONS = {"seed": 3, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "presence_penalty": 0.5}
SHORT = {"num_predict": 6, "seed": 3}


def client_of(server, **headers):
    return ollama.Client(server.url, headers=headers, trust_env=False, timeout=120)


@pytest.fixture(scope="module")
def llama(server):
    with client_of(server) as client:
        yield client


def test_a_chat_is_that_of_openais_api_whole_or_streamed(server, llama):
    same = {"logprobs": True, "top_logprobs": 2, "messages": HELLO}
    expected = server.post(
        "/v1/chat/completions", max_tokens=12, repetition_penalty=1.3, **same, **OPTIONS
    )
    (choice,) = expected["choices"]
    options = {**OPTIONS, "num_predict": 12, "repeat_penalty": 1.3, "num_ctx": 4096, "mirostat": 0}
    whole = llama.chat("tiny:latest", options=options, **same)
    *parts, last = llama.chat("org/alias", options=options, stream=True, **same)
    assert whole.message.content == choice["message"]["content"]
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert [each for part in parts for each in part.logprobs] == whole.logprobs
    scores = [
        [each["logprob"] for each in (token, *token["top_logprobs"])]
        for token in (*whole.logprobs, *choice["logprobs"]["content"])
    ]
    assert scores[:12] == scores[12:]
    assert not any(part.done for part in parts)
    assert (whole.model, last.model, last.message.content) == ("tiny:latest", "org/alias", "")
    for reply in (whole, last):
        assert (reply.done, reply.done_reason, reply.eval_count) == (True, "length", 12)
        assert reply.prompt_eval_count == expected["usage"]["prompt_tokens"]
        phases = reply.load_duration, reply.prompt_eval_duration, reply.eval_duration
        assert 0 < sum(phases) <= reply.total_duration


def test_a_reply_streams_by_default_as_lines_of_json(server):
    response = server.http.post(
        "/api/generate", json={"model": "tiny", "prompt": "a", "options": SHORT}
    )
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in response.iter_lines()][-2:] == [False, True]


@pytest.mark.parametrize("stream", [False, True])
def test_tools_make_a_round_trip(server, llama, stream):
    text = call_text("weather", city="Oslo", days=2) + "\n" + call_text("clock")
    with server.saying(text):
        reply = llama.chat("tiny", HELLO, tools=CHAT_TOOLS, stream=stream)
        (message,) = [r.message for r in (reply if stream else [reply]) if r.message.tool_calls]
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]

    sent = [ollama.Tool.model_validate(tool).model_dump(exclude_none=True) for tool in CHAT_TOOLS]
    results = {"clock": "Noon", "weather": "Rain"}
    ours = [{"role": "tool", "tool_name": name, "content": text} for name, text in results.items()]
    made = [{"id": name, "function": {"name": name, "arguments": given}} for name, given in calls]
    theirs = [
        {"role": "tool", "tool_call_id": name, "content": text} for name, text in results.items()
    ]
    with server.recording() as prompts:
        llama.chat("tiny", [*HELLO, message, *ours], tools=CHAT_TOOLS, options=SHORT)
        messages = [*HELLO, {"role": "assistant", "tool_calls": made}, *theirs]
        server.post("/v1/chat/completions", messages=messages, tools=sent, max_tokens=1)
    assert prompts[0] == prompts[1]


def test_a_call_that_is_cut_short_is_left_out(server, llama):
    with server.saying(text := call_text("weather", city="a long name of a place")):
        limit = {"num_predict": len(server.llm.tokenizer.encode(text)) - 9}
        reply = llama.chat("tiny", HELLO, tools=CHAT_TOOLS, options=limit)
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)


def test_thinking_is_switched_and_kept_apart(thinker):
    with client_of(thinker) as llama, thinker.recording() as prompts:
        with thinker.saying("Hm.</think>Yes."):
            chat = llama.chat("tiny", HELLO, think=True).message
            parts = list(llama.generate("tiny", "Hello", think="high", stream=True))
        llama.chat("tiny", [*HELLO, chat, *HELLO], think=False, options=SHORT)
    assert (chat.thinking, chat.content) == ("Hm.", "Yes.")
    assert ["".join(p.get(key) or "" for p in parts) for key in ("thinking", "response")] == [
        "Hm.",
        "Yes.",
    ]
    assert prompts[0].endswith("assistant\n<think>")
    assert prompts[2].endswith("<think></think>")
    with client_of(thinker) as llama:
        assert llama.show("tiny").capabilities == ["completion", "tools", "thinking"]


@pytest.mark.parametrize("raw", [False, True])
def test_a_format_is_enforced(llama, raw):
    schema = {**WEATHER_SCHEMA, "properties": {"city": {"enum": ["Oslo"]}, "days": {"const": 2}}}
    reply = llama.generate("tiny", "Hello", format=schema, raw=raw, options={"seed": 1})
    jsonschema.validate(json.loads(reply.response), schema)
    assert (
        llama.generate("tiny", "a", format="json", raw=raw, options=SHORT).response.lstrip()[0]
        == "{"
    )


def test_generate_uses_the_template_unless_it_is_raw_and_continues_a_context(server, llama):
    with server.recording() as prompts:
        first = llama.generate("tiny", "Hello", system="Be brief.", options=SHORT)
        llama.chat("tiny", [{"role": "system", "content": "Be brief."}, *HELLO], options=SHORT)
        second = llama.generate("tiny", "More", context=first.context, options=SHORT)
        with server.saying("word " * 20):
            raw = llama.generate("tiny", "Hello", raw=True)
    assert prompts[0] == prompts[1]
    assert prompts[2].startswith(prompts[0] + first.response)
    assert "More<|im_end|>" in prompts[2]
    assert second.context[: len(first.context)] == first.context
    assert (prompts[3], raw.response, raw.context) == ("Hello", "word " * 20, None)


def test_embeddings_and_the_key(tmp_path):
    write_folder(tmp_path)
    options = {"runner": "pooling", "max_model_len": 16}
    with running_server(str(tmp_path), {"api_key": ("secret",)}, **options) as server:
        texts = ["Hello", "world"]
        expected = [
            each["embedding"] for each in server.post("/v1/embeddings", input=texts)["data"]
        ]
        with client_of(server, authorization="Bearer secret") as llama:
            assert llama.embed("tiny", texts).embeddings == expected
            (short,) = llama.embed("tiny", "Hello", dimensions=8).embeddings
            assert short == pytest.approx(expected[0][:8] / np.linalg.norm(expected[0][:8]))
            old = np.array(llama.embeddings("tiny", "Hello").embedding)
            assert old / np.linalg.norm(old) == pytest.approx(expected[0], abs=1e-6)
            assert llama.embed("tiny", "x " * 99).prompt_eval_count == 16
            with pytest.raises(ollama.ResponseError, match="maximum context length"):
                llama.embed("tiny", "x " * 99, truncate=False)
            assert llama.show("tiny").capabilities == ["embedding"]
        with client_of(server) as llama, pytest.raises(ollama.ResponseError, match=r"^The API key"):
            llama.list()


def test_the_models_are_described(server, llama):
    assert [model.model for model in llama.list().models] == ["tiny", "org/alias"]
    (running,) = llama.ps().models
    assert (running.name, running.context_length, running.size_vram) == ("tiny", 2048, 0)
    shown = llama.show("tiny")
    assert shown.template == server.llm.tokenizer.chat_template
    assert (shown.details.family, shown.modelinfo["llama.embedding_length"]) == ("llama", 64)
    assert 2 * shown.modelinfo["general.parameter_count"] == running.size
    assert server.http.get("/api/version").json() == server.http.get("/version").json()
    assert llama.generate("tiny", keep_alive=0).done_reason == "load"  # The only model stays.


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "llama3"}, 404, "does not exist"),
        ({"options": {"mirostat": 2}}, 400, "options.mirostat"),
        ({"options": {"top_p": 7}}, 400, "options.top_p"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, 400, "options.repeat_last_n"),
        ({"template": "{{ .Prompt }}"}, 400, "template"),
        ({"raw": True, "system": "a"}, 400, "system needs the chat template"),
        ({"suffix": "a"}, 400, "fill-in-the-middle"),
        ({"keep_alive": "soon"}, 400, "keep_alive should be seconds"),
        ({"raw": True, "logprobs": True, "top_logprobs": 99}, 400, "top_logprobs is 99"),
        ({"logprobs": True, "top_logprobs": 99}, 400, "top_logprobs is 99"),
        ({"format": {"type": "nothing"}}, 400, "format"),
        ({"images": [b"picture"]}, 400, "image"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llama, fields, status, message):
    with pytest.raises(ollama.ResponseError) as caught:
        llama.generate(**{"model": "tiny", "prompt": "a", **fields})
    assert caught.value.status_code == status
    assert message in caught.value.error


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(300, 300), ("1h30m", 5400), ("1.5s", 1.5), ("250ms", 0.25), ("0", 0), ("-1m", math.inf)],
)
def test_keep_alive_takes_gos_durations(given, seconds):
    assert RunRequest(model="a", keep_alive=given).idle_timeout == seconds


def test_keep_alive_is_no_switch(server):
    assert "keep_alive" in server.refusal("/api/generate", model="tiny", keep_alive=True)


@pytest.mark.parametrize("raw", [False, True])
def test_top_logprobs_alone_asks_for_nothing(llama, raw):
    assert llama.generate("tiny", "a", raw=raw, top_logprobs=2, options=SHORT).logprobs is None


def test_images_reach_the_model_as_in_openais_api(tiny_vision_model):
    red, blue = (Image.new("RGB", (40, 30), colour) for colour in ("red", "blue"))
    with running_server(tiny_vision_model) as server, client_of(server) as llama:
        body = {"messages": [user(part(red), "What?")], "max_tokens": 1, "temperature": 0}
        (choice,) = server.post("/v1/chat/completions", logprobs=True, **body)["choices"]
        asked = {"logprobs": True, "options": {"num_predict": 1, "temperature": 0}}
        message = {"role": "user", "content": "What?", "images": [file_of(red)]}
        replies = (
            llama.chat("tiny", [message], **asked),
            *(llama.generate("tiny", "What?", images=[file_of(i)], **asked) for i in (red, blue)),
        )
        expected = choice["logprobs"]["content"][0]["logprob"]
        assert [reply.logprobs[0].logprob == expected for reply in replies] == [True, True, False]
        assert "vision" in llama.show("tiny").capabilities
        with pytest.raises(ollama.ResponseError, match=r"messages\[0\]\.images\[0\]"):
            llama.chat("tiny", [message | {"images": [b"no picture"]}])


def test_results_are_paired_with_calls_by_name_or_else_in_order():
    calls = [{"function": {"name": name}} for name in "aba"]
    results = [{"role": "tool", "tool_name": name} for name in ("b", "a", None, "c")]
    body = OllamaChatRequest(
        model="m", messages=[{"role": "assistant", "tool_calls": calls}, *results]
    )
    first, *rest = as_chat(body, "m", body.messages).messages
    ids = [call.id for call in first.tool_calls]
    assert len(set(ids)) == 3
    pairs = [(each.tool_call_id, each.name) for each in rest]
    assert pairs == [(ids[1], "b"), (ids[0], "a"), (ids[2], "a"), (None, "c")]
