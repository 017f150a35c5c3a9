"""From texts and pairs of texts to a pooling model's token ids, as sentence-transformers does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.errors import ContextLengthError, InvalidRequestError
from tokenmill.frontend.pooling.pair_prompt import PairPrompt
from tokenmill.frontend.text.encoding import encode_enough
from tokenmill.frontend.text.special_tokens import (
    NO_SPECIAL_TOKENS,
    SpecialTokens,
    special_tokens_of,
)
from tokenmill.frontend.text.tokenizer import Tokenizer

_TEXTS_PER_CALL = 128
"""A refusal waits for the tokenizing of at most this many other texts."""
_MAX_CHARS_AT_ONCE = 2**13


class TokenizedText(NamedTuple):
    """One text's ids, without special tokens."""

    ids: list[int]
    is_whole: bool = True
    """If not, the ids are only the first ones, and still too many for the model."""
    text: str | None = None
    """What the ids stand for, if they came from text and are all of it."""

    def head(self, count: int | None) -> "TokenizedText":
        """At most its first `count` tokens."""
        return self if count is None or count >= len(self.ids) else TokenizedText(self.ids[:count])


class ModelInput(NamedTuple):
    ids: list[int]
    second_text: int | None = None


class PoolingEncoder:
    """Texts are tokenized alone and joined here, so a query is read once for all its documents."""

    def __init__(self, tokenizer: Tokenizer, limit: int, *, lower_case: bool) -> None:
        """`limit` is the most tokens of one input."""
        self._tokenizer = tokenizer
        self._limit = limit
        self._lower_case = lower_case
        self._single, self._pair = (
            special_tokens_of(tokenizer, pair=False),
            special_tokens_of(tokenizer, pair=True),
        )

    def pieces(self, texts: Sequence[str]) -> Iterator[TokenizedText]:
        """Tokenizes in batches as it is read, and of a very long text only the start."""
        longest = max(_MAX_CHARS_AT_ONCE, 8 * self._limit)
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            batch = texts[start : start + _TEXTS_PER_CALL]
            if self._lower_case:
                batch = [text.lower() for text in batch]
            short = self._tokenizer.encode_batch([t for t in batch if len(t) <= longest], False)
            short.reverse()
            for text in batch:
                if len(text) <= longest:
                    yield TokenizedText(short.pop(), True, text)
                else:
                    ids, size = encode_enough(self._tokenizer, text, False, self._limit, longest)
                    yield (
                        TokenizedText(ids, True, text)
                        if size == len(text)
                        else TokenizedText(ids, False)
                    )

    def single(self, piece: TokenizedText, truncate: int | None, *, special: bool) -> ModelInput:
        layout = self._single if special else NO_SPECIAL_TOKENS
        room = self._room(layout, [piece], truncate)
        return ModelInput(layout.before + piece.ids[:room] + layout.after)

    def pair(self, first: TokenizedText, second: TokenizedText, truncate: int | None) -> ModelInput:
        """The longer text is cut first, and then both alike."""
        layout = self._pair
        room = self._room(layout, [first, second], truncate)
        first, second = _cut_pair(first, second, room)
        head = layout.before + first.ids
        return ModelInput(
            head + layout.between + second.ids + layout.after,
            None if layout.type_change is None else len(head) + layout.type_change,
        )

    def prompted_pair(
        self, prompt: PairPrompt, first: TokenizedText, second: TokenizedText, truncate: int | None
    ) -> ModelInput:
        """It is cut as `pair` cuts, but tokenized as one text, so the template stays whole."""
        ids = prompt.encode(self._text(first), self._text(second))
        whole = TokenizedText(ids, first.is_whole and second.is_whole)
        limit = self._room(NO_SPECIAL_TOKENS, [whole], truncate)
        room = len(first.ids) + len(second.ids)
        while len(ids) > limit:
            room -= len(ids) - limit
            if room < 1:
                raise InvalidRequestError(
                    f"{limit} tokens leave no room beside the model's chat template",
                    "truncate_prompt_tokens",
                )
            ids = prompt.encode(*map(self._text, _cut_pair(first, second, room)))
        return ModelInput(ids)

    def _text(self, piece: TokenizedText) -> str:
        if piece.text is not None:
            return piece.text
        return self._tokenizer.decode(piece.ids).rstrip("\N{REPLACEMENT CHARACTER}")

    def room_beside(self, first: TokenizedText | None, *, special: bool = True) -> int:
        """The most tokens of a text that follows `first` in a pair, or for None stands alone."""
        if first is None:
            return self._limit - (self._single.size if special else 0)
        return self._limit - self._pair.size - len(first.ids)

    def _room(
        self, layout: SpecialTokens, pieces: Sequence[TokenizedText], truncate: int | None
    ) -> int:
        """For the texts' own tokens. Without `truncate`, they must fit."""
        special = layout.size
        limit = self._limit if truncate in (None, -1) else min(truncate, self._limit)
        length = special + sum([len(piece.ids) for piece in pieces])
        if truncate is None and length > limit:
            more = "" if all(piece.is_whole for piece in pieces) else "more than "
            raise ContextLengthError.of(
                limit,
                f"the input has {more}{length} tokens; shorten it, set truncate_prompt_tokens to "
                "-1, or start the server with --auto-truncate",
                "prompt",
            )
        if length > limit and limit <= special:
            raise InvalidRequestError(
                f"truncate_prompt_tokens must leave room beside the {special} special tokens",
                "truncate_prompt_tokens",
            )
        return limit - special


def _cut_pair(
    first: TokenizedText, second: TokenizedText, room: int
) -> tuple[TokenizedText, TokenizedText]:
    lengths = len(first.ids), len(second.ids)
    short = min(*lengths, room // 2)
    kept = (room - short, short) if lengths[0] > lengths[1] else (short, room - short)
    return first.head(kept[0]), second.head(kept[1])
