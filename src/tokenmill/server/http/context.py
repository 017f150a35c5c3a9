"""Which HTTP request the running code works for. Tasks and worker threads inherit it."""

import logging
import secrets
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple


class RequestContext(NamedTuple):
    id: str
    trace_headers: Mapping[str, str]


current_request: ContextVar[RequestContext | None] = ContextVar("request", default=None)


def request_id() -> str:
    """That of the current request, or outside of one a fresh id."""
    request = current_request.get()
    return request.id if request else secrets.token_hex(16)


def add_request_id(record: logging.LogRecord) -> bool:
    """A logging filter that gives formats `%(request)s`: the id in brackets, or nothing."""
    request = current_request.get()
    record.request = f"[{request.id}] " if request else ""
    return True
