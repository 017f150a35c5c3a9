"""Turns the engine's scores into the logprobs that a caller gets."""

from collections.abc import Callable

from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.outputs import Logprob, PositionLogprobs
from tokenmill.messages.scores import PackedScores, ScoreBuffer, TokenScore


class UnreadScores:
    """One sequence's."""

    __slots__ = ("_text_of", "buffer", "total")

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        """Without a tokenizer, tokens have no text."""
        self._text_of: Callable[[int], str | None] = (
            _no_text if tokenizer is None else tokenizer.texts_by_id.__getitem__
        )
        self.buffer = ScoreBuffer()
        self.total = 0.0
        """The sum of the logprobs that have been taken."""

    def take(self) -> list[PositionLogprobs]:
        if not isinstance(scores := self.buffer.take(), PackedScores):
            return list(map(self._logprobs, scores))
        (ids, logprobs, ranks), width = scores.columns(), 1 + scores.num_top
        for logprob in logprobs[::width]:
            self.total += logprob
        items = zip(ids, map(Logprob, logprobs, ranks, map(self._text_of, ids)), strict=True)
        return list(map(dict, zip(*[items] * width, strict=True)))  # `width` items at a time.

    def _logprobs(self, score: TokenScore) -> PositionLogprobs:
        self.total += score.logprob
        ranked = [(score.rank, (score.token_id, score.logprob)), *enumerate(score.top, 1)]
        ranked += [(listed.rank, (listed.token_id, listed.logprob)) for listed in score.listed]
        return {id_: Logprob(logprob, rank, self._text_of(id_)) for rank, (id_, logprob) in ranked}


def _no_text(token_id: int) -> None:
    return None
