"""Embeddings, scores and rankings. `embeddings`, `scores` and `ranking` need no HTTP request."""

import base64
import functools
import logging
import time
from collections.abc import Sequence

from fastapi import APIRouter, Response

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.arguments import renamed_fields
from tokenmill.frontend.types.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringRequestOutput,
)
from tokenmill.frontend.types.pooling_params import PoolingParams
from tokenmill.server.apis.common.served import Served, ServedModel
from tokenmill.server.apis.completions.schema import as_prompts
from tokenmill.server.apis.pooling.schema import (
    Embedding,
    EmbeddingRequest,
    Embeddings,
    PoolingEnvelope,
    PoolingFields,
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
    adapter, name = served.check_name(body.model), body.request_id or request_id()
    _check_token_ids(body, served.llm.model_config.vocab_size)
    with renamed_fields(prompt="input"):
        outputs = await served.llm.embed(
            as_prompts(body.input, body.cache_salt),
            pooling_params=PoolingParams(
                dimensions=body.dimensions,
                normalize=body.normalize,
                use_activation=body.use_activation,
                truncate_prompt_tokens=_truncation(served, body),
            ),
            lora_request=adapter,
            tokenization_kwargs={"add_special_tokens": body.add_special_tokens},
            request_id=name,
            priority=body.priority,
        )
    data = [
        Embedding(object="embedding", index=index, embedding=_encoded(output.outputs, body))
        for index, output in enumerate(outputs)
    ]
    return {**_envelope(served, body, "embd-", outputs), "object": "list", "data": data}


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
    adapter = served.check_name(body.model)
    return await served.llm.score(
        as_prompts(queries, body.cache_salt),
        as_prompts(documents, body.cache_salt),
        pooling_params=PoolingParams(
            use_activation=body.use_activation,
            truncate_prompt_tokens=_truncation(served, body),
            max_tokens_per_query=body.max_tokens_per_query or None,
            max_tokens_per_doc=body.max_tokens_per_doc or None,
        ),
        lora_request=adapter,
        tokenization_kwargs={"add_special_tokens": body.add_special_tokens},
        request_id=body.request_id or request_id(),
        priority=body.priority,
    )


def _truncation(served: ServedModel, body: PoolingFields) -> int | None:
    asked = body.truncate_prompt_tokens
    return -1 if asked is None and served.options.auto_truncate else asked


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


def _encoded(output: EmbeddingOutput, body: EmbeddingRequest) -> list[float] | str:
    if body.encoding_format == "float":
        return output.embedding
    return base64.b64encode(output.data.astype("<f4").tobytes()).decode()


def _envelope(
    served: ServedModel,
    body: PoolingFields,
    prefix: str,
    outputs: Sequence[EmbeddingRequestOutput | ScoringRequestOutput],
) -> PoolingEnvelope:
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    return {
        "id": prefix + outputs[0].request_id,
        "created": int(time.time()),
        "model": served.reply_name(body.model),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
