"""Follows a reply through the JSON values that have sets in them. The grammar checks its syntax."""

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.grammar.sets.members import END, Items, Members, respelled
from tokenmill.grammar.sets.shapes import Root, Shape

WHITESPACE = b" \t\r\n"
_ARGUMENT_KEYS = ("arguments", "parameters")
_NAMED_CALL = re.compile(rb'[{,]"name":"([^"]+)","(?:arguments|parameters)":$')
_MAX_CALL_HEAD = 256
_WORDS = (b"true", b"false", b"null")
_IN_SCALARS = frozenset(b"0123456789+-.E" + b"".join(_WORDS))
_QUOTE, _BACKSLASH = b'"\\'


class _Frame(NamedTuple):
    """An array or an object that is open."""

    closer: bytes
    shapes: Sequence[Shape]
    members: Members | None
    """If it is a set."""
    start: int | None
    """Where its current item begins in the text; None between an item and its comma."""
    place: int | str = 0
    """The current item's index or key."""


class Position:
    """Text that is not JSON may come before and between the values, and leaves no trace."""

    def __init__(self, roots: Sequence[Root]) -> None:
        self._roots = roots
        self._longest_lead = max(len(root.lead) for root in roots) + len(WHITESPACE)
        self._recent = b""
        self._frames: list[_Frame] = []
        self._text = bytearray()
        """Of the outermost open value, without whitespace between tokens."""
        self._string_start = 0
        self.mode = b""
        """The shortest JSON text that ends as this one does: outside a string, inside one, or
        after a backslash."""

    def copy(self) -> "Position":
        other = copy.copy(self)
        other._frames, other._text = self._frames.copy(), self._text.copy()
        return other

    def reset(self) -> None:
        self._frames, self._text, self.mode = [], bytearray(), b""

    def read(self, data: bytes) -> None:
        """Raises `ConstraintError` if it completes an item that its set has already."""
        for index, byte in enumerate(data):
            if self.mode:
                self._in_string(byte)
            elif byte in b"[{":
                self._open(byte, (self._recent + data[:index]).rstrip())
            elif self._frames:
                self._between_strings(byte)
        self._recent = (self._recent + data)[-self._longest_lead :]

    def dead_ends(self) -> Iterator[bytes]:
        """The continuations that could only repeat an item."""
        for depth, (_, _, members, start, _) in enumerate(reversed(self._frames)):
            if members is None:
                continue
            if start is None:
                yield from (b"," + dead_end for dead_end in members.dead_ends)
                continue
            item = bytes(self._text[start:])
            yield from (end[len(item) :] for end in members.dead_ends if end.startswith(item))
            if depth == 0 and not self.mode and members.has(item):
                yield END

    def open_sets(self) -> Iterator[tuple[Members, bytes]]:
        """Each with the byte that closes its current item, if that is an array or an object."""
        for depth, frame in enumerate(self._frames, 1):
            if frame.members is not None:
                yield frame.members, self._frames[depth].closer if self._frames[depth:] else b""

    @property
    def string(self) -> bytes:
        """The string that is open, from its quote on and `respelled`."""
        return respelled(bytes(self._text[self._string_start :])) if self.mode else b""

    @property
    def is_stuck(self) -> bool:
        """Whether an item has begun that can only be a repetition."""
        return any(
            members.is_spent(bytes(self._text[start:]))
            for _, _, members, start, _ in self._frames
            if members is not None and start is not None
        )

    def _in_string(self, byte: int) -> None:
        self._text.append(byte)
        if byte < ord(" "):
            self.reset()
        elif self.mode != b'"':
            self.mode = b'"'
        elif byte == _BACKSLASH:
            self.mode = b'"\\'
        elif byte == _QUOTE:
            self.mode = b""
            self._end_item()

    def _open(self, byte: int, before: bytes) -> None:
        shapes: list[Shape] = []
        place = self._frames[-1].place if self._frames else 0
        for shape in self._frames[-1].shapes if self._frames else ():
            shapes += shape.of_property(place) if isinstance(place, str) else shape.of_item(place)
        # A root without a lead is an outer value, or the arguments within a call's envelope.
        is_free = not self._frames or (byte == ord("{") and place in _ARGUMENT_KEYS)
        roots = [r for r in self._roots if (before.endswith(r.lead) if r.lead else is_free)]
        if call := _NAMED_CALL.search(self._text[-_MAX_CALL_HEAD:]):
            roots = [root for root in roots if root.tool == call[1]]
        if not self._frames and not roots:
            return
        shapes += [shape for root in roots for shape in root.shapes]
        kind, closer = ("array", b"]") if byte == ord("[") else ("object", b"}")
        shapes = list({id(s.schema): s for s in shapes if s.schema["type"] == kind}.values())
        members = Members(Items(shapes)) if any(shape.is_set for shape in shapes) else None
        self._text.append(byte)
        self._frames.append(_Frame(closer, shapes, members, len(self._text)))

    def _between_strings(self, byte: int) -> None:
        if byte in WHITESPACE or byte in b",]}":
            self._end_item()
        frame = self._frames[-1]
        if byte in WHITESPACE:
            return
        self._text.append(byte)
        if byte == _QUOTE:
            self.mode, self._string_start = b'"', len(self._text) - 1
        elif byte == ord(","):
            place = frame.place + 1 if isinstance(frame.place, int) else frame.place
            self._frames[-1] = frame._replace(start=len(self._text), place=place)
        elif byte == ord(":"):
            with contextlib.suppress(ValueError):
                key = json.loads(self._text[self._string_start : -1])
                self._frames[-1] = frame._replace(place=str(key))
        elif byte == frame.closer[0] and len(self._frames) > 1:
            self._frames.pop()
            self._end_item()
        elif byte not in _IN_SCALARS:
            self.reset()
        elif self._text.endswith(_WORDS):
            self._end_item()

    def _end_item(self) -> None:
        frame = self._frames[-1]
        if frame.members is not None and frame.start is not None and frame.start < len(self._text):
            members = frame.members.plus(bytes(self._text[frame.start :]))
            self._frames[-1] = frame._replace(members=members, start=None)
