"""Constraints that are lists of tokens: `allowed_token_ids` and `bad_words`."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tokenmill.grammar.constraint import ConstraintError, mask_of
from tokenmill.messages.step import TokenMask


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
        banned_after: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for *prefix, last in words:
            banned_after[tuple(prefix)].add(last)
        always = mask_of(banned_after.pop((), set()), vocab_size)
        self._base_mask = mask_of(range(vocab_size), vocab_size) & ~always
        self._banned_after = dict(banned_after)
        self._lengths = sorted({len(prefix) for prefix in banned_after})
        self._recent: tuple[int, ...] = ()

    def mask(self) -> TokenMask:
        mask = self._base_mask.copy()
        for length in self._lengths:
            for token_id in self._banned_after.get(self._recent[-length:], ()):
                mask[token_id // 32] &= ~np.uint32(1 << token_id % 32)
        if not mask.any():
            raise ConstraintError("bad_words forbids every token")
        return mask

    def advance(self, token_id: int) -> None:
        if self._lengths:
            self._recent = (*self._recent, token_id)[-self._lengths[-1] :]

    def fork(self) -> "BadWords":
        return copy.copy(self)
