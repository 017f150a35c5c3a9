"""Forbids the tokens after which an item of a set could only repeat an earlier one.

Most of them are found by how they begin. A token such as `],[` also ends an item, and so changes
what may follow within it. The few that could go wrong in that way are tried on a copy.
"""

import copy
import functools
from collections.abc import Iterator, Sequence

from tokenmill.grammar.constraint import ConstraintError, TokenConstraint, allows, mask_of
from tokenmill.grammar.sets.members import Members
from tokenmill.grammar.sets.position import Position
from tokenmill.grammar.sets.shapes import Root
from tokenmill.grammar.sets.tokens import TokenIndex, Tokens
from tokenmill.grammar.thinking import ReasoningCursor
from tokenmill.messages.step import TokenMask

_CACHED_SETS = 16


class UniqueItems:
    """Narrows the grammar that `roots` came from."""

    def __init__(
        self,
        grammar: TokenConstraint,
        roots: Sequence[Root],
        start: ReasoningCursor,
        index: TokenIndex,
    ) -> None:
        self._grammar = grammar
        self._position = Position(roots)
        self._cursor = start
        self._index = index
        self._before_scarce_items = functools.lru_cache(_CACHED_SETS)(_before_scarce_items)

    def mask(self) -> TokenMask:
        mask, tokens = self._grammar.mask(), self._index.in_mode(self._position.mode)
        banned = {i for text in self._position.dead_ends() for i in tokens.beginning_with(text)}
        is_stuck_after = functools.cache(self._is_stuck_after)
        for token_id in set(self._suspects(tokens)) - banned:
            if allows(mask, token_id) and is_stuck_after(tokens.texts[token_id]):
                banned.add(token_id)
        if banned and not (mask := mask & ~mask_of(banned, len(tokens.texts))).any():
            raise ConstraintError("an array with uniqueItems has no new item left")
        return mask

    def advance(self, token_id: int) -> None:
        vocabulary = self._index.vocabulary
        self._grammar.advance(token_id)
        self._cursor, answer = self._cursor.read(vocabulary.tokens[token_id])
        self._position.read(answer)
        if token_id in vocabulary.control_ids:
            self._position.reset()

    def fork(self) -> "UniqueItems":
        fork = copy.copy(self)
        fork._grammar, fork._position = self._grammar.fork(), self._position.copy()
        return fork

    def _suspects(self, tokens: Tokens) -> Iterator[int]:
        yield from tokens.opening
        string = self._position.string
        for members, closer in self._position.open_sets():
            yield from self._before_scarce_items(members, tokens)
            # An earlier item may come again in another spelling, or with its keys in another order.
            if closer and not string:
                yield from tokens.by_closer[closer] if members.values else ()
            else:
                for known in (known for known in members.strings if known.startswith(string)):
                    yield from tokens.beginning_with(known[len(string) :])

    def _is_stuck_after(self, text: bytes) -> bool:
        position = self._position.copy()
        try:
            position.read(self._cursor.read(text)[1])
        except ConstraintError:
            return True
        return position.is_stuck


def _before_scarce_items(members: Members, tokens: Tokens) -> Sequence[int]:
    """The tokens that go past a comma into an item of which at most one value is left."""
    return [i for text, ids in tokens.by_next_item.items() if members.is_scarce(text) for i in ids]
