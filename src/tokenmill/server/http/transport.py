"""Bytes in and out: strict JSON, server-sent events, and stopping when the client leaves."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import aclosing
from typing import TypeVar, get_args, get_type_hints

from fastapi import Request, Response
from fastapi.params import Depends
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenmill.server.http.body import has_excess_text, parse_json, read_body, too_large, validate
from tokenmill.server.http.errors import OpenAIError
from tokenmill.server.http.middleware import direct_send
from tokenmill.server.http.offload import body_bytes, offload_if_large_body
from tokenmill.server.http.reply import PiecewiseJson, encode
from tokenmill.server.options import ServerOptions

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

DONE = b"data: [DONE]\n\n"
"""Ends a stream of completions or chat completions."""
KEEP_ALIVE = b": keep-alive\n\n"
"""A comment, which readers of server-sent events skip."""

MAX_WRITE_BYTES = 2**16
"""Events are gathered only up to this size, so that a slow reader still holds the writer back."""
_HOLE = secrets.token_hex(16)
"""No client can know it, so it stands in no other field of an event."""

CLIENT_LEFT = 499
"""The status that nginx logs for this. Nobody receives it."""


class JsonRoute(APIRoute):
    """A route with a JSON `body`, whose handler is cancelled if the client leaves.

    It calls the endpoint itself, in a fraction of FastAPI's time. So any other parameter must be
    the `Request`, or depend on a coroutine function that takes only that.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[object, object, Response]]:
        if self.dependencies:
            raise TypeError(f"the JsonRoute {self.path} would not run its `dependencies`")
        hints = get_type_hints(self.endpoint, include_extras=True)
        schema, endpoint = hints.pop("body"), self.endpoint
        providers = {name: _provider(hint) for name, hint in hints.items() if name != "return"}

        async def answer(request: Request, unparsed: list[bytes]) -> Response:
            options: ServerOptions = request.app.state.options
            body = await offload_if_large_body(lambda: _parse(unparsed.pop(), schema, options))
            request.state.model = getattr(body, "model", None)
            arguments = {name: await provide(request) for name, provide in providers.items()}
            response: Response = await endpoint(body=body, **arguments)
            return response

        async def handle(request: Request) -> Response:
            options: ServerOptions = request.app.state.options
            limits = options.max_body_bytes, options.max_body_image_bytes
            try:  # In a list, so that no frame keeps the bytes once they are parsed.
                unparsed = [await read_body(request, *limits)]
            except ClientDisconnect:
                return Response(status_code=CLIENT_LEFT)
            body_bytes.set(len(unparsed[0]))
            response = await while_connected(answer(request, unparsed), request.receive)
            return response or Response(status_code=CLIENT_LEFT)

        return handle


def _provider(hint: object) -> Callable[[Request], Awaitable[object]]:
    async def itself(request: Request) -> Request:
        return request

    match get_args(hint):
        case (_, Depends(dependency=provide)) if provide is not None:
            return provide
        case _ if hint is Request:
            return itself
    raise TypeError(f"a JsonRoute cannot supply a parameter of type {hint}")


def _parse(data: bytes, schema: type[BaseModel], options: ServerOptions) -> BaseModel:
    fields = parse_json(data)
    if has_excess_text(fields, len(data), options.max_body_bytes):
        raise too_large(options.max_body_bytes)
    if options.enable_log_requests:
        logger.info("Body: %s", json.dumps(fields)[: options.max_log_len])
    return validate(schema, fields)


def documented(
    reply: type | None, error: type = OpenAIError, *, events: str | None = None
) -> dict[int | str, dict[str, object]]:
    """A route's responses for the OpenAPI page. `events` says what its stream holds."""
    success: dict[str, object] = {"model": reply}
    if events is not None:
        success["description"] = f"With `stream`, server-sent events: {events}"
        success["content"] = {EventStream.media_type: {"schema": {"type": "string"}}}
    return {
        200: success,
        "4XX": {"model": error, "description": "The request is refused"},
        503: {"model": error, "description": "The queue is full, or the engine has stopped"},
    }


def json_response(body: Mapping[str, object]) -> Response:
    if any(isinstance(value, list) and len(value) > 1 for value in body.values()):
        return PiecewiseJson(body)
    return Response(encode(body), media_type=PiecewiseJson.media_type)


def event(data: Mapping[str, object]) -> bytes:
    return b"data: " + encode(data) + b"\n\n"


def named_event(data: Mapping[str, object]) -> bytes:
    """An event that repeats its `type` as its name."""
    return f"event: {data['type']}\n".encode() + event(data)


class EventTemplate:
    """Makes events that differ only in one text, without building and encoding all the rest."""

    __slots__ = ("_parts",)

    def __init__(self, describe: Callable[[str], Mapping[str, object]]) -> None:
        """`describe` gives the event's data for a text, which it may use more than once."""
        self._parts = event(describe(_HOLE)).split(encode(_HOLE))

    def fill(self, text: str) -> bytes:
        return to_json(text).join(self._parts)


class EventStream(Response):
    """Sends encoded events as they come, and closes their generator however the reply ends.

    Comments fill any long silence, which proxies and clients would take for a dead server. Some
    clients wait only so long for an event, so what `heartbeat` gives follows each comment.
    """

    media_type = "text/event-stream"

    def __init__(
        self, events: AsyncGenerator[bytes, None], heartbeat: Callable[[], Iterable[bytes]] = tuple
    ) -> None:
        self._events, self._heartbeat = events, heartbeat
        self._sent_at = time.monotonic()
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        options: ServerOptions = scope["app"].state.options
        direct = direct_send(scope, send)
        comments = asyncio.create_task(self._keep_alive(direct, options.sse_keep_alive_interval))
        try:  # In a task of its own, an event does not resume every layer of middleware.
            await while_connected(asyncio.create_task(self._pump(direct)), receive)
        finally:
            comments.cancel()
        await send({"type": "http.response.body"})

    async def _pump(self, send: Send) -> None:
        async with aclosing(self._events) as events:
            async for data in events:
                await self._send(send, data)

    async def _keep_alive(self, send: Send, interval: float) -> None:
        while interval:
            if (left := self._sent_at + interval - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self._send(send, KEEP_ALIVE)
                for data in self._heartbeat():
                    await self._send(send, data)
                await asyncio.sleep(interval)

    def _send(self, send: Send, data: bytes) -> Awaitable[None]:
        self._sent_at = time.monotonic()
        return send({"type": "http.response.body", "body": data, "more_body": True})


async def while_connected(work: Awaitable[_T], receive: Receive) -> _T | None:
    """The result of `work`, or None if the client left first. The body must have been read.

    As `asyncio.timeout` does, it cancels the caller's own task, and takes that back afterwards.
    """
    caller, is_working, has_left = asyncio.current_task(), True, False
    assert caller is not None

    async def watch() -> None:
        nonlocal has_left
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            has_left = is_working and caller.cancel()

    watching = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if caller.cancelling() > has_left:
            raise
        return None
    finally:
        is_working = False
        watching.cancel()
        if has_left:
            caller.uncancel()
