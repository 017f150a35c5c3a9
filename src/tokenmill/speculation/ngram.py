"""Drafts from the request's own text: what followed its latest tokens the last time."""

from collections.abc import Sequence

from tokenmill.messages.request import RequestId
from tokenmill.speculation.proposer import Context, Guess

_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.95)
_GRADES = (0, 0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 5, *[6] * 12, 7)
"""By the length of the match."""


class _Lookup:
    """An index of one growing sequence. Each token costs constant time, once."""

    __slots__ = ("_after", "_num_read", "_sizes", "match_length", "source")

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._after: dict[tuple[int, ...], int] = {}
        """The position after each n-gram's latest occurrence."""
        self._num_read = 0
        self.source = 0
        """The position whose token should come next."""
        self.match_length = 0
        """How many tokens before `source` equal the last ones. 0 without a match."""

    def read(self, tokens: list[int]) -> None:
        after, longest = self._after, self._sizes[-1]
        for end in range(self._num_read + 1, len(tokens) + 1):
            # A copy that goes on is a better witness than the latest occurrence of its tail.
            if self.match_length and tokens[self.source] == tokens[end - 1]:
                self.source, self.match_length = self.source + 1, self.match_length + 1
            else:
                self.match_length = 0
            tail = tuple(tokens[max(0, end - longest) : end])
            for size in self._sizes[: max(0, end + 1 - self._sizes.start)]:
                ngram = tail[-size:]
                if size > self.match_length and ngram in after:
                    self.source, self.match_length = after[ngram], size
                after[ngram] = end
        self._num_read = len(tokens)


class NgramProposer:
    priors = _PRIORS

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._lookups: dict[RequestId, _Lookup] = {}

    def guess(self, contexts: Sequence[Context]) -> list[Guess | None]:
        return [self._guess(context) for context in contexts]

    def round_cost(self, count: int) -> float:
        return 0.0

    def catch_up_cost(self, context: Context) -> float:
        return 0.0

    def release(self, request_id: RequestId) -> None:
        self._lookups.pop(request_id, None)

    def reset(self) -> None:
        self._lookups.clear()

    def close(self) -> None:
        self.reset()

    def _guess(self, context: Context) -> Guess | None:
        tokens, depth = context.tokens, len(context.guesses)
        lookup = self._lookups.get(context.request.id)
        if lookup is None:
            lookup = self._lookups[context.request.id] = _Lookup(self._sizes)
        if not depth:
            lookup.read(tokens)
        if not lookup.match_length:
            return None
        # A copy that reaches the end of the text goes on with what it has copied.
        position = lookup.source + depth % (len(tokens) - lookup.source)
        return Guess(tokens[position], _GRADES[min(lookup.match_length + depth, len(_GRADES) - 1)])
