"""Turns the engine's scores into the logprobs that a caller gets."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.outputs import Logprob, PositionLogprobs
from tokenmill.messages.scores import PackedScores, TokenScore, row_format


def position_logprobs(
    parts: Iterable[Sequence[TokenScore]], tokenizer: Tokenizer | None
) -> Iterator[PositionLogprobs]:
    """One for each score of each part. Without a tokenizer, tokens have no text."""
    text_of: Callable[[int], str | None] = tokenizer.texts_by_id.__getitem__ if tokenizer else _none
    for part in parts:
        if isinstance(part, PackedScores):
            places = range(1, part.num_top + 1)
            for row in row_format(part.num_top).iter_unpack(part.data):
                ids = row[1::2]
                logprobs = map(Logprob, row[2::2], (row[0], *places), map(text_of, ids))
                yield dict(zip(ids, logprobs, strict=False))
            continue
        for score in part:
            ranked = [(score.rank, (score.token_id, score.logprob)), *enumerate(score.top, 1)]
            ranked += [(listed.rank, (listed.token_id, listed.logprob)) for listed in score.listed]
            yield {id_: Logprob(logprob, rank, text_of(id_)) for rank, (id_, logprob) in ranked}


def _none(token_id: int) -> None:
    return None
