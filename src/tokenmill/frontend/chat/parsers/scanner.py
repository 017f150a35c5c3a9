"""Reads text that arrives in pieces.

A parse is a generator that yields when it needs more text, so it reads like a parser of a whole
string and cannot depend on where the pieces were cut. No character is read twice, apart from the
few that may begin a marker.
"""

import functools
import json
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from tokenmill.config.json import Json

_T = TypeVar("_T")
Parse: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], object]

_WHITESPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_BETWEEN_BRACKETS = re.compile(r"""[^][{}()"'<]*""")
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class MismatchError(Exception):
    """The text is not what the format expects. The offending character is still unread."""


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._held: list[str] = []

    def feed(self, text: str, *, last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._ended = last

    def release(self) -> str:
        """What was read since the last release, leaving out whatever went to a sink."""
        text = "".join(self._held)
        self._held.clear()
        return text

    def peek(self) -> Parse[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def sees(self, *words: str) -> Parse[str]:
        """The first of the words that comes next, or ""."""
        for word in words:
            while not self._text.startswith(word, self._position):
                ahead = self._text[self._position : self._position + len(word)]
                if self._ended or not word.startswith(ahead):
                    break
                yield
            else:
                return word
        return ""

    def accept(self, *words: str) -> Parse[str]:
        """Read the first of the words that comes next, if any does."""
        return self._take(len((yield from self.sees(*words))))

    def token(self, *words: str) -> Parse[str]:
        """`accept`, after any whitespace."""
        yield from self.whitespace()
        return (yield from self.accept(*words))

    def expect(self, *words: str) -> Parse[str]:
        if word := (yield from self.token(*words)):
            return word
        raise MismatchError

    def whitespace(self) -> Parse[None]:
        yield from self.run(_WHITESPACE)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Parse[str]:
        """Read the longest match of a pattern of the form `[...]*`."""
        pieces = []
        while True:
            match = characters.match(self._text, self._position)
            pieces.append(self._take(len(match[0]) if match else 0, sink))
            if self._position < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parse[str]:
        """Pass on the text before the first marker. Returns that marker, unread, or ""."""
        while True:
            found = _finder(markers, self._ended).search(self._text, self._position)
            self._take((found.start() if found else len(self._text)) - self._position, sink)
            if found and found[0] in markers:
                return found[0]
            if self._ended:
                return ""
            yield

    def bracketed(self, sink: Sink | None = None) -> Parse[None]:
        """Read from an opening bracket through its partner, in JSON or Python.

        Models write raw line breaks and tabs in strings; `sink` gets them as JSON's escapes.
        """
        depth = 0
        while True:
            character = yield from self.peek()
            if character in _IN_STRING:
                yield from self._string(sink)
            elif character in ("", "<"):  # Cut short, or the format's closing tag came early.
                raise MismatchError
            else:
                depth += 1 if self._take(1, sink) in "[{(" else -1
            if depth <= 0:
                return
            yield from self.run(_BETWEEN_BRACKETS, sink)

    def value(self, read: Callable[[str], _T]) -> Parse[_T]:
        """Read one whole value of JSON or Python. `read` converts it, or raises `ValueError`."""
        yield from self.whitespace()
        start = len(self._held)
        if (yield from self.sees("{", "[", "(")):
            yield from self.bracketed()
        else:
            yield from self.run(_SCALAR)
            while (yield from self.peek()) in _IN_STRING:  # Triple quotes are three strings.
                yield from self._string(None)
        try:
            return read("".join(self._held[start:]))
        except ValueError as error:
            raise MismatchError from error

    def _string(self, sink: Sink | None) -> Parse[None]:
        quote = self._take(1, sink)
        escaping = None if sink is None else lambda text: sink(text.translate(_CONTROL_ESCAPES))
        while True:
            yield from self.run(_IN_STRING[quote], escaping)
            if self._take(1, sink) == quote:
                return
            if not (yield from self.peek()):
                raise MismatchError
            self._take(1, sink)

    def _take(self, count: int, sink: Sink | None = None) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        if text:
            (sink or self._held.append)(text)
        return text


def strict_json(text: str) -> Json:
    """Parse JSON that can be written back: no NaN, infinity or lone surrogate. Or `ValueError`."""
    try:
        value: Json = json.loads(text, strict=False)
        dump_json(value).encode()
    except RecursionError as error:
        raise ValueError("nested too deeply") from error
    return value


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


@functools.lru_cache(256)
def _finder(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Finds a marker, or the beginning of one at the end of text that may go on."""
    patterns = [re.escape(marker) for marker in markers]
    if not ended:
        patterns += [re.escape(m[:n]) + r"\Z" for m in markers for n in range(1, len(m))]
    return re.compile("|".join(patterns) or r"(?!)")
