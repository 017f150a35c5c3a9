"""Turns `logit_bias`, `min_tokens` and the penalties into sparse edits of a row of logits."""

import copy
import functools
from array import array
from collections.abc import Iterable

from tokenmill.messages.request import EngineRequest

_SUPPRESSED = -1e30
"""Finite, so that a mask which leaves only stop tokens can still end the sequence."""
_CACHED_LISTS = 8


class LogitEdits:
    """One request's edits, kept up to date in constant time per token.

    In order: biases, a penalty for each token seen, and the `min_tokens` ban on stop tokens.
    """

    def __init__(self, request: EngineRequest, with_penalties: bool) -> None:
        self._request = request
        self._sampling = sampling = request.sampling
        tokens, values = _biases(sampling.logit_bias)
        self._tokens, self._values = tokens[:], values[:]
        self._penalty_index: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        if with_penalties and sampling.repetition_penalty != 1:
            for token in request.prompt:
                self._penalty_of(token)

    def record(self, tokens: Iterable[int]) -> None:
        """Count tokens of the reply."""
        for token in tokens:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            penalty = self._sampling.presence_penalty + count * self._sampling.frequency_penalty
            self._values[2 * self._penalty_of(token) + 1] = -penalty

    def after(self, drafts: Iterable[int]) -> "LogitEdits":
        """A copy that has counted these tokens too."""
        other = copy.copy(self)
        other._tokens, other._values = self._tokens[:], self._values[:]
        other._penalty_index, other._counts = dict(self._penalty_index), dict(self._counts)
        other.record(drafts)
        return other

    def append_to(self, tokens: "array[int]", values: "array[float]", position: int) -> None:
        """Add the edits for sampling the token at `position`, in the form of `SamplingBatch`."""
        tokens.extend(self._tokens)
        values.extend(self._values)
        if position - len(self._request.prompt) < self._request.min_tokens:
            stops = _as_array(self._request.stop_token_ids)
            tokens.extend(stops)
            values.extend(array("f", (1.0, _SUPPRESSED)) * len(stops))

    def _penalty_of(self, token: int) -> int:
        if token not in self._penalty_index:
            self._penalty_index[token] = len(self._tokens)
            self._tokens.append(token)
            self._values.extend((self._sampling.repetition_penalty, 0.0))
        return self._penalty_index[token]


# Cached, since either list may span the vocabulary, and a request's sequences all have the same.
@functools.lru_cache(_CACHED_LISTS)
def _biases(logit_bias: tuple[tuple[int, float], ...]) -> "tuple[array[int], array[float]]":
    values = array("f", [value for _, bias in logit_bias for value in (1.0, bias)])
    return array("i", [token for token, _ in logit_bias]), values


@functools.lru_cache(_CACHED_LISTS)
def _as_array(token_ids: frozenset[int]) -> "array[int]":
    return array("i", token_ids)
