"""Overload, oversized input and slow readers, as clients meet them."""

import contextlib
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import anthropic
import openai
import pytest

from tests.support.server import HeldEngine, running_server, wait_until
from tokenmill.frontend.generate.preparation import RequestPreparer
from tokenmill.server.http import transport
from tokenmill.server.http.body import MAX_CONTAINERS, MAX_KEYS, MAX_VALUES

HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"content-type": "application/json"}
PLACES, BODY_BYTES = 4, 2**17


@pytest.fixture(scope="module")
def small(tiny_model):
    options = {"max_body_bytes": BODY_BYTES, "max_queued_body_bytes": BODY_BYTES // 2}
    with running_server(tiny_model, options, max_num_queued_reqs=PLACES) as server:
        yield server


@pytest.fixture
def full(small):
    with HeldEngine():
        connections = [small.send("/v1/completions", prompt="a") for _ in range(PLACES)]
        wait_until(lambda: small.llm.num_unfinished == PLACES)
        yield small
    assert statuses_of(connections) == [200] * PLACES


def statuses_of(connections):
    with contextlib.ExitStack() as stack:
        replies = [stack.enter_context(contextlib.closing(c)).getresponse() for c in connections]
        return [reply.read() and reply.status for reply in replies]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_a_503_in_each_apis_format(full, stream):
    common = {"model": "tiny", "stream": stream}
    with (
        openai.OpenAI(base_url=f"{full.url}/v1", api_key="none", max_retries=0) as client,
        anthropic.Anthropic(base_url=full.url, api_key="none", max_retries=0) as claude,
    ):
        for create, body in (
            (client.completions.create, {"prompt": "a"}),
            (client.chat.completions.create, {"messages": HELLO}),
            (client.responses.create, {"input": "a"}),
        ):
            with pytest.raises(openai.APIStatusError, match="max_num_queued_reqs") as caught:
                create(**common, **body)
            assert (caught.value.status_code, caught.value.code) == (503, "server_overloaded")
            assert caught.value.response.headers["retry-after"] == "1"
        with pytest.raises(anthropic.APIStatusError) as caught:
            claude.messages.create(**common, messages=HELLO, max_tokens=1)
    assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "1")
    assert caught.value.body["error"]["type"] == "overloaded_error"
    assert full.http.get("/health").status_code == 200


def test_a_burst_fills_the_queue_exactly(small):
    def status():
        return small.http.post("/v1/completions", json={"prompt": "a", "stream": True}).status_code

    with ThreadPoolExecutor(PLACES + 8) as pool:
        with HeldEngine():
            statuses = as_completed([pool.submit(status) for _ in range(PLACES + 8)])
            assert [next(statuses).result() for _ in range(8)] == [503] * 8
        assert [each.result() for each in statuses] == [200] * PLACES


def test_a_request_that_fills_the_queue_alone_keeps_nobody_out(small):
    bodies = [{"prompt": ["a", "b"], "n": PLACES // 2}, {"prompt": "a", "n": 2}, {"prompt": "a"}]
    with HeldEngine():
        connections = []
        for body, held in zip(bodies, (PLACES, PLACES + 2, PLACES + 3), strict=True):
            connections.append(small.send("/v1/completions", **body, max_tokens=1))
            wait_until(lambda held=held: small.llm.num_unfinished == held)
    assert statuses_of(connections) == [200] * 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("flag", "fields"),
    [
        ("logprobs", {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 160}),
        ("logprobs", {"prompt": ["a"] * 100, "max_tokens": 1000, "logprobs": 20}),
        ("logprobs", {"prompt": [5] * 1000, "prompt_logprobs": 20, "n": 160}),
        ("logprobs", {"prompt": "a", "n": 1024, "logprobs": 0, "logprob_token_ids": [*range(200)]}),
        ("tokens", {"prompt": "a", "n": 1024, "cache_salt": "a" * 2**14}),
    ],
)
def test_a_product_past_its_limit_is_refused_before_any_work(server, flag, fields, stream):
    before = server.llm.stats().prefix_cache_queries
    error = server.refusal("/v1/completions", **fields, stream=stream)
    assert f"max_request_{flag}" in error["message"]
    assert (server.llm.stats().prefix_cache_queries, server.llm.num_unfinished) == (before, 0)


def test_an_echo_of_long_tokens_has_a_limit_in_characters(server, monkeypatch):
    monkeypatch.setattr(server.llm, "args", replace(server.llm.args, max_request_tokens=1000))
    body = {"prompt": " " * 4001, "echo": True, "max_tokens": 0}
    assert server.post("/v1/completions", **body)["choices"][0]["text"] == body["prompt"]
    for prompt in (body["prompt"], server.llm.tokenizer.encode(body["prompt"])):
        error = server.refusal("/v1/completions", **body | {"prompt": prompt}, n=2)
        assert "8002 characters" in error["message"]


def test_refused_requests_keep_no_place(small):
    assert "split it" in small.refusal("/v1/completions", prompt="a", n=PLACES + 1)["message"]
    small.refusal("/v1/completions", prompt=["a", " a" * 3000], n=2)
    assert len(small.post("/v1/completions", prompt="a", n=PLACES)["choices"]) == PLACES


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 413), (2**22, 413)])
def test_the_limit_on_a_body(small, chunked, extra, status):
    data = b'{"prompt": "a"}'.ljust(BODY_BYTES + extra)
    pieces = (data[start : start + 5000] for start in range(0, len(data), 5000))
    response = small.http.post("/tokenize", content=pieces if chunked else data, headers=JSON)
    assert response.status_code == status
    assert ("--max-body-bytes" in response.text) == (status == 413)


def test_large_bodies_share_a_bound_and_small_ones_pass(small):
    large = {"prompt": "a", "user": "a" * (BODY_BYTES - 100)}
    with HeldEngine():
        connections = [small.send("/v1/completions", **large)]
        wait_until(lambda: small.llm.num_unfinished)
        assert "--max-queued-body-bytes" in small.refusal("/tokenize", 503, **large)["message"]
        assert small.post("/tokenize", prompt="a")["count"] == 1
    assert statuses_of(connections) == [200]
    assert small.post("/tokenize", **large)["count"] == 1


def test_a_declared_length_is_refused_before_the_body_is_sent(small):
    small.http.headers["content-length"] = str(2**40)
    try:
        connection = small.send("/v1/messages")
    finally:
        del small.http.headers["content-length"]
    with contextlib.closing(connection):
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("status", "word", "fields"),
    [
        (413, "objects and arrays", {"metadata": [[]] * MAX_CONTAINERS}),
        (413, "keys", {"logit_bias": dict.fromkeys(range(MAX_KEYS), 0)}),
        (413, "values", {"prompt": [1] * (MAX_VALUES + 1)}),
        (413, "values", {"user": "\\", "prompt": ["a"] * (MAX_VALUES + MAX_KEYS)}),
        (413, "values", {"user": "\\", "prompt": ["a"] * MAX_VALUES}),
        (400, "recursion", {"metadata": json.loads("[" * 250 + "]" * 250)}),
        (400, "1024", {"n": 1025}),
        (400, "256", {"stop": [str(number) for number in range(257)]}),
        (400, "4096", {"stop": "a" * 4097}),
        (400, "characters|bytes|MiB", {"guided_json": {"description": "a" * 2**20}}),
        (400, "2048", {"prompt": "word " * 10**6}),
        (400, "stop_token_ids\\[0\\]", {"stop_token_ids": [None] * 10**6}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused_by_name(server, status, word, fields):
    error = server.refusal("/v1/completions", status, **{"prompt": "a"} | fields)
    assert re.search(word, error["message"])


@pytest.mark.parametrize("marks", ['\\"{[:,', ",\\"])
def test_brackets_in_text_are_text(server, marks):
    text = marks * MAX_VALUES
    assert server.post("/v1/completions", prompt="a", max_tokens=1, user=text)["choices"]


def test_other_streams_go_on_while_a_prompt_is_tokenized(server, monkeypatch):
    began, may_end, prepare = threading.Event(), threading.Event(), RequestPreparer.prepare

    def slow_prepare(self, prompt, *args, **kwargs):
        if prompt["prompt"] == "slow":
            began.set()
            may_end.wait(60)
        return prepare(self, prompt, *args, **kwargs)

    monkeypatch.setattr(RequestPreparer, "prepare", slow_prepare)
    with contextlib.closing(server.send("/v1/completions", prompt="slow")) as slow:
        assert began.wait(60)
        assert server.events("/v1/completions", prompt="a")[-1]["choices"][0]["finish_reason"]
        assert server.llm.num_unfinished == 1
        may_end.set()
        assert slow.getresponse().status == 200


def test_a_reader_that_stalls_holds_back_only_its_own_events(tiny_model, monkeypatch):
    body = {"prompt": "a", "seed": 1, "max_tokens": 600, "ignore_eos": True, "logprobs": 20}
    sent, init = [], transport.EventStream.__init__

    async def counted(events):
        async with contextlib.aclosing(events):
            async for data in events:
                sent.append(len(data))
                yield data

    monkeypatch.setattr(transport.EventStream, "__init__", lambda s, e: init(s, counted(e)))
    with running_server(tiny_model) as server:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with contextlib.closing(server.send("/v1/completions", **body, n=4, stream=True)) as slow:
            wait_until(lambda: server.metrics()["request_success_total", "length"] == 4)
            whole = server.post("/v1/completions", **body, n=4)["choices"]
            while_stalled = sum(sent)
            lines = slow.getresponse().read().decode().split("\n")
    assert while_stalled < sum(sent) / 2
    parts = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    for choice in whole:
        assert "".join(p["text"] for p in parts if p["index"] == choice["index"]) == choice["text"]


def test_a_stuck_step_fails_health_until_it_ends(small, monkeypatch):
    with HeldEngine(), monkeypatch.context() as patch:
        connection = small.send("/v1/completions", prompt="a")
        patch.setattr(small.llm, "step_timeout", 0.05)
        wait_until(lambda: small.http.get("/health").status_code == 503)
        wait_until(lambda: "stuck" in small.http.get("/health").text)
    with contextlib.closing(connection):
        assert connection.getresponse().status == 200
    assert small.http.get("/health").status_code == 200


def test_a_tight_cache_refuses_what_cannot_fit_and_finishes_the_rest(tiny_model, server):
    body = {"prompt": [f"Story {n}" for n in range(32)], "max_tokens": 120, "seed": 3}
    body["ignore_eos"] = True
    roomy = server.llm.stats().num_blocks
    with running_server(tiny_model, kv_cache_memory_bytes=2**26 * 32 // roomy) as tight:
        assert tight.llm.stats().num_blocks == 32  # Four of these replies.
        for stream in (False, True):
            error = tight.refusal("/v1/completions", prompt=[5] * 600, stream=stream)
            assert "cache" in error["message"]
        choices = tight.post("/v1/completions", **body)["choices"]
        metrics = tight.metrics()
    assert choices == server.post("/v1/completions", **body)["choices"]
    assert metrics["num_preemptions_total"] > 0
    assert metrics["kv_cache_usage_perc"] == 0
