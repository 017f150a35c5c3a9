"""Every failure as a status and a body, in the shape of the API that was called."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from tokenmill.errors import (
    ContextLengthError,
    EnginePausedError,
    EngineStoppedError,
    InvalidRequestError,
    OverloadedError,
    TokenmillError,
)

logger = logging.getLogger(__name__)

_OVERLOADED = "server_overloaded"
_TOO_LONG = "context_length_exceeded"
_ANTHROPIC_KINDS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


class OpenAIErrorDetail(TypedDict):
    message: str
    """The cause, and often the cure."""
    type: str
    """`invalid_request_error`, or `server_error` for a status of 500 or more."""
    param: str | None
    """The field at fault, such as `messages[0].role`, if one is."""
    code: str | None
    """For a program to tell some causes, such as `context_length_exceeded` or `model_not_found`."""


class OpenAIError(TypedDict):
    error: OpenAIErrorDetail
    """What went wrong."""


class AnthropicErrorDetail(TypedDict):
    type: str
    """Such as `invalid_request_error`, `authentication_error` or `overloaded_error`."""
    message: str
    """The cause, and often the cure."""


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail
    """What went wrong."""


class OllamaError(TypedDict):
    error: str
    """The cause, and often the cure."""


@dataclass
class ApiError(TokenmillError):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def for_openai(self) -> OpenAIError:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        # LangChain looks for this code in the error's text, where OpenAI's client does not put it.
        message = self.message + (f" ({_TOO_LONG})" if self.code == _TOO_LONG else "")
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> AnthropicError:
        kind = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_KINDS.get(self.status, kind)
        kind = "overloaded_error" if self.code == _OVERLOADED else kind
        # Anthropic's errors have no code. On these words, Claude Code compacts and tries again.
        message = self.message + (" (prompt is too long)" if self.code == _TOO_LONG else "")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def for_ollama(self) -> OllamaError:
        return {"error": self.message}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            return ApiError(400, str(error), error.param, _TOO_LONG)
        case InvalidRequestError():
            return ApiError(400, str(error), error.param)
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():  # Of a query's parameter, since bodies are checked earlier.
            problem = error.errors()[0]
            return ApiError(400, f"{problem['loc'][1]} {_complaint(problem)}", problem["loc"][1])
        case OverloadedError():
            return ApiError(503, str(error), code=_OVERLOADED, headers={"Retry-After": "1"})
        case EngineStoppedError() | EnginePausedError():
            return ApiError(503, str(error))
    return ApiError(500, "The server failed on this request; its log has the cause")


def report_in_stream(error: Exception) -> ApiError:
    """For a failure after the status line has gone, which no exception handler will see."""
    if not isinstance(error, TokenmillError):
        logger.error("A streamed reply failed", exc_info=error)
    return as_api_error(error)


def install_error_handlers(app: FastAPI) -> None:
    for kind in (TokenmillError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, cause: Exception) -> JSONResponse:
    error, path = as_api_error(cause), request.scope["path"]
    if isinstance(cause, HTTPException):
        error.message = f"{error.message}: {request.method} {path!r}"
    return error_response(error, path)


def error_response(error: ApiError, path: str) -> JSONResponse:
    if path.startswith("/api/"):
        return JSONResponse(error.for_ollama(), error.status, error.headers)
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return JSONResponse(body, error.status, error.headers)


def from_validation(error: ValidationError, body: object) -> ApiError:
    """Name one field. A union gives an error for each member; the deepest path fits best."""
    located = [(_path(problem, body), problem) for problem in error.errors()]
    depth = max(len(path) for path, _ in located)
    path = next(path for path, _ in located if len(path) == depth)
    complaints = dict.fromkeys(_complaint(problem) for at, problem in located if at == path)
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
    return ApiError(400, f"{param or 'The body'} {', or '.join(complaints)}", param or None)


def _path(problem: ErrorDetails, value: object) -> list[object]:
    """The keys that lead to a problem, less pydantic's labels for the members of unions."""
    keys, context = problem["loc"], problem.get("ctx")
    path: list[object] = []
    for position, key in enumerate(keys, 1):
        if isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif problem["type"] != "missing" or position < len(keys):
            continue
        path.append(key)
    if problem["type"] == "refused" and isinstance(context, dict):
        path.append(context["field"])
    return path


def _complaint(problem: ErrorDetails) -> str:
    context = problem.get("ctx")
    match problem["type"]:
        case "missing":
            return "is required"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "should be an object"
        case "union_tag_not_found":
            return "needs a 'type'"
        case "union_tag_invalid" if isinstance(context, dict):
            return (
                f"has the type {context['tag'][:80]!r}, which is not supported; "
                f"use {context['expected_tags']}"
            )
    return problem["msg"].removeprefix("Input ").removeprefix("List ").removeprefix("String ")
