"""A streaming client for OpenAI-compatible servers, which notes when each piece arrives.

It often shares cores with the server, so it is the standard library's blocking client: a stream
costs one sleeping thread, and one line read and parsed per token.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlsplit

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import ConfigError, TokenmillError

_DELTA_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


class ServerError(TokenmillError):
    """The server cannot be reached, or a request to it failed."""


@dataclass(frozen=True)
class Reply:
    """Times are in seconds after the request was sent."""

    chunk_times: list[float]
    """When each chunk with text arrived. For a reply without text, when it ended."""
    duration: float
    usage: JsonObject
    """Empty if the server sent none."""


class Client:
    def __init__(self, base_url: str, api_key: str | None, timeout: float) -> None:
        try:
            url = urlsplit(base_url if "://" in base_url else f"http://{base_url}")
            port = url.port
        except ValueError as error:
            raise ConfigError(f"--base-url {base_url!r} is not a URL: {error}") from None
        if url.scheme not in ("http", "https") or not url.hostname or url.query or url.username:
            raise ConfigError("--base-url must look like http://host:port or https://host/v1")
        self._connection_type = HTTPSConnection if url.scheme == "https" else HTTPConnection
        self._host, self._port = url.hostname, port or self._connection_type.default_port
        self._origin = f"{url.scheme}://{url.netloc}"
        self._prefix = url.path.rstrip("/").removesuffix("/v1")
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ConfigError("the API key must be printable ASCII")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def models(self) -> dict[str, int | None]:
        """The server's models, each with its context length if the server tells it."""
        with self._request("GET", "/v1/models", None) as response:
            listing = _parse(response.read()).get("data")
        models: dict[str, int | None] = {}
        for entry in listing if isinstance(listing, list) else ():
            match entry:
                case {"id": str(name), "max_model_len": int(context)}:
                    models[name] = context
                case {"id": str(name)}:
                    models[name] = None
        return models

    def stream(self, endpoint: str, body: Mapping[str, object]) -> Reply:
        """Send one request and read its events to the end. Raises `ServerError`."""
        payload = json.dumps(body).encode()
        times: list[float] = []
        usage: JsonObject = {}
        finished = False
        start = time.perf_counter()
        with self._request("POST", endpoint, payload) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                now = time.perf_counter() - start
                if line[5:].strip() == b"[DONE]":
                    finished = True
                    break
                event = _parse(line[5:])
                if event.get("error"):
                    raise ValueError(_error_message(event))
                if isinstance(reported := event.get("usage"), dict):
                    usage = reported
                match event.get("choices"):
                    case [dict(choice), *_]:
                        finished = finished or bool(choice.get("finish_reason"))
                        if _has_text(choice):
                            times.append(now)
            if not finished:
                raise ValueError("the response is not an event stream, or it ended early")
            duration = time.perf_counter() - start
        return Reply(times or [duration], duration, usage)

    @contextmanager
    def _request(self, method: str, path: str, body: bytes | None) -> Iterator[HTTPResponse]:
        """Any failure, also while the response is read, becomes a `ServerError` with the URL."""
        path = self._prefix + path
        try:
            connection = self._connection_type(self._host, self._port, timeout=self._timeout)
            with closing(connection):
                connection.request(method, path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise ValueError(f"HTTP {response.status}: {_refusal(response)}")
                    yield response
        except (OSError, HTTPException, ValueError) as error:
            raise ServerError(f"{self._origin}{path}: {error}") from None


def _has_text(choice: JsonObject) -> bool:
    if isinstance(delta := choice.get("delta"), dict):
        return any(map(delta.get, _DELTA_FIELDS))
    return bool(choice.get("text"))


def _parse(data: bytes) -> JsonObject:
    try:
        value: Json = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, got {data.strip()[:80]!r}")
    return value


def _refusal(response: HTTPResponse) -> str:
    try:
        return _error_message(_parse(response.read(1 << 16)))
    except ValueError:
        return response.reason


def _error_message(body: JsonObject) -> str:
    match body:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
            message = text
        case _:
            message = json.dumps(body)
    return "".join(letter if letter.isprintable() else " " for letter in message[:500])
