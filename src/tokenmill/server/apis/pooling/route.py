"""Embeddings, labels, scores and rankings. The handlers below the routes need no HTTP request."""

import asyncio
import base64
import dataclasses
import functools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.outputs import EncodedOutput, ScoringRequestOutput
from tokenmill.frontend.types.pooling_params import PoolingParams
from tokenmill.lora.request import LoRARequest
from tokenmill.server.apis.common.served import Served, ServedModel
from tokenmill.server.apis.completions.schema import as_prompts
from tokenmill.server.apis.pooling.schema import (
    Classification,
    Classifications,
    Embedding,
    EmbeddingRequest,
    Embeddings,
    InputRequest,
    Pooled,
    PooledList,
    PoolingEnvelope,
    PoolingFields,
    PoolingRequest,
    RankedDocument,
    Ranking,
    RerankRequest,
    Score,
    ScoreRequest,
    Scores,
    ScoringFields,
    Texts,
)
from tokenmill.server.http.context import request_id
from tokenmill.server.http.transport import JsonRoute, documented, json_response

logger = logging.getLogger(__name__)

_FOREIGN_IDS = (
    "LangChain's OpenAIEmbeddings sends the token ids of OpenAI's models unless it is given "
    "check_embedding_ctx_length=False"
)

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/embeddings", responses=documented(Embeddings))
async def create_embeddings(body: EmbeddingRequest, served: Served) -> Response:
    """One vector for each input."""
    return json_response(await embeddings(served, body))


@router.post("/classify", responses=documented(Classifications))
async def classify(body: InputRequest, served: Served) -> Response:
    """The probability of each of a classifier's labels, for each input."""
    return json_response(await classifications(served, body))


@router.post("/pooling", responses=documented(PooledList))
async def pool(body: PoolingRequest, served: Served) -> Response:
    """The model's output for each input: a vector, or a vector or labels for each of its tokens."""
    return json_response(await pooled(served, body))


@router.post("/score", include_in_schema=False)
@router.post("/v1/score", responses=documented(Scores))
async def create_scores(body: ScoreRequest, served: Served) -> Response:
    """A cross-encoder's score of each pair, or the cosine of its embeddings. Also at `/score`."""
    return json_response(await scores(served, body))


@router.post("/rerank", include_in_schema=False)
@router.post("/v1/rerank", responses=documented(Ranking))
async def rerank(body: RerankRequest, served: Served) -> Response:
    """Documents in order of their score. Also at `/rerank`."""
    return json_response(await ranking(served, body))


@router.post("/v2/rerank", responses=documented(Ranking))
async def rerank_as_cohere(body: RerankRequest, served: Served) -> Response:
    """The same with Cohere's scores from 0 to 1, unless `use_activation` is off."""
    if body.use_activation is False:
        return await rerank(body, served)
    reply = await ranking(served, body.model_copy(update={"use_activation": True}))
    for result in reply["results"]:  # An embedding model's cosine may be negative.
        result["relevance_score"] = min(max(result["relevance_score"], 0.0), 1.0)
    return json_response(reply)


async def embeddings(served: ServedModel, body: EmbeddingRequest) -> Embeddings:
    params = PoolingParams(dimensions=body.dimensions, normalize=body.normalize)
    keywords = _keywords(served, body, params)
    _check_token_ids(body, served.llm.model_config.vocab_size)
    with renamed_fields(prompt="input"):
        outputs = await served.llm.embed(as_prompts(body.input, body.cache_salt), **keywords)
    vectors = (output.outputs for output in outputs)
    as_floats = body.encoding_format == "float"
    data = [
        Embedding(
            object="embedding", index=i, embedding=v.embedding if as_floats else _base64(v.data)
        )
        for i, v in enumerate(vectors)
    ]
    return {**_envelope(served, body, "embd-", outputs), "object": "list", "data": data}


async def classifications(served: ServedModel, body: InputRequest) -> Classifications:
    keywords = _keywords(served, body, PoolingParams())
    with renamed_fields(prompt="input"):
        outputs = await served.llm.classify(as_prompts(body.input, body.cache_salt), **keywords)
    data = [
        Classification(index=i, label=each.label, probs=each.probs, num_classes=each.num_classes)
        for i, each in enumerate(output.outputs for output in outputs)
    ]
    return {**_envelope(served, body, "classify-", outputs), "object": "list", "data": data}


async def pooled(served: ServedModel, body: PoolingRequest) -> PooledList:
    params = PoolingParams(dimensions=body.dimensions, normalize=body.normalize, task=body.task)
    keywords = _keywords(served, body, params)
    with renamed_fields(prompt="input"):
        outputs = await served.llm.encode_all(as_prompts(body.input, body.cache_salt), **keywords)
    write = _floats if body.encoding_format == "float" else _base64

    def items() -> list[Pooled]:
        arrays = enumerate(output.outputs.data for output in outputs)
        return [Pooled(object="pooling", index=i, data=write(array)) for i, array in arrays]

    data = await asyncio.to_thread(items)
    return {**_envelope(served, body, "pooling-", outputs), "object": "list", "data": data}


async def scores(served: ServedModel, body: ScoreRequest) -> Scores:
    (first, queries), (second, documents) = body.sides()
    with renamed_fields(query=first, document=second):
        outputs = await _score(served, body, queries, documents)
    data = [
        Score(object="score", index=index, score=output.outputs.score)
        for index, output in enumerate(outputs)
    ]
    return {**_envelope(served, body, "score-", outputs), "object": "list", "data": data}


async def ranking(served: ServedModel, body: RerankRequest) -> Ranking:
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each if isinstance(each, str) else each.text for each in given]
    with renamed_fields(document="documents"):
        outputs = await _score(served, body, body.query, texts)
    results = [
        RankedDocument(index=index, relevance_score=output.outputs.score)
        for index, output in enumerate(outputs)
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    if body.return_documents:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    return {**_envelope(served, body, "rerank-", outputs), "results": results[: body.top_n or None]}


async def _score(
    served: ServedModel, body: ScoringFields, queries: Texts, documents: Texts
) -> list[ScoringRequestOutput]:
    params = PoolingParams(
        max_tokens_per_query=body.max_tokens_per_query or None,
        max_tokens_per_doc=body.max_tokens_per_doc or None,
    )
    keywords = _keywords(served, body, params)
    return await served.llm.score(
        as_prompts(queries, body.cache_salt), as_prompts(documents, body.cache_salt), **keywords
    )


class _Keywords(TypedDict):
    pooling_params: PoolingParams
    lora_request: LoRARequest | None
    tokenization_kwargs: Mapping[str, object]
    request_id: str
    priority: int


def _keywords(served: ServedModel, body: PoolingFields, params: PoolingParams) -> _Keywords:
    """What every call of `AsyncLLM` here takes. `params` has the fields of only this route."""
    adapter, keep = served.check_name(body.model), body.truncate_prompt_tokens
    if keep is None and served.options.auto_truncate:
        keep = -1
    return {
        "pooling_params": dataclasses.replace(
            params, use_activation=body.use_activation, truncate_prompt_tokens=keep
        ),
        "lora_request": adapter,
        "tokenization_kwargs": {"add_special_tokens": body.add_special_tokens},
        "request_id": body.request_id or request_id(),
        "priority": body.priority,
    }


def _check_token_ids(body: EmbeddingRequest, vocab_size: int) -> None:
    """Another tokenizer's ids give wrong vectors, and show only if one is out of range."""
    items = [] if isinstance(body.input, str) else body.input
    largest = [
        max(item, default=0) if isinstance(item, list) else item
        for item in items
        if not isinstance(item, str)
    ]
    if largest and max(largest) >= vocab_size:
        raise InvalidRequestError(
            f"input holds token id {max(largest)}, but the vocabulary is 0 to {vocab_size - 1}. "
            + _FOREIGN_IDS,
            "input",
        )
    if largest:
        _warn_of_token_ids()


@functools.cache
def _warn_of_token_ids() -> None:
    logger.warning("Embedding token ids, which must be this model's own. %s", _FOREIGN_IDS)


def _floats(array: NDArray[np.float32]) -> list[list[float]] | list[float]:
    """Row by row, so that other threads get their turns."""
    if array.ndim > 1:
        return [row.tolist() for row in array]
    vector: list[float] = array.tolist()
    return vector


def _base64(array: NDArray[np.float32]) -> str:
    return base64.b64encode(array.astype("<f4").tobytes()).decode()


def _envelope(
    served: ServedModel,
    body: PoolingFields,
    prefix: str,
    outputs: Sequence[EncodedOutput | ScoringRequestOutput],
) -> PoolingEnvelope:
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    return {
        "id": prefix + outputs[0].request_id,
        "created": int(time.time()),
        "model": served.reply_name(body.model),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
