"""Finds a vocabulary's tokens by what they would do to a JSON text."""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tokenmill.grammar.sets.members import END
from tokenmill.grammar.sets.position import WHITESPACE
from tokenmill.grammar.vocabulary import Vocabulary

_STRING = rb'"(?:\\.?|[^"\\])*"?'
_STRING_OR_SPACE = re.compile(rb"(%s)|[ \t\r\n]+" % _STRING, re.DOTALL)
_STRINGS = re.compile(_STRING, re.DOTALL)
_PUNCTUATION = re.compile(rb"[],}]")
_MAY_BE_JSON = re.compile(rb'[][{}",:0-9+\-.Eaeflnrstu]*')
_FIRST_ITEM = re.compile(rb'\[[-0-9"[{tfn].*,')


def _compact(data: bytes, mode: bytes) -> bytes:
    if b'"' in data:
        return _STRING_OR_SPACE.sub(rb"\1", mode + data)[len(mode) :]
    return data if mode else data.translate(None, WHITESPACE)


def _outline(text: bytes, mode: bytes) -> bytes:
    """With a quote in place of each byte that belongs to a string."""
    return _STRINGS.sub(lambda string: b'"' * len(string[0]), mode + text)[len(mode) :]


class Tokens:
    """As they read in one `Position.mode`. Their texts have no whitespace outside strings."""

    def __init__(self, vocabulary: Vocabulary, mode: bytes) -> None:
        self._spaced = [i for i, data in enumerate(vocabulary.tokens) if data[:1] in WHITESPACE]
        texts = [_compact(data, mode) for data in vocabulary.tokens]
        self.texts: Sequence[bytes] = texts
        self._ids = sorted(range(len(texts)), key=texts.__getitem__)
        self._sorted = [texts[i] for i in self._ids]
        by_next_item, by_closer = defaultdict(list), defaultdict(list)
        self.opening: list[int] = []
        """Those that open an array and go on past its first item."""
        for token_id, text in enumerate(texts):
            if _PUNCTUATION.search(text) and _MAY_BE_JSON.fullmatch(
                outline := _outline(text, mode)
            ):
                for comma in re.finditer(b",", outline):
                    by_next_item[text[comma.end() :]].append(token_id)
                for closer in (b"]", b"}"):
                    if closer in outline:
                        by_closer[closer].append(token_id)
                if _FIRST_ITEM.search(outline):
                    self.opening.append(token_id)
        self.by_next_item: Mapping[bytes, Sequence[int]] = dict(by_next_item)
        """Those with a comma, by what follows it."""
        self.by_closer: Mapping[bytes, Sequence[int]] = by_closer
        """Those that close an array, and those that close an object."""

    def beginning_with(self, text: bytes) -> Sequence[int]:
        """`END` is anything that ends a number."""
        if text.endswith(END):
            ended = (self.beginning_with(text[:-1] + end) for end in (b",", b"]"))
            return [*(i for ids in ended for i in ids), *(self._spaced if text == END else ())]
        first = bisect.bisect_left(self._sorted, text)
        last = bisect.bisect_right(self._sorted, text, first, key=lambda each: each[: len(text)])
        return self._ids[first:last]


class TokenIndex:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.in_mode = functools.cache(functools.partial(Tokens, vocabulary))
        for mode in (b"", b'"'):  # Now, while no step waits for a mask.
            self.in_mode(mode)
