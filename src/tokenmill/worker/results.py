"""Reads each span's result from the rows of a step's output."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.backends.batch import Floats, SamplerOutput
from tokenmill.messages.request import EngineRequest, RequestId, TokenListing
from tokenmill.messages.scores import ListedToken, PackedScores, TokenScore, pack_rows, row_bytes
from tokenmill.messages.step import Masks, Span, Spans, StepResult, TokenMask


class Placed(NamedTuple):
    """A span, and where it is in the step's output."""

    request: EngineRequest
    span: Span
    rows: range
    """The rows that are sampled. Those for prompt logprobs come just before them."""


class Layout(NamedTuple):
    """Where all of a step's spans are. Each plain decode has the row of its own index."""

    spans: Spans
    decodes: Sequence[EngineRequest]
    others: Sequence[Placed]

    def placed(self) -> Iterator[Placed]:
        for row, request in enumerate(self.decodes):
            yield Placed(request, self.spans.decode(row), range(row, row + 1))
        yield from self.others

    def masks_by_row(self, masks: Masks) -> dict[int, TokenMask]:
        if not masks:
            return {}
        ids = self.spans.request_ids
        by_row = {row: own[0] for row, id_ in enumerate(ids) if (own := masks.get(id_))}
        for request, _, rows in self.others:
            by_row.update(zip(rows, masks.get(request.id, ()), strict=False))
        return by_row


def read_sampled(layout: Layout, sampled: SamplerOutput, masks: Masks) -> StepResult:
    token_ids, reader = sampled.token_ids.tolist(), _ScoreReader(sampled, masks)
    result = StepResult(list(zip(token_ids[: len(layout.decodes)], strict=True)))
    result.scores = reader.decodes(layout.decodes)
    for row, request in enumerate(layout.decodes) if masks else ():
        if masks.get(request.id) == ():
            result.token_ids[row] = ()
            result.scores.pop(request.id, None)
    for request, span, rows in layout.others:
        if span.scored:
            result.prompt_scores[request.id] = reader.packed(
                rows.start - len(span.scored), rows.start, request.prompt_logprobs or 0
            )
        if request.id in masks:
            rows = rows[: len(masks[request.id])]
        # Verify the drafts: keep the sampled tokens up to the first that differs from its draft.
        for count, draft in enumerate(span.drafts[: max(0, len(rows) - 1)], 1):
            if token_ids[rows.start + count - 1] != draft:
                rows = rows[:count]
                break
        result.token_ids.append(tuple(token_ids[rows.start : rows.stop]))
        if rows and request.logprobs is not None:
            result.scores[request.id] = reader.sampled(request, rows.start, rows.stop)
    return result


def read_pooled(placed: Sequence[Placed], vectors: Floats) -> StepResult:
    pooled = {request.id: vectors[rows.start].copy() for request, _, rows in placed if rows}
    return StepResult([()] * len(placed), pooled=pooled)


def read_token_vectors(placed: Sequence[Placed], vectors: Floats) -> StepResult:
    """Each span is a whole prompt, and `vectors` has a row for each of their tokens."""
    parts = np.split(vectors, np.cumsum([span.end - span.start for _, span, _ in placed]))
    pooled = {each.request.id: rows.copy() for each, rows in zip(placed, parts, strict=False)}
    return StepResult([()] * len(placed), pooled=pooled)


class _ScoreReader:
    def __init__(self, sampled: SamplerOutput, masks: Masks) -> None:
        self._sampled, self._masks = sampled, masks
        self._width = sampled.top_ids.shape[1]
        self._stride = row_bytes(self._width)

    @functools.cached_property
    def _data(self) -> bytes:
        return pack_rows(*self._sampled)

    def packed(self, first: int, stop: int, num_top: int) -> PackedScores:
        data, stride, size = self._data, self._stride, row_bytes(num_top)
        starts = range(first * stride, stop * stride, stride)
        return PackedScores(b"".join([data[at : at + size] for at in starts]), num_top)

    def decodes(self, requests: Sequence[EngineRequest]) -> dict[RequestId, Sequence[TokenScore]]:
        """Each has the row of its own index."""
        scored = [(row, each) for row, each in enumerate(requests) if each.logprobs is not None]
        data, width, stride = self._data if scored else b"", self._width, self._stride
        return {
            request.id: PackedScores(data[row * stride : (row + 1) * stride], width)
            if request.logprobs == width and request.listing is None
            else self.sampled(request, row, row + 1)
            for row, request in scored
        }

    def sampled(self, request: EngineRequest, first: int, stop: int) -> Sequence[TokenScore]:
        scores = self.packed(first, stop, request.logprobs or 0)
        if (listing := request.listing) is None:
            return scores
        masks = self._masks.get(request.id) or (None,) * (stop - first)
        return tuple(
            score._replace(listed=_listed(self._sampled, row, listing, mask))
            for score, row, mask in zip(scores, range(first, stop), masks, strict=False)
        )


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
