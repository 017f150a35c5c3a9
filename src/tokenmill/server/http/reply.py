"""A reply as JSON. A large one is encoded in pieces, between which other requests go on."""

import asyncio
from collections.abc import Iterator, Mapping

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

_CHUNK_BYTES = 2**18
_SCALARS_PER_PIECE = 2**14


def encode(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


class PiecewiseJson(Response):
    """The bytes of `encode`. A thread would not help, since the encoder holds the GIL."""

    media_type = "application/json"

    def __init__(self, content: Mapping[str, object]) -> None:
        self._content = content
        self.status_code = 200
        self.background = None
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks = [bytearray()]
        for piece in _pieces(self._content):
            if len(chunks[-1]) > _CHUNK_BYTES:
                chunks.append(bytearray())
                await asyncio.sleep(0)
            chunks[-1] += piece
        self.headers["content-length"] = str(sum(map(len, chunks)))
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for number, chunk in enumerate(chunks, 1):
            more = number < len(chunks)
            await send({"type": "http.response.body", "body": bytes(chunk), "more_body": more})


def _pieces(content: Mapping[str, object]) -> Iterator[bytes]:
    """Its lists, such as the choices or the tokens, go a slice at a time."""
    yield b"{"
    for number, (key, value) in enumerate(content.items()):
        yield b"%s%s:" % (b"," if number else b"", encode(key))
        if not isinstance(value, list) or not value:
            yield encode(value)
            continue
        step = _SCALARS_PER_PIECE if isinstance(value[0], int | str) else 1
        for start in range(0, len(value), step):
            yield b"," if start else b"["
            yield encode(value[start : start + step])[1:-1]
        yield b"]"
    yield b"}"
