"""An HTTP client that only gathers bytes while it is timed, so that the server is the limit."""

import contextlib
import json
import select
import socket
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import urlsplit

from tokenmill.errors import TokenmillError

_LAST_CHUNK = b"\r\n0\r\n\r\n"
_SECONDS_OF_SILENCE = 60


def encode_post(path: str, body: Mapping[str, object]) -> bytes:
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def exchange(url: str, requests: Sequence[bytes], concurrency: int) -> list[bytearray]:
    """The raw streamed replies. Each connection sends its next request when its reply ends."""
    replies, unsent = [bytearray() for _ in requests], iter(range(len(requests)))
    running: dict[int, tuple[socket.socket, bytearray]] = {}

    def send_next(connection: socket.socket) -> None:
        if (index := next(unsent, None)) is None:
            del running[connection.fileno()]
        else:
            running[connection.fileno()] = connection, replies[index]
            connection.sendall(requests[index])

    address = urlsplit(url)
    with contextlib.ExitStack() as stack, select.epoll() as poller:
        for _ in range(min(concurrency, len(requests))):
            connection = socket.create_connection((address.hostname, address.port or 80))
            poller.register(stack.enter_context(connection), select.EPOLLIN)
            send_next(connection)
        while running:
            if not (ready := poller.poll(_SECONDS_OF_SILENCE)):
                raise TokenmillError("the server fell silent")
            for descriptor, _ in ready:
                connection, reply = running[descriptor]
                reply += (data := connection.recv(2**16))
                if not data or not reply.startswith(b"HTTP/1.1 200 "[: len(reply)]):
                    raise TokenmillError(f"the reply failed: {bytes(reply[-500:])!r}")
                if reply.endswith(_LAST_CHUNK):
                    send_next(connection)
    return replies


def event_data(reply: bytearray) -> Iterator[bytes]:
    """The data of each server-sent event in a raw, chunked reply."""
    body, at = bytearray(), reply.index(b"\r\n\r\n") + 4
    while size := int(reply[at : (start := reply.index(b"\r\n", at) + 2)], 16):
        body += reply[start : start + size]
        at = start + size + 2
    for event in bytes(body).split(b"\n\n"):
        if event.startswith(b"data: "):
            yield event.removeprefix(b"data: ")
