"""A model behind an OpenAI-compatible server, for `chat` and `complete`.

It uses only the standard library, so that these commands start at once.
"""

import contextlib
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping

from tokenmill.cli.client import ClientRequest, OnText
from tokenmill.errors import ConfigError, InvalidRequestError, TokenmillError

_LIST_TIMEOUT_SECONDS = 10


class RemoteModel:
    def __init__(self, url: str, name: str | None, api_key: str | None) -> None:
        """`url` may leave out `http://` and `/v1`."""
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        except ValueError as error:
            raise ConfigError(f"--url {url!r} is not a URL: {error}") from None
        if parts.scheme not in ("http", "https"):
            raise ConfigError(f"--url must start with http:// or https://, got {url!r}")
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"
        self._api_key = api_key
        self._name = name or self._first_model()

    def reply(self, request: ClientRequest, show: OnText) -> int | None:
        is_text = isinstance(request.prompt, str)
        body = {
            "model": self._name,
            "prompt" if is_text else "messages": request.prompt,
            "max_tokens": request.max_tokens,
            **request.sampling,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        count = None
        for line in self._lines("/completions" if is_text else "/chat/completions", body):
            if not line.startswith(b"data:"):
                continue
            if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                return count
            chunk = _parse(data)
            if message := _at(chunk, "error", "message"):
                raise TokenmillError(f"the reply failed: {message}")
            if isinstance(tokens := _at(chunk, "usage", "completion_tokens"), int):
                count = tokens
            choice = _at(chunk, "choices", 0)
            delta = _at(choice, "delta")
            if thought := _at(delta, "reasoning") or _at(delta, "reasoning_content"):
                show(str(thought), True)
            if text := _at(choice, "text") or _at(delta, "content"):
                show(str(text), False)
        raise TokenmillError(f"{self._url} closed the connection before the reply ended")

    def _first_model(self) -> str:
        name = _at(_parse(b"".join(self._lines("/models"))), "data", 0, "id")
        if not isinstance(name, str):
            raise TokenmillError(f"{self._url}/models lists no model")
        return name

    def _lines(self, path: str, body: Mapping[str, object] | None = None) -> Iterator[bytes]:
        request = urllib.request.Request(self._url + path)
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        if body is not None:
            request.data = json.dumps({k: v for k, v in body.items() if v is not None}).encode()
            request.add_header("Content-Type", "application/json")
        timeout = _LIST_TIMEOUT_SECONDS if body is None else None
        try:
            with urllib.request.urlopen(request, timeout=timeout) as response:
                yield from response
        except urllib.error.HTTPError as error:
            message = _at(_parse(error.read()), "error", "message") or error.reason
            if error.code == 400:
                raise InvalidRequestError(str(message)) from None
            raise TokenmillError(f"{request.full_url} answered {error.code}: {message}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise TokenmillError(
                f"cannot reach {self._url} ({cause}); start `tokenmill serve`, or name a model"
            ) from None


def _parse(data: bytes) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(data)
    return None


def _at(value: object, *path: str | int) -> object:
    """What lies at `path` in parsed JSON, or None."""
    for key in path:
        if isinstance(value, list):
            value = dict(enumerate(value))
        value = value.get(key) if isinstance(value, dict) else None
    return value
