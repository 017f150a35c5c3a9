"""Answers a line of a batch with the handler of the route that its `url` names."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias, TypeVar

from pydantic import BaseModel

from tokenmill.batch.requests import Call
from tokenmill.server.apis.chat.job import ChatJob
from tokenmill.server.apis.chat.route import ChatWriter
from tokenmill.server.apis.chat.schema import ChatCompletion, ChatRequest
from tokenmill.server.apis.common.served import ServedModel
from tokenmill.server.apis.completions.route import CompletionJob
from tokenmill.server.apis.completions.schema import Completion, CompletionRequest
from tokenmill.server.apis.pooling import route as pooling
from tokenmill.server.apis.pooling.schema import (
    EmbeddingRequest,
    InputRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from tokenmill.server.http.body import validate
from tokenmill.server.http.errors import ApiError

_Body = TypeVar("_Body", bound=BaseModel)
_Reply: TypeAlias = Awaitable[Mapping[str, object]]
_Route: TypeAlias = Callable[[ServedModel, dict[str, object]], _Reply]


def answer(served: ServedModel, call: Call) -> _Reply:
    """Raises what the route would."""
    route = _ROUTES.get(call.url)
    if route is None:
        message = f"url {call.url[:200]!r} is not supported; use one of {', '.join(_ROUTES)}"
        raise ApiError(404, message, "url", "invalid_url")
    return route(served, call.body)


def _route(schema: type[_Body], handler: Callable[[ServedModel, _Body], _Reply]) -> _Route:
    def route(served: ServedModel, fields: dict[str, object]) -> _Reply:
        body = validate(schema, fields)
        if getattr(body, "stream", False):
            raise ApiError(400, "stream must be false in a batch", "stream")
        return handler(served, body)

    return route


async def _chat(served: ServedModel, body: ChatRequest) -> ChatCompletion:
    return await ChatWriter(served, body, await ChatJob.prepare(served, body)).response()


async def _complete(served: ServedModel, body: CompletionRequest) -> Completion:
    return await (await CompletionJob.prepare(served, body)).response()


_ROUTES: Mapping[str, _Route] = {
    "/v1/chat/completions": _route(ChatRequest, _chat),
    "/v1/completions": _route(CompletionRequest, _complete),
    "/v1/embeddings": _route(EmbeddingRequest, pooling.embeddings),
    "/classify": _route(InputRequest, pooling.classifications),
    "/pooling": _route(PoolingRequest, pooling.pooled),
    **dict.fromkeys(("/v1/score", "/score"), _route(ScoreRequest, pooling.scores)),
    **dict.fromkeys(("/v1/rerank", "/rerank"), _route(RerankRequest, pooling.ranking)),
}
