"""The items that a set has so far, and the beginnings that can only lead to one of them again."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.matcher import BYTES_END, byte_constraint
from tokenmill.grammar.schema import canonical
from tokenmill.grammar.sets.shapes import Shape
from tokenmill.messages.step import TokenMask

END = b"\0"
"""Follows the text of a whole item, so that 1 is not the beginning of 12. JSON has no such byte."""


@dataclass(frozen=True)
class Members:
    """Texts here have no whitespace between JSON's tokens."""

    shapes: Sequence[Shape]
    """The alternatives for the array."""
    values: frozenset[str] = frozenset()
    dead_ends: frozenset[bytes] = frozenset()
    """No new item begins with one of these. If `red` is the only colour with an r, `"r` is one."""

    def has(self, text: bytes) -> bool:
        """Also if the item is spelled in another way."""
        return _value(text) in self.values

    def plus(self, text: bytes) -> "Members":
        if self.has(text):
            raise ConstraintError("an item came twice in an array with uniqueItems")
        dead_ends, path = set(self.dead_ends), text + END
        for mask in reversed(self._masks(text)):
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            symbols = (END if i == BYTES_END else bytes([i]) for i in allowed)
            others = {path[:-1] + symbol for symbol in symbols} - {path}
            if not others <= dead_ends:
                break
            dead_ends -= others
            path = path[:-1]
        return replace(
            self, values=self.values | {_value(text)}, dead_ends=frozenset({*dead_ends, path})
        )

    def _masks(self, text: bytes) -> list[TokenMask]:
        """The bytes that an item may have after each beginning of `text`, where that is known."""
        definitions = self.shapes[0].definitions
        if any(shape.definitions is not definitions for shape in self.shapes):
            return []
        options = [schema for shape in self.shapes for schema in shape.item_schemas]
        with contextlib.suppress(ConstraintError):
            constraint = byte_constraint({"anyOf": options, "$defs": definitions})
            masks = [constraint.mask()]
            for byte in text:
                constraint.advance(byte)
                masks.append(constraint.mask())
            return masks
        return []


def _value(text: bytes) -> str:
    try:
        return canonical(json.loads(text))
    except (ValueError, RecursionError):
        return repr(text)
