"""Embeddings, scores and rankings. `embeddings`, `scores` and `ranking` need no HTTP request."""

import base64
import time
from collections.abc import Sequence

from fastapi import APIRouter, Response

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
    Texts,
)
from tokenmill.server.http.context import request_id
from tokenmill.server.http.transport import JsonRoute, documented, json_response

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
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank", responses=documented(Ranking))
async def rerank(body: RerankRequest, served: Served) -> Response:
    """Documents in order of their score. Also at `/rerank` and `/v2/rerank`."""
    return json_response(await ranking(served, body))


async def embeddings(served: ServedModel, body: EmbeddingRequest) -> Embeddings:
    adapter, name = served.check_name(body.model), body.request_id or request_id()
    with renamed_fields(prompt="input"):
        outputs = await served.llm.embed(
            as_prompts(body.input, body.cache_salt),
            pooling_params=PoolingParams(
                dimensions=body.dimensions,
                normalize=body.normalize,
                use_activation=body.use_activation,
                truncate_prompt_tokens=body.truncate_prompt_tokens,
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
    served: ServedModel, body: PoolingFields, queries: Texts, documents: Texts
) -> list[ScoringRequestOutput]:
    adapter = served.check_name(body.model)
    return await served.llm.score(
        as_prompts(queries, body.cache_salt),
        as_prompts(documents, body.cache_salt),
        pooling_params=PoolingParams(
            use_activation=body.use_activation, truncate_prompt_tokens=body.truncate_prompt_tokens
        ),
        lora_request=adapter,
        request_id=body.request_id or request_id(),
        priority=body.priority,
    )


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
