"""A request's body, as strict JSON of bounded size."""

import codecs
from collections.abc import AsyncGenerator
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from tokenmill.server.http.errors import ApiError, from_validation

MAX_CONTAINERS = 2**15
MAX_KEYS = 2**18
MAX_VALUES = 2**20
"""These cost far more per byte than text does, in time and in memory."""

_SIGNS_OF_IMAGES = (b'"data:', b'"base64"', b'"images"')

_Body = TypeVar("_Body", bound=BaseModel)


async def read_body(request: Request, max_bytes: int, image_bytes: int = 0) -> bytes:
    """A body that seems to have images may be `image_bytes` longer; see `has_excess_text`."""
    if media_type_of(request) != "application/json":
        # Any web page may post other types to a loopback server without asking first.
        raise ApiError(415, "Send the body with the header 'Content-Type: application/json'")
    data, limit = bytearray(), f"{max_bytes} bytes (--max-body-bytes)"
    if image_bytes:
        limit += f" and {image_bytes} for images (--max-body-image-bytes)"
    async for chunk in bounded_chunks(request, max_bytes + image_bytes, limit):
        data += chunk
        if len(data) - len(chunk) <= max_bytes < len(data) and not may_have_images(data):
            raise too_large(max_bytes)
    return bytes(data)


def media_type_of(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def bounded_chunks(request: Request, most: int, limit: str) -> AsyncGenerator[bytes, None]:
    """`limit` says `most` in words, with the flag that sets it."""

    def check(size: int) -> None:
        if size > most:
            raise ApiError(413, f"The body has more than {limit}")

    check(int(request.headers.get("content-length", 0)))
    size = 0
    async for chunk in request.stream():  # A chunked body declares no length.
        size += len(chunk)
        check(size)
        yield chunk


def too_large(max_bytes: int) -> ApiError:
    return ApiError(413, f"The body has more than {max_bytes} bytes (--max-body-bytes)")


def may_have_images(data: bytes | bytearray) -> bool:
    return any(sign in data for sign in _SIGNS_OF_IMAGES)


def has_excess_text(fields: object, size: int, limit: int) -> bool:
    """Whether parsed JSON, `size` long as it was sent, passes `limit` even without its images."""
    pending = [fields]
    while pending and size > limit:
        match item := pending.pop():
            case {"image_url": str(image) | {"url": str(image)}} | {
                "type": "image",
                "source": {"data": str(image)},
            }:
                size -= len(image)
            case {"images": list(images)}:  # Ollama's form
                size -= sum(len(image) for image in images if isinstance(image, str))
            case dict():
                pending += item.values()
            case list():
                pending += item
    return size > limit


def parse_json(data: bytes) -> dict[str, object]:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
        _check_structure(data)
        # Unlike `json`, this refuses NaN, lone surrogates and nesting beyond 200 levels.
        parsed: object = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object")
    return parsed


def validate(schema: type[_Body], fields: dict[str, object]) -> _Body:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error, fields) from None


def _check_structure(data: bytes) -> None:
    # Marks within strings do not count, but few bodies have enough to be worth telling apart.
    if _excess(data) and (excess := _excess(_without_strings(data))):
        raise ApiError(413, f"The body has more than {excess}")


def _without_strings(data: bytes) -> bytes:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * (MAX_KEYS + MAX_VALUES):
        return data  # The strings alone are too many.
    return b"".join(unescaped.split(b'"')[::2])


def _excess(data: bytes) -> str | None:
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINERS:
        return f"{MAX_CONTAINERS} objects and arrays"
    if data.count(b":") > MAX_KEYS:
        return f"{MAX_KEYS} keys"
    if data.count(b",") >= MAX_VALUES:
        return f"{MAX_VALUES} values"
    return None
