"""Forbids the tokens after which an item of a set could only repeat an earlier one."""

import bisect
import copy
import functools
import re
from collections.abc import Sequence

from tokenmill.grammar.constraint import ConstraintError, mask_of
from tokenmill.grammar.sets.members import END
from tokenmill.grammar.sets.position import WHITESPACE, Position
from tokenmill.grammar.sets.shapes import Root
from tokenmill.grammar.thinking import ReasoningCursor
from tokenmill.grammar.vocabulary import Vocabulary
from tokenmill.messages.step import TokenMask

_STRING_OR_SPACE = re.compile(rb'("(?:\\.?|[^"\\])*"?)|[ \t\r\n]+', re.DOTALL)


def _compact(data: bytes, mode: bytes) -> bytes:
    if b'"' in data:
        return _STRING_OR_SPACE.sub(rb"\1", mode + data)[len(mode) :]
    return data if mode else data.translate(None, WHITESPACE)


class TokenIndex:
    """Finds tokens by how they begin, apart from whitespace between JSON's tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._spaced = [i for i, data in enumerate(vocabulary.tokens) if data[:1] in WHITESPACE]
        self._sorted = functools.cache(self._sort)
        for mode in (b"", b'"'):  # Now, while no step waits for a mask.
            self._sorted(mode)

    def beginning_with(self, text: bytes, mode: bytes) -> Sequence[int]:
        """`mode` is that of a `Position`. `END` is anything that ends a number."""
        if text.endswith(END):
            ended = (self.beginning_with(text[:-1] + end, mode) for end in (b",", b"]"))
            return [*(i for ids in ended for i in ids), *(self._spaced if text == END else ())]
        texts, token_ids = self._sorted(mode)
        first = bisect.bisect_left(texts, text)
        last = bisect.bisect_right(texts, text, first, key=lambda each: each[: len(text)])
        return token_ids[first:last]

    def _sort(self, mode: bytes) -> tuple[list[bytes], list[int]]:
        texts = [_compact(data, mode) for data in self.vocabulary.tokens]
        token_ids = sorted(range(len(texts)), key=texts.__getitem__)
        return [texts[i] for i in token_ids], token_ids


class UniqueItems:
    """Goes beside the grammar that `roots` came from."""

    def __init__(self, roots: Sequence[Root], start: ReasoningCursor, index: TokenIndex) -> None:
        self._position = Position(roots)
        self._cursor = start
        self._index = index

    def mask(self) -> TokenMask:
        vocabulary, banned = self._index.vocabulary, set[int]()
        for text in self._position.dead_ends():
            if not text:
                raise ConstraintError("an array with uniqueItems has no new item left")
            banned.update(self._index.beginning_with(text, self._position.mode))
        if not banned:
            return vocabulary.all_tokens
        return vocabulary.all_tokens & ~mask_of(banned, len(vocabulary.tokens))

    def advance(self, token_id: int) -> None:
        vocabulary = self._index.vocabulary
        self._cursor, answer = self._cursor.read(vocabulary.tokens[token_id])
        self._position.read(answer)
        if token_id in vocabulary.control_ids:
            self._position.reset()

    def fork(self) -> "UniqueItems":
        fork = copy.copy(self)
        fork._position = self._position.copy()
        return fork
