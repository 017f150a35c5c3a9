"""Too many connections, senders that stall, and streams with nothing to say."""

import asyncio
import contextlib
import errno
import http.client
import resource
import socket
import time

import anthropic
import openai
import psutil
import pytest

from tests.support.server import HeldEngine, running_server, wait_until
from tokenmill.server.http import connection as connections
from tokenmill.server.http.transport import KEEP_ALIVE, EventStream
from tokenmill.server.process import acceptor
from tokenmill.server.process.listener import connection_limit

HELLO = [{"role": "user", "content": "Hello"}]
TIMEOUT = 0.5
POST = b"POST /tokenize HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def hasty(tiny_model):
    options = {"read_timeout": TIMEOUT, "sse_keep_alive_interval": 0.02, "max_body_bytes": 2**20}
    with running_server(tiny_model, options) as server:
        yield server


def connect(server):
    return socket.create_connection(server.listener.getsockname(), timeout=60)


def status_of(peer):
    response = http.client.HTTPResponse(peer)
    response.begin()
    response.read()
    return response.status


def test_past_the_limit_new_connections_wait_and_open_ones_go_on(tiny_model, caplog):
    with (
        running_server(tiny_model, {"max_connections": 3}) as server,
        contextlib.ExitStack() as stack,
    ):
        first, *idle, last = (stack.enter_context(connect(server)) for _ in range(30))
        last.sendall(HEALTH)
        for _ in range(3):
            first.sendall(HEALTH)
            assert status_of(first) == 200
        last.setblocking(False)
        with pytest.raises(BlockingIOError):
            last.recv(1)
        for peer in idle:
            peer.close()
        last.settimeout(60)
        assert status_of(last) == 200
    (warning,) = [record for record in caplog.records if record.levelname != "INFO"]
    assert "3 are open" in warning.getMessage()


@pytest.mark.parametrize("asked", [None, 10**6])
def test_the_limit_leaves_spare_descriptors(monkeypatch, asked):
    in_use = psutil.Process().num_fds()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (in_use + 256, 10**6))
    assert 256 - 70 < connection_limit(asked) <= 256 - 64
    assert connection_limit(5) == 5


def test_without_descriptors_accepting_pauses_and_then_goes_on(monkeypatch, caplog):
    failures = [OSError(errno.EMFILE, "Too many open files")] * 3

    class Listener(socket.socket):
        def accept(self):
            if failures:
                raise failures.pop()
            return super().accept()

    async def main(listener):
        accepted = asyncio.Queue()
        with contextlib.closing(acceptor.Acceptor(listener, 5, accepted.put)):
            (await accepted.get()).close()

    monkeypatch.setattr(acceptor, "_RETRY_SECONDS", 0.01)
    with Listener() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        with socket.create_connection(listener.getsockname()):
            asyncio.run(asyncio.wait_for(main(listener), 60))
    (warning,) = caplog.messages
    assert "Too many open files" in warning


def test_a_client_that_owes_a_request_times_out(hasty):
    cases = {
        b"": [],
        b"\r\n": [],
        b"GET /heal": [408],
        POST % 100 + b"{": [408],
        POST % 2**21 + b"{": [413],
        HEALTH + b"GET /heal": [200, 408],
    }
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(connect(hasty)) for _ in cases]
        for peer, data in zip(peers, cases, strict=True):
            peer.sendall(data)
        for peer, statuses in zip(peers, cases.values(), strict=True):
            with peer.makefile("rb") as replies:
                heads = replies.read().split(b"HTTP/1.1 ")[1:]
            assert [int(head[:3]) for head in heads] == statuses


@pytest.mark.parametrize(("pace", "status"), [(10**9, 408), (1, 200)])
def test_a_body_may_take_long_if_it_keeps_the_pace(hasty, monkeypatch, pace, status):
    monkeypatch.setattr(connections, "MIN_BYTES_PER_SECOND", pace)
    body = b'{"prompt": "a"}'.ljust(40)
    with connect(hasty) as peer:
        peer.sendall(POST % len(body))
        with contextlib.suppress(ConnectionError):
            for byte in body:
                time.sleep(TIMEOUT / 20)
                peer.sendall(bytes([byte]))
        assert status_of(peer) == status


def test_the_time_that_the_server_takes_does_not_count(hasty):
    with HeldEngine():
        connection = hasty.send("/v1/completions", prompt="a", max_tokens=1)
        connection.sock.sendall(b"\r\n")  # As old clients end a body.
        with connect(hasty) as later:
            assert later.recv(1) == b""
    with contextlib.closing(connection):
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("api", ["completions", "chat", "responses", "messages"])
def test_the_official_clients_read_a_stream_with_comments(hasty, monkeypatch, api):
    sent, send = [], EventStream._send
    monkeypatch.setattr(EventStream, "_send", lambda *args: sent.append(args[2]) or send(*args))
    with (
        openai.OpenAI(base_url=f"{hasty.url}/v1", api_key="none") as client,
        anthropic.Anthropic(base_url=hasty.url, api_key="none") as claude,
        hasty.saying("Good day"),
        contextlib.ExitStack() as stack,
    ):
        with HeldEngine():
            match api:
                case "completions":
                    opened = client.completions.create(model="tiny", prompt="a", stream=True)
                case "chat":
                    opened = client.chat.completions.stream(model="tiny", messages=HELLO)
                case "responses":
                    opened = client.responses.stream(model="tiny", input=HELLO)
                case "messages":
                    opened = claude.messages.stream(model="tiny", messages=HELLO, max_tokens=9)
            stream = stack.enter_context(opened)
            wait_until(lambda: sent.count(KEEP_ALIVE) >= 2)
        match api:
            case "completions":
                text = "".join(chunk.choices[0].text for chunk in stream)
            case "chat":
                text = stream.get_final_completion().choices[0].message.content
            case "responses":
                text = stream.get_final_response().output_text
            case "messages":
                text = stream.get_final_text()
    assert text == "Good day"
    if heartbeat := {"responses": b"response.in_progress", "messages": b"ping"}.get(api):
        assert sent[sent.index(KEEP_ALIVE) + 1].startswith(b"event: " + heartbeat)
