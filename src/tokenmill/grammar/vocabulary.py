"""A model's tokens, as grammars see them."""

import functools
from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

from tokenmill.grammar.constraint import mask_of


class Vocabulary:
    """The bytes of each token id of the model. Control tokens and empty ones are not text."""

    def __init__(
        self, tokenizer: Tokenizer, tokens: Sequence[bytes], control_ids: Collection[int]
    ) -> None:
        self.tokens = tokens
        self.control_ids = frozenset(i for i in control_ids if i < len(tokens))
        self.all_tokens = mask_of(range(len(tokens)), len(tokens))
        self._tokenizer = tokenizer

    @functools.cached_property
    def continuation_ids(self) -> Sequence[int]:
        """The tokens that are a single byte from the middle or the end of a character."""
        singles = (bytes([byte]) for byte in range(0x80, 0xC0))
        return [self._ids[data] for data in singles if data in self._ids]

    def tokenize(self, data: bytes) -> list[int]:
        """Text tokens with exactly these bytes; where possible, those that the tokenizer picks."""
        # SentencePiece puts a space before a text, but not after a line break.
        for lead in ("", "\n"):
            ids = self._tokenizer.encode(lead + data.decode(), add_special_tokens=False).ids
            if not all(i < len(self.tokens) and i not in self.control_ids for i in ids):
                break
            start, size = len(ids), 0
            while start and size < len(data):
                start -= 1
                size += len(self.tokens[ids[start]])
            if b"".join(self.tokens[i] for i in ids[start:]) == data:
                return ids[start:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids, start = [], 0
        for _ in data:
            ends = range(min(len(data), start + 16), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                break
            ids.append(self._ids[data[start:end]])
            start = end
        return ids

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: i for i, data in enumerate(self.tokens) if i not in self.control_ids}
