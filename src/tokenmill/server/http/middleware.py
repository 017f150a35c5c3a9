"""What happens around every route: an id, a line in the log, the API key and a bound on bodies."""

import asyncio
import hashlib
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.errors import OverloadedError
from tokenmill.server.http.context import RequestContext, current_request
from tokenmill.server.http.errors import ApiError, error_response

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_HOLDS = "tokenmill.holds"
_SEND = "tokenmill.send"
_SANE_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)
_OPEN_PATHS = frozenset({"/", "/docs", "/openapi.json", "/health", "/ping", "/load", "/metrics"})
_POLLED_PATHS = frozenset({"/health", "/ping", "/load", "/metrics", "/v1/models"})
_OPEN_PREFIX = "/playground/"
_SMALL_BODY_BYTES = 2**16
_STARTS_PER_TURN = 32


class RequestIds:
    """Gives a request its id. It goes outermost, so that a 500 has one too."""

    def __init__(self, app: ASGIApp, *, access_log: bool) -> None:
        self._app = app
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started, status = Headers(scope=scope), time.monotonic(), 0
        offered = headers.get("x-request-id", "")
        id_ = offered if _SANE_ID.fullmatch(offered) else secrets.token_hex(16)
        trace = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        # Each request has a task of its own, which takes the value with it.
        current_request.set(RequestContext(id_, trace))
        scope[_SEND] = send

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status, value = message["status"], id_.encode()
                # OpenAI's clients read the first, and Anthropic's the second.
                added = (b"x-request-id", value), (b"request-id", value)
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            del scope[_SEND]  # It refers to the scope, so only the collector could free them.
            if self._access_log:
                _log_access(scope, status, time.monotonic() - started)


def direct_send(scope: Scope, send: Send) -> Send:
    """For the pieces of a body before its last, which no layer of middleware reads or changes."""
    direct: Send = scope.get(_SEND, send)
    return direct


def _log_access(scope: Scope, status: int, seconds: float) -> None:
    """Without the query, where some clients put their key."""
    is_probe = status == 200 and scope["path"] in _POLLED_PATHS
    logger.log(
        logging.DEBUG if is_probe else logging.INFO,
        "%s %s %s %d %.3f s",
        scope["client"][0] if scope["client"] else "-",
        scope["method"],
        scope["raw_path"][:200].decode("ascii", "backslashreplace"),
        status,
        seconds,
    )


class PacedStarts:
    """Starts only a few requests in one turn of the event loop, in their order of arrival.

    Otherwise a whole burst would pass each stage together: streams would pause for all of it, and
    the engine would get its first request only with the last.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._starts = asyncio.Semaphore(_STARTS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._starts.acquire()
        asyncio.get_running_loop().call_soon(self._starts.release)
        await self._app(scope, receive, send)


class QueuedBodies:
    """Bounds the bytes in the bodies of unfinished requests, as they arrive.

    A small body is never refused, so large ones cannot crowd it out; the queue bounds those.
    """

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            added = len(message.get("body", b""))
            size += added
            self._held += added
            if added and size > _SMALL_BODY_BYTES and self._held > max(self._limit, size):
                raise OverloadedError(
                    f"the queue is full: the bodies of unfinished requests have over {self._limit} "
                    "bytes (--max-queued-body-bytes); try again later"
                )
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self._held -= size


class Holds:
    """Ends what `until_replied` has entered. A `JsonRoute` takes no dependency with `yield`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as scope[_HOLDS]:
            await self._app(scope, receive, send)


async def until_replied(request: Request, hold: AbstractAsyncContextManager[_T]) -> _T:
    """Enter `hold`, and leave it when the reply has been sent or the client has left."""
    holds: AsyncExitStack = request.scope[_HOLDS]
    return await holds.enter_async_context(hold)


class ApiKeyCheck:
    """Refuses a request without one of the keys, before its body is read or its route known."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path: str = scope["path"]
        is_open = path in _OPEN_PATHS or path.startswith(_OPEN_PREFIX)
        if (is_open and scope["method"] in ("GET", "HEAD")) or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        refusal = ApiError(
            401,
            "The API key is missing or wrong; send it as 'Authorization: Bearer KEY' or as "
            "'x-api-key: KEY'",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )
        await error_response(refusal, path)(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        # Digests have one length and all are compared, so the time taken tells nothing of a key.
        offered = map(_digest, _offered_keys(headers))
        return sum(secrets.compare_digest(a, b) for a in offered for b in self._digests) > 0


def _offered_keys(headers: Headers) -> Iterator[str]:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield credentials.strip()
    if "x-api-key" in headers:
        yield headers["x-api-key"]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
