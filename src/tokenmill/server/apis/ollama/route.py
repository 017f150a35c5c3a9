"""Ollama's routes that run a model: `/api/chat`, `/api/generate` and `/api/embed`."""

import time
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.generate.preparation import PreparedRequest
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.server.apis.chat.job import ChatJob, prompt_token_ids
from tokenmill.server.apis.common.listing import AllModels, Models
from tokenmill.server.apis.common.served import ServedModel
from tokenmill.server.apis.completions.route import CompletionJob
from tokenmill.server.apis.ollama.info import served_name
from tokenmill.server.apis.ollama.schema import (
    Embedded,
    EmbedRequest,
    GenerateRequest,
    OldEmbedded,
    OldEmbedRequest,
    OllamaChatRequest,
    OllamaInputMessage,
    OllamaReply,
    ReplyRequest,
    RunRequest,
)
from tokenmill.server.apis.ollama.translation import FIELD_NAMES, as_chat, as_completion
from tokenmill.server.apis.ollama.writer import ReplyWriter, Stopwatch, Unsent, reply_with
from tokenmill.server.apis.pooling.route import embeddings
from tokenmill.server.apis.pooling.schema import EmbeddingRequest
from tokenmill.server.http.errors import OllamaError
from tokenmill.server.http.middleware import until_replied
from tokenmill.server.http.offload import offload_if_large_body
from tokenmill.server.http.transport import JsonRoute, documented, json_response

router = APIRouter(route_class=JsonRoute)


class _Held(NamedTuple):
    served: ServedModel
    name: str
    stopwatch: Stopwatch


@router.post("/api/chat", responses=documented(OllamaReply, OllamaError))
async def ollama_chat(body: OllamaChatRequest, request: Request, models: AllModels) -> Response:
    """Reply to a conversation in Ollama's format. Unless `stream` is false, as lines of JSON."""
    if not body.messages:
        return await _load_or_unload(body, request, models)
    served, name, stopwatch = await _hold(body, request, models)
    chat = await offload_if_large_body(lambda: as_chat(body, name, body.messages, body.tools))
    with renamed_fields(**FIELD_NAMES):
        job = await ChatJob.prepare(served, chat)
    return await ReplyWriter(served.llm, body, job.request, stopwatch).respond()


@router.post("/api/generate", responses=documented(OllamaReply, OllamaError))
async def ollama_generate(body: GenerateRequest, request: Request, models: AllModels) -> Response:
    """Reply to one prompt, which goes through the chat template unless it is `raw`."""
    if not (body.prompt or body.images or body.suffix):
        return await _load_or_unload(body, request, models)
    served, name, stopwatch = await _hold(body, request, models)
    with renamed_fields(**FIELD_NAMES, messages="prompt"):
        prepared = await _prepare(served, body, name)
    gives_context = not (body.raw or body.images)
    return await ReplyWriter(served.llm, body, prepared, stopwatch, gives_context).respond()


@router.post("/api/embed", responses=documented(Embedded, OllamaError))
async def ollama_embed(body: EmbedRequest, request: Request, models: AllModels) -> Response:
    """One vector of unit length for each input."""
    served, name, stopwatch = await _hold(body, request, models)
    if not body.input:
        return json_response(Embedded(model=body.model, embeddings=[]))
    translated = EmbeddingRequest(
        model=name,
        input=body.input,
        dimensions=body.dimensions or None,
        use_activation=True,
        truncate_prompt_tokens=-1 if body.truncate else None,
        request_id=None,
    )
    reply = await embeddings(served, translated)
    vectors = [each["embedding"] for each in reply["data"]]
    timings = stopwatch.timings(reply["usage"]["prompt_tokens"])
    return json_response({"model": body.model, "embeddings": vectors, **timings})


@router.post("/api/embeddings", responses=documented(OldEmbedded, OllamaError))
async def ollama_embeddings(body: OldEmbedRequest, request: Request, models: AllModels) -> Response:
    """The older form of `/api/embed`: one vector, which is not normalized."""
    served, name, _ = await _hold(body, request, models)
    if not body.prompt:
        return json_response(OldEmbedded(embedding=[]))
    translated = EmbeddingRequest(
        model=name, input=body.prompt, use_activation=False, request_id=None
    )
    with renamed_fields(input="prompt"):
        reply = await embeddings(served, translated)
    return json_response(OldEmbedded(embedding=reply["data"][0]["embedding"]))


async def _hold(body: RunRequest, request: Request, models: Models) -> _Held:
    name, stopwatch = served_name(models, body.model), Stopwatch()
    served = await until_replied(request, models.find(name).hold(body.idle_timeout))
    stopwatch.loaded = time.monotonic_ns()
    return _Held(served, name, stopwatch)


async def _load_or_unload(body: ReplyRequest, request: Request, models: Models) -> Response:
    reply, model = reply_with(body, Unsent()), models.find(served_name(models, body.model))
    reply["done"] = True
    if body.idle_timeout == 0 and not model.pinned:
        reply["done_reason"] = "unload"
        model.unload()
    else:
        reply["done_reason"] = "load"
        await _hold(body, request, models)
    return json_response(reply)


async def _prepare(served: ServedModel, body: GenerateRequest, name: str) -> PreparedRequest:
    llm, prompt = served.llm, body.prompt
    given: str | list[int] = prompt
    if body.raw or body.suffix or not llm.tokenizer.chat_template:
        for field in ("system", "images", *(["context"] if body.raw or body.suffix else [])):
            if getattr(body, field):
                cause = "raw or suffix" if body.raw or body.suffix else "this model, which has none"
                message = f"{field} needs the chat template, so it cannot be used with {cause}"
                raise InvalidRequestError(message, field)
        if body.context:
            given = body.context + await llm.tokenize(prompt, add_special_tokens=False)
    else:
        system = [OllamaInputMessage(role="system", content=body.system)] if body.system else []
        messages = [*system, OllamaInputMessage(role="user", content=prompt, images=body.images)]
        chat = await offload_if_large_body(lambda: as_chat(body, name, messages))
        if not body.context:
            return (await ChatJob.prepare(served, chat)).request
        if body.images:
            raise InvalidRequestError(
                "context cannot be used with images; use /api/chat", "context"
            )
        given = body.context + await prompt_token_ids(served, chat)
    most = llm.default_max_tokens or llm.model_config.max_model_len
    completion = await offload_if_large_body(lambda: as_completion(body, name, given, most))
    return (await CompletionJob.prepare(served, completion)).requests[0]
