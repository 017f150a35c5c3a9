"""Reads regular expressions as JavaScript spells them, and writes them as Rust does."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, assert_never

from tokenmill.grammar.constraint import ConstraintError

LAST_CHARACTER = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)


@dataclass(frozen=True, eq=False)
class Chars:
    ranges: tuple[tuple[int, int], ...]
    """Of code points, with both ends included. They are sorted and do not touch."""

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> "Chars":
        merged: list[tuple[int, int]] = []
        for low, high in sorted(ranges):
            if merged and low <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(merged[-1][1], high)
            else:
                merged.append((low, high))
        return cls(tuple(merged))

    def __invert__(self) -> "Chars":
        """The other characters. Half of a surrogate pair is none."""
        taken = Chars.of([*self.ranges, _SURROGATES]).ranges
        lows = [0, *(high + 1 for _, high in taken)]
        highs = [*(low - 1 for low, _ in taken), LAST_CHARACTER]
        return Chars(tuple(gap for gap in zip(lows, highs, strict=True) if gap[0] <= gap[1]))

    def __contains__(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges)


@dataclass(frozen=True, eq=False)
class Concatenation:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    options: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repetition:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class LookAhead:
    item: "Node"
    is_positive: bool


@dataclass(frozen=True, eq=False)
class UnicodeClass:
    """A class with a property, such as `\\p{L}`. Only Rust knows its characters."""

    text: str


class Start:
    """`^`"""


Node: TypeAlias = (
    Chars | Concatenation | Alternation | Repetition | LookAhead | UnicodeClass | Start
)

ANY = ~Chars(())
ANYTHING = Repetition(ANY, 0, None)
START = Start()
END = LookAhead(ANY, is_positive=False)


def _each(text: str) -> list[tuple[int, int]]:
    return [(ord(char), ord(char)) for char in text]


_CLASSES: Mapping[str, Chars] = {
    "d": Chars.of([(0x30, 0x39)]),
    "w": Chars.of([(0x30, 0x39), (0x41, 0x5A), (0x61, 0x7A), *_each("_")]),
    "s": Chars.of(
        [(9, 13), (0x2000, 0x200A), *_each(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
    ),
}
_DOT = ~Chars.of(_each("\n\r\u2028\u2029"))
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}
_UNICODE_CLASS = r"\\[pP]\{[\w=]+\}|\[(?=(?:\\.|[^]\\])*?\\[pP])(?:\\.|[^]\\])*\]"
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> Node:
    """Raises `ConstraintError` for what no finite automaton here can match."""
    parser = _Parser(pattern)
    node = parser.alternation()
    if parser.take(r"\)"):
        raise ConstraintError("it closes a group that is not open")
    return node


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0

    def take(self, syntax: str) -> re.Match[str] | None:
        if found := re.compile(syntax, re.DOTALL).match(self._pattern, self._position):
            self._position = found.end()
        return found

    def alternation(self) -> Node:
        options = [self._concatenation()]
        while self.take(r"\|"):
            options.append(self._concatenation())
        return options[0] if len(options) == 1 else Alternation(tuple(options))

    def _concatenation(self) -> Concatenation:
        items: list[Node] = []
        while self.take(r"(?=[^|)])"):
            item = self._atom()
            if count := self.take(r"([*+?])\??"):
                item = Repetition(item, *_COUNTS[count[1]])
            elif count := self.take(r"\{([0-9]{1,9})(,([0-9]{0,9}))?\}\??"):
                most = count[3] if count[2] else count[1]
                item = Repetition(item, int(count[1]), int(most) if most else None)
            items += item.items if isinstance(item, Concatenation) else [item]
        return Concatenation(tuple(items))

    def _atom(self) -> Node:
        if opener := self.take(r"\((\?[:=!]|\?P?<\w+>|(?!\?))"):
            inner = self.alternation()
            if not self.take(r"\)"):
                raise ConstraintError("it has an unclosed group")
            return LookAhead(inner, opener[1] == "?=") if opener[1] in ("?=", "?!") else inner
        if other := self.take(r"\(\?.?.?|[*+?]"):
            raise ConstraintError(f"{other[0]} is not supported here")
        if self.take(r"\^|\\A"):
            return START
        if self.take(r"\$|\\[zZ]"):
            return END
        if self.take(r"\."):
            return _DOT
        if named := self.take(_UNICODE_CLASS):
            return UnicodeClass(named[0])
        if opener := self.take(r"\[(\^?)"):
            return ~self._class() if opener[1] else self._class()
        return _as_chars(self._character())

    def _class(self) -> Chars:
        ranges: list[tuple[int, int]] = []
        while not self.take(r"\]"):
            first = self._character()
            if not self.take(r"-(?!\])"):
                ranges += _as_chars(first).ranges
            elif isinstance(last := self._character(), Chars) or isinstance(first, Chars):
                ranges += [*_as_chars(first).ranges, *_each("-"), *_as_chars(last).ranges]
            elif first > last:
                raise ConstraintError("a range of characters is out of order")
            else:
                ranges.append((first, last))
        return Chars.of(ranges)

    def _character(self) -> int | Chars:
        if pair := self.take(r"\\u((?i:d[89ab][0-9a-f]{2}))\\u((?i:d[c-f][0-9a-f]{2}))"):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self.take(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[ux]\{[0-9a-fA-F]{1,6}\})"):
            return min(int(code[1].strip("ux{}"), 16), LAST_CHARACTER)
        if other := self.take(r"\\[1-9bBckpP]"):
            raise ConstraintError(f"{other[0]} is not supported here")
        if escape := self.take(r"\\(.)"):
            name = escape[1]
            if name in "dwsDWS":
                return _CLASSES[name] if name.islower() else ~_CLASSES[name.lower()]
            return _CONTROLS.get(name, ord(name))
        if plain := self.take(r"[^\\]"):
            return ord(plain[0])
        raise ConstraintError("it ends too early")


def _as_chars(value: int | Chars) -> Chars:
    return value if isinstance(value, Chars) else Chars(((value, value),))


def write(node: Node) -> str:
    """Text that both `parse` and Rust read alike, though Rust refuses a look-ahead."""
    match node:
        case Chars():
            return _write_chars(~~node)
        case Concatenation(items):
            return "".join(map(write, items))
        case Alternation(options):
            return f"(?:{'|'.join(map(write, options))})"
        case Repetition(item, least, most):
            text = write(item) if isinstance(item, Chars | Alternation) else f"(?:{write(item)})"
            return f"{text}{{{least},{'' if most is None else most}}}"
        case LookAhead(item, is_positive):
            return "$" if node is END else f"(?{'=' if is_positive else '!'}{write(item)})"
        case UnicodeClass(text):
            return text
        case Start():
            return "^"
        case _:
            assert_never(node)


def escape(text: str) -> str:
    return "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _write_chars(chars: Chars) -> str:
    if not chars.ranges:
        return r"[^\s\S]"
    parts = ("-".join(escape(chr(code)) for code in sorted({*ends})) for ends in chars.ranges)
    return f"[{''.join(parts)}]"
