"""Turns `logit_bias`, `min_tokens` and the penalties into sparse edits of a row of logits."""

import copy
from array import array
from collections.abc import Iterable

from tokenmill.messages.request import EngineRequest

_SUPPRESSED = -1e30
"""Finite, so that a mask which leaves only stop tokens can still end the sequence."""


class LogitEdits:
    """One request's edits, kept up to date in constant time per token.

    In order: biases, a penalty for each token seen, and the `min_tokens` ban on stop tokens.
    """

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        self._sampling = sampling = request.sampling
        self.penalizes = sampling.penalizes
        self._tokens = array("i")
        self._values = array("f")
        self._penalty_index: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        for token, bias in sampling.logit_bias:
            self._add(token, 1.0, bias)
        if sampling.repetition_penalty != 1:
            for token in request.prompt:
                self._penalty_of(token)

    def record(self, token: int) -> None:
        """Count a token of the reply."""
        if self.penalizes:
            count = self._counts[token] = self._counts.get(token, 0) + 1
            penalty = self._sampling.presence_penalty + count * self._sampling.frequency_penalty
            self._values[2 * self._penalty_of(token) + 1] = -penalty

    def after(self, drafts: Iterable[int]) -> "LogitEdits":
        """A copy that has counted these tokens too."""
        other = copy.copy(self)
        other._tokens, other._values = self._tokens[:], self._values[:]
        other._penalty_index, other._counts = dict(self._penalty_index), dict(self._counts)
        for token in drafts:
            other.record(token)
        return other

    def append_to(self, tokens: "array[int]", values: "array[float]", position: int) -> None:
        """Add the edits for sampling the token at `position`, in the form of `SamplingBatch`."""
        tokens.extend(self._tokens)
        values.extend(self._values)
        if position - len(self._request.prompt) < self._request.min_tokens:
            for token in self._request.stop_token_ids:
                tokens.append(token)
                values.extend((1.0, _SUPPRESSED))

    def _penalty_of(self, token: int) -> int:
        if token not in self._penalty_index:
            self._penalty_index[token] = len(self._tokens)
            self._add(token, self._sampling.repetition_penalty, 0.0)
        return self._penalty_index[token]

    def _add(self, token: int, penalty: float, shift: float) -> None:
        self._tokens.append(token)
        self._values.extend((penalty, shift))
