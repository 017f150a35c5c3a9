"""Constraints that are lists of tokens: `allowed_token_ids` and `bad_words`."""

import copy
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from tokenmill.grammar.constraint import ConstraintError, mask_of
from tokenmill.messages.step import TokenMask

_ID_SIZE = array("I").itemsize


class AllowedTokens:
    """The same tokens at every position. A stop token is allowed only if it is among them."""

    def __init__(self, token_ids: Collection[int], vocab_size: int) -> None:
        self._mask = mask_of(token_ids, vocab_size)

    def mask(self) -> TokenMask:
        return self._mask

    def advance(self, token_id: int) -> None:
        pass

    def fork(self) -> "AllowedTokens":
        return self


class BadWords:
    """Forbids the token that would complete one of the sequences within the reply."""

    def __init__(self, words: Iterable[Sequence[int]], vocab_size: int) -> None:
        self._banned_after: defaultdict[bytes, set[int]] = defaultdict(set)
        self._sizes_ending_in: defaultdict[bytes, set[int]] = defaultdict(set)
        """For each token, the sizes of the keys of `_banned_after` that end in it."""
        for word in words:
            prefix = _packed(word[:-1])
            self._banned_after[prefix].add(word[-1])
            self._sizes_ending_in[prefix[-_ID_SIZE:]].add(len(prefix))
        always = mask_of(self._banned_after.pop(b"", set()), vocab_size)
        self._base_mask = mask_of(range(vocab_size), vocab_size) & ~always
        self._vocab_size = vocab_size
        self._longest = max(map(len, self._banned_after), default=0)
        self._recent = b""

    def mask(self) -> TokenMask:
        banned: set[int] = set()
        for size in self._sizes_ending_in.get(self._recent[-_ID_SIZE:], ()):
            banned.update(self._banned_after.get(self._recent[-size:], ()))
        mask = self._base_mask & ~mask_of(banned, self._vocab_size) if banned else self._base_mask
        if not mask.any():
            raise ConstraintError("bad_words forbids every token")
        return mask

    def advance(self, token_id: int) -> None:
        if self._longest:
            self._recent = (self._recent + _packed([token_id]))[-self._longest :]

    def fork(self) -> "BadWords":
        return copy.copy(self)


def _packed(token_ids: Sequence[int]) -> bytes:
    """A tenth of the memory of a tuple."""
    return array("I", token_ids).tobytes()
