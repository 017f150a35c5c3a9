"""Prompt lookup: drafts what followed an earlier occurrence of the request's last tokens."""

from collections.abc import Sequence

from tokenmill.messages.request import RequestId
from tokenmill.speculation.proposer import Context, Proposal

_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.95)
_BUCKETS = (0, 0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 5, *[6] * 12, 7)
"""The confidence bucket for each length of the match."""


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
            # A match that continues predicts better than the latest occurrence of its suffix.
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
    runs_on_device = False

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._lookups: dict[RequestId, _Lookup] = {}

    def propose(self, contexts: Sequence[Context]) -> list[Proposal | None]:
        return [self._propose(context) for context in contexts]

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

    def _propose(self, context: Context) -> Proposal | None:
        tokens, depth = context.tokens, len(context.proposals)
        lookup = self._lookups.get(context.request.id)
        if lookup is None:
            lookup = self._lookups[context.request.id] = _Lookup(self._sizes)
        if not depth:
            lookup.read(tokens)
        if not lookup.match_length:
            return None
        # A draft that reaches the end of the text wraps around, and repeats what it has copied.
        position = lookup.source + depth % (len(tokens) - lookup.source)
        return Proposal(
            tokens[position], _BUCKETS[min(lookup.match_length + depth, len(_BUCKETS) - 1)]
        )
