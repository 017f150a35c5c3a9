"""While a large request is worked on, another is answered from start to end."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from tests.support.server import wait_until
from tokenmill.frontend.generate.logprobs import UnreadScores
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.server.apis.anthropic import route as messages
from tokenmill.server.apis.common.logprobs import LogprobWriter
from tokenmill.server.apis.responses import route as responses
from tokenmill.server.http import offload, transport

LARGE = [{"role": "user", "content": "-" * 2**14}]
SHORT = [{"role": "user", "content": "Hello"}]
LONG = {"max_tokens": 150, "ignore_eos": True}
ECHO = {"prompt": [5] * 150, "echo": True, "logprobs": 1, "max_tokens": 0}


@contextlib.contextmanager
def held(monkeypatch, owner, name, when):
    """Within the block, calls whose arguments satisfy `when` wait. Yields a list of them."""
    calls, may_end, original = [], threading.Event(), getattr(owner, name)

    def wait_first(*args):
        if when(*args):
            calls.append(args)
            assert may_end.wait(30)
        return original(*args)

    monkeypatch.setattr(owner, name, wait_first)
    try:
        yield calls
    finally:
        may_end.set()


@pytest.mark.parametrize(
    ("owner", "name", "path", "body"),
    [
        (transport, "validate", "/v1/chat/completions", {"messages": LARGE, "max_tokens": 1}),
        (messages, "_conversation", "/v1/messages", {"messages": LARGE, "max_tokens": 1}),
        (messages, "_conversation", "/v1/messages/count_tokens", {"messages": LARGE}),
        (responses, "_as_chat", "/v1/responses", {"input": LARGE, "max_output_tokens": 1}),
        (UnreadScores, "take", "/v1/completions", {"prompt": "a", "logprobs": 1, **LONG}),
        (LogprobWriter, "for_completion", "/v1/completions", ECHO),
        (
            LogprobWriter,
            "for_chat",
            "/v1/chat/completions",
            {"messages": SHORT, "logprobs": True, **LONG},
        ),
    ],
)
def test_a_large_body_or_reply_pauses_no_stream(server, monkeypatch, owner, name, path, body):
    with held(monkeypatch, owner, name, lambda *_: not calls) as calls:
        large = server.send(path, **body)
        wait_until(lambda: calls)
        assert server.events("/v1/completions", prompt="a")[-1]["choices"][0]["finish_reason"]
    with contextlib.closing(large):
        assert large.getresponse().status == 200


def test_a_huge_body_holds_up_no_merely_large_one(server, monkeypatch):
    def is_huge(_, fields):
        return len(fields["prompt"]) == 1

    with held(monkeypatch, transport, "validate", is_huge) as calls:
        huge = server.send("/tokenize", prompt="a", user="a" * 2**20)
        wait_until(lambda: calls)
        assert server.post("/tokenize", prompt="-" * 2**14)["tokens"]
    with contextlib.closing(huge):
        assert huge.getresponse().status == 200


def test_a_body_whose_client_has_left_is_never_parsed(server, monkeypatch, caplog):
    caplog.set_level("INFO")
    with held(monkeypatch, transport, "parse_json", lambda data: len(data) > 2**14) as calls:
        first = server.send("/tokenize", messages=LARGE)
        wait_until(lambda: calls)
        server.send("/tokenize", messages=LARGE).close()
        wait_until(lambda: "/tokenize 499" in caplog.text)
    with contextlib.closing(first):
        assert first.getresponse().status == 200
    server.post("/tokenize", messages=LARGE)
    assert len(calls) == 2


def test_the_thread_of_huge_bodies_rests_as_long_as_it_works(monkeypatch):
    clock, rests = SimpleNamespace(now=0), []
    fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=rests.append)
    monkeypatch.setattr(offload, "time", fake)

    async def main():
        thread = offload._PacedThread()
        await thread.run(lambda: setattr(clock, "now", 3))
        clock.now += 1
        await thread.run(lambda: None)

    asyncio.run(main())
    assert rests == [0, 2]


def test_long_texts_are_counted_one_at_a_time(server, monkeypatch):
    monkeypatch.setattr("tokenmill.frontend.runtime.threads._LONG_CHARS", 10)
    with held(monkeypatch, Tokenizer, "encode", lambda _, text, *rest: len(text) > 10) as calls:
        connections = [server.send("/tokenize", prompt="a long text") for _ in range(40)]
        wait_until(lambda: calls and server.llm.num_unfinished == 40)
        monkeypatch.setattr("tokenmill.frontend.runtime.threads._LONG_CHARS", 2**20)
        assert server.metrics()["num_requests_waiting"] == 40
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["choices"]
        assert len(calls) == 1
    for connection in connections:
        with contextlib.closing(connection):
            assert connection.getresponse().status == 200
