"""HTTP itself, as clients other than Python's write it."""

import http.client
import json
import socket

import pytest

from tokenmill.server.http.connection import MAX_HEAD_BYTES

BODY = b'{"prompt": "Hello"}'
POST = b"POST /tokenize HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
SIZED = b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n" % (len(BODY), BODY)


@pytest.fixture
def ask(server):
    """Sends pieces on one connection, and returns the next reply's status and body."""

    def ask(*pieces):
        for piece in pieces:
            connection.sendall(piece)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.load(response)

    with socket.create_connection(server.listener.getsockname(), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield ask


@pytest.mark.parametrize("rest", [SIZED, CHUNKED + b"\r\n"], ids=["sized", "chunked"])
def test_an_offer_of_http2_is_declined_and_the_request_answered(server, ask, rest, caplog):
    expected, request = (200, server.post("/tokenize", prompt="Hello")), POST + OFFER + rest
    assert ask(request) == expected
    assert ask(*(bytes([byte]) for byte in request)) == expected
    assert ask(b"GET /version HTTP/1.1\r\n" + OFFER + b"\r\n")[0] == 200
    assert not [record for record in caplog.records if record.levelname != "INFO"]


def test_headers_have_a_limit_for_each_request(ask):
    def request(size):
        return (POST + b"Cookie: ").ljust(size - len(SIZED) + len(BODY) - 2, b"a") + b"\r\n" + SIZED

    for _ in range(3):
        assert ask(request(MAX_HEAD_BYTES))[0] == 200
    status, reply = ask(request(MAX_HEAD_BYTES + 1))
    assert status == 431
    assert str(MAX_HEAD_BYTES) in reply["error"]["message"]


@pytest.mark.parametrize("start", [b"GET /", POST + b"A: ", POST + CHUNKED + b"A: "], ids=len)
def test_a_url_a_header_or_a_trailer_that_never_ends_is_refused(ask, start):
    assert ask(start + b"a" * 2 * MAX_HEAD_BYTES)[0] == 431


@pytest.mark.parametrize(
    ("data", "status"), [(b"Hello\r\n\r\n", 400), (b"CONNECT test:80 HTTP/1.1\r\n\r\n", 405)]
)
def test_what_is_no_request_for_this_server_is_refused(ask, data, status):
    assert ask(data)[0] == status


def test_health_answers_a_head_request(server):
    assert server.http.head("/health").status_code == 200
