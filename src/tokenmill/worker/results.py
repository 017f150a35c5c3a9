"""Reads each span's result from the rows of a step's output."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.backends.batch import Floats, SamplerOutput
from tokenmill.messages.request import (
    EngineRequest,
    ListedToken,
    RequestId,
    TokenListing,
    TokenScore,
)
from tokenmill.messages.step import Span, SpanResult, TokenMask

_NOTHING = SpanResult((), (), ())


class Placed(NamedTuple):
    """A span, and where it is in the step's output."""

    request: EngineRequest
    span: Span
    rows: range
    """The rows that are sampled. Those for prompt logprobs come just before them."""


def read_sampled(
    placed: Sequence[Placed], sampled: SamplerOutput, masks: Mapping[RequestId, Sequence[TokenMask]]
) -> list[SpanResult]:
    token_ids = sampled.token_ids.tolist()
    results = []
    for request, span, rows in placed:
        prompt_scores: tuple[TokenScore, ...] = ()
        if span.scored:
            scored = range(rows.start - len(span.scored), rows.start)
            prompt_scores = _scores(sampled, scored, request.prompt_logprobs or 0)
        # Verify the drafts: keep the sampled tokens up to the first that differs from its draft.
        for count, draft in enumerate(span.drafts[: len(rows) - 1], 1):
            if token_ids[rows.start + count - 1] != draft:
                rows = rows[:count]
                break
        scores: tuple[TokenScore, ...] = ()
        if request.logprobs is not None:
            scores = _scores(sampled, rows, request.logprobs)
            if listing := request.listing:
                row_masks = masks.get(request.id) or (None,) * len(rows)
                scores = tuple(
                    score._replace(listed=_listed(sampled, row, listing, mask))
                    for score, row, mask in zip(scores, rows, row_masks, strict=False)
                )
        results.append(SpanResult(tuple(token_ids[rows.start : rows.stop]), scores, prompt_scores))
    return results


def read_pooled(placed: Sequence[Placed], vectors: Floats) -> list[SpanResult]:
    return [
        _NOTHING._replace(pooled=vectors[rows.start].copy()) if rows else _NOTHING
        for _, _, rows in placed
    ]


def read_token_vectors(placed: Sequence[Placed], vectors: Floats) -> list[SpanResult]:
    """Each span is a whole prompt, and `vectors` has a row for each of their tokens."""
    ends = np.cumsum([span.end - span.start for _, span, _ in placed])
    return [_NOTHING._replace(pooled=rows.copy()) for rows in np.split(vectors, ends)[:-1]]


def _listed(
    sampled: SamplerOutput, row: int, listing: TokenListing, mask: TokenMask | None
) -> tuple[ListedToken, ...]:
    ranked = sampled.top_ids[row, : listing.depth]
    if listing.token_ids is not None:
        wanted = np.isin(ranked, listing.token_ids)
    elif mask is not None:
        wanted = np.unpackbits(mask.view(np.uint8), bitorder="little").view(np.bool_)[ranked]
    else:
        wanted = np.ones(len(ranked), np.bool_)
    return tuple(
        ListedToken(int(ranked[place]), float(sampled.top_logprobs[row, place]), place + 1)
        for place in np.flatnonzero(wanted)[: listing.size].tolist()
    )


def _scores(sampled: SamplerOutput, rows: range, num_top: int) -> tuple[TokenScore, ...]:
    return tuple(_score(sampled, row, num_top) for row in rows)


def _score(sampled: SamplerOutput, row: int, num_top: int) -> TokenScore:
    ids, logprobs = sampled.top_ids[row, :num_top], sampled.top_logprobs[row, :num_top]
    return TokenScore(
        token_id=int(sampled.token_ids[row]),
        logprob=float(sampled.logprobs[row]),
        rank=int(sampled.ranks[row]),
        top=tuple(zip(ids.tolist(), logprobs.tolist(), strict=True)),
    )
