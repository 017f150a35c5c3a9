"""The items that a set has so far, and the beginnings that can only lead to one of them again."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.matcher import BYTES_END, GrammarConstraint, byte_constraint
from tokenmill.grammar.schema import canonical
from tokenmill.grammar.sets.shapes import Shape

END = b"\0"
"""Follows the text of a whole item, so that 1 is not the beginning of 12. JSON has no such byte."""

_STRING = re.compile(rb'"(?:\\.|[^"\\])*"')
_ESCAPE = re.compile(rb"\\(?:u00[0-7][0-9a-fA-F]|[^u])")
_ZEROS = b"0", b"-0"
"""The only integer with two spellings."""
_CACHED_BEGINNINGS = 256
_STRIDE = 32
"""A long item is asked about byte by byte, so its matcher is kept at multiples of this length."""


class Items:
    """The texts that an item of one set may have."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        """`shapes` are the alternatives for the array."""
        self._shapes = shapes
        self.after = functools.lru_cache(_CACHED_BEGINNINGS)(self._after)
        self._kept_at = functools.lru_cache(2)(_advanced)

    @functools.cached_property
    def _start(self) -> GrammarConstraint | None:
        definitions = self._shapes[0].definitions
        if all(shape.definitions is definitions for shape in self._shapes):
            options = [schema for shape in self._shapes for schema in shape.item_schemas]
            with contextlib.suppress(ConstraintError):
                return byte_constraint({"anyOf": options, "$defs": definitions})
        return None

    def _after(self, beginning: bytes) -> bytes:
        """The bytes that may come next, `END` among them. Empty if none may, or it is unknown."""
        if self._start is None or END in beginning:
            return b""
        kept = len(beginning) // _STRIDE * _STRIDE
        try:
            mask = _advanced(self._kept_at(self._start, beginning[:kept]), beginning[kept:]).mask()
        except ConstraintError:
            return b""
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        return np.where(allowed == BYTES_END, END[0], allowed).astype(np.uint8).tobytes()


@dataclass(frozen=True, eq=False)
class Members:
    """Texts here have no whitespace between JSON's tokens."""

    items: Items
    values: frozenset[str] = frozenset()
    strings: frozenset[bytes] = frozenset()
    """All that occur in the items, with their quotes and `respelled`."""
    dead_ends: frozenset[bytes] = frozenset()
    """No new item begins with one of these. If `red` is the only colour with an r, `"r` is one."""

    def has(self, text: bytes) -> bool:
        """Also if the item is spelled in another way."""
        return _value(text) in self.values

    def is_spent(self, beginning: bytes) -> bool:
        """Whether every item that begins so is in the set."""
        return beginning.startswith(tuple(self.dead_ends))

    def is_scarce(self, beginning: bytes) -> bool:
        """False if the text cannot begin an item, or will not be spent after one more."""
        if beginning[:1] not in self.items.after(b""):
            return False
        if self.is_spent(beginning):
            return True
        while len(ways := self._ways_on(beginning)) == 1:
            beginning = ways[0]
        return not ways

    def plus(self, text: bytes) -> "Members":
        if (value := _value(text)) in self.values:
            raise ConstraintError("an item came twice in an array with uniqueItems")
        strings = self.strings.union(map(respelled, _STRING.findall(text)))
        members = replace(self, values=self.values | {value}, strings=strings)
        for spelling in _ZEROS if text in _ZEROS else [text]:
            members = members._with_dead_end(spelling + END)
        return members

    def _with_dead_end(self, path: bytes) -> "Members":
        """Or with its shortest beginning that leads nowhere else."""
        dead_ends = set(self.dead_ends)
        while path and self._ways_on(path[:-1]) == [path]:
            path = path[:-1]
            dead_ends -= {path + bytes([byte]) for byte in self.items.after(path)}
        return replace(self, dead_ends=frozenset({*dead_ends, path}))

    def _ways_on(self, beginning: bytes) -> list[bytes]:
        """At most two of the texts that are a byte longer and no dead ends."""
        longer = (beginning + bytes([byte]) for byte in self.items.after(beginning))
        return list(itertools.islice((text for text in longer if text not in self.dead_ends), 2))


def _advanced(start: GrammarConstraint, text: bytes) -> GrammarConstraint:
    constraint = start.fork()
    for byte in text:
        constraint.advance(byte)
    return constraint


def respelled(string: bytes) -> bytes:
    """A string's text or its beginning, with the shortest spelling of each ASCII character."""

    def shortest(escape: re.Match[bytes]) -> bytes:
        try:
            return json.dumps(json.loads(b'"%s"' % escape[0]), ensure_ascii=False)[1:-1].encode()
        except ValueError:
            return escape[0]

    return _ESCAPE.sub(shortest, string)


def _value(text: bytes) -> str:
    try:
        return canonical(json.loads(text))
    except (ValueError, RecursionError):
        return repr(text)
