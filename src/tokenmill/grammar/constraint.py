"""What the engine needs from a constraint, and the conjunction of several."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from tokenmill.messages.step import TokenMask


class ConstraintError(Exception):
    """A constraint cannot go on. Its sequence ends; no other is affected."""


class TokenConstraint(Protocol):
    """Follows one sequence's reply, token by token."""

    def mask(self) -> TokenMask:
        """The tokens that may come next: at least one, or it raises `ConstraintError`.

        The array may be shared, and nobody writes to it.
        """

    def advance(self, token_id: int) -> None:
        """Append a token that the mask allowed. A `ConstraintError` ends the constraint."""

    def fork(self) -> "TokenConstraint":
        """An independent copy in the same state, for instance to advance over draft tokens."""


def mask_of(token_ids: Collection[int], vocab_size: int) -> TokenMask:
    """The mask that allows exactly these tokens."""
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[:vocab_size][np.fromiter(token_ids, np.intp, len(token_ids))] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def allows(mask: TokenMask, token_id: int) -> bool:
    return bool(int(mask[token_id // 32]) >> token_id % 32 & 1)


class Intersection:
    """Allows the tokens that all its parts allow. The parts are keyed by their request fields."""

    def __init__(self, parts: Sequence[tuple[str, TokenConstraint]]) -> None:
        self._names = [name for name, _ in parts]
        self._parts = [part for _, part in parts]

    def mask(self) -> TokenMask:
        mask = self._parts[0].mask()
        for part in self._parts[1:]:
            mask = mask & part.mask()
        if not mask.any():
            raise ConstraintError(f"no token satisfies {' and '.join(self._names)} together")
        return mask

    def advance(self, token_id: int) -> None:
        for part in self._parts:
            part.advance(token_id)

    def fork(self) -> "Intersection":
        return Intersection(list(zip(self._names, (p.fork() for p in self._parts), strict=True)))
