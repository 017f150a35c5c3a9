"""A line of the output: how it is written, and what a later run reads back from it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from pydantic_core import from_json, to_json

from tokenmill.batch.requests import BatchRequest
from tokenmill.server.http.errors import ApiError

_START = b'{"id":"batch_req_'
_DIGEST = re.compile(re.escape(_START) + rb'([0-9a-f]{32})"')


class Record(NamedTuple):
    digest: str
    """Its request's."""
    data: bytes
    error: str | None
    """The message, if the request was refused."""


def make_record(request: BatchRequest, result: Mapping[str, object] | ApiError) -> Record:
    status, message, error = 200, None, None
    if isinstance(result, ApiError):
        status, message = result.status, f"line {request.line}: {result.message}"
        detail = result.for_openai()["error"]
        error = {**detail, "message": message, "line": request.line}
        error["code"] = result.code or detail["type"]
        result = result.for_openai()
    fields = {
        "id": f"batch_req_{request.digest}",
        "custom_id": request.custom_id,
        "response": {"status_code": status, "request_id": request.digest, "body": result},
        "error": error,
    }
    data = to_json(fields, inf_nan_mode="null")
    for end in "\x85\u2028\u2029":  # JSON allows them raw, but `str.splitlines` splits at them
        data = data.replace(end.encode(), b"\\u%04x" % ord(end))
    return Record(request.digest, data + b"\n", message)


def read_record(data: bytes) -> Record | None:
    """None unless it is a whole record."""
    with suppress(ValueError):
        match digest_of(data), from_json(data):
            case str(digest), {"error": None}:
                return Record(digest, data, None)
            case str(digest), {"error": {"message": str(message)}}:
                return Record(digest, data, message)
    return None


def digest_of(data: bytes) -> str | None:
    match = _DIGEST.match(data)
    return match[1].decode() if match else None


def begins_record(data: bytes) -> bool:
    return _START.startswith(data) or data.startswith(_START)
