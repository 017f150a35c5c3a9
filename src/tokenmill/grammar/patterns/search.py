"""Patterns as JSON schemas use them: one may be found anywhere in a string."""

import contextlib
import json
import reprlib
from collections.abc import Iterator

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.matcher import BYTES_END, byte_constraint, is_enforceable
from tokenmill.grammar.patterns.automaton import without_look_aheads
from tokenmill.grammar.patterns.syntax import (
    ANYTHING,
    START,
    Chars,
    Concatenation,
    LookAhead,
    Node,
    parse,
    write,
)
from tokenmill.grammar.work import remembered, spend

_STEPS_TO_COMPILE = 50
_NOWHERE = write(Chars(()))


@remembered
def enforceable_patterns(pattern: str) -> tuple[str, ...]:
    """Patterns that llguidance takes, and that are all found exactly where `pattern` is."""
    if _is_native(pattern):
        return (pattern,)
    with _naming(pattern):
        spend(len(pattern))
        node = parse(pattern)
        if not isinstance(node, Concatenation) or node.items[:1] != (START,):
            return (_plain(node),)
        # Leading look-aheads are taken one by one, which keeps the automata small.
        looks, rest = [], list(node.items)
        while rest and isinstance(rest[0], LookAhead | type(START)):
            if isinstance(look := rest.pop(0), LookAhead):
                looks.append(look.item if look.is_positive else look)
        parts = (*looks, Concatenation(tuple(rest)))
        return tuple(_plain(Concatenation((START, part))) for part in parts)


@remembered
def combined_pattern(found: tuple[str, ...], absent: tuple[str, ...]) -> str | None:
    """One pattern for the strings with all of `found` and none of `absent`; None if none has."""
    if len(found) == 1 and not absent and len(parts := enforceable_patterns(found[0])) == 1:
        return parts[0]
    with _naming(*found, *absent):
        spend(sum(map(len, found + absent)))
        looks = [LookAhead(_anywhere(parse(each)), each not in absent) for each in found + absent]
        return without_look_aheads(Concatenation((*looks, ANYTHING)))


@remembered
def is_found(pattern: str, text: str) -> bool:
    """In linear time, which Python's own engine does not promise."""
    token_ids = [*json.dumps(text, ensure_ascii=False).encode(errors="replace"), BYTES_END]
    for part in enforceable_patterns(pattern):
        spend(10 + (len(text) + len(part)) // 4)
        try:
            constraint = byte_constraint({"type": "string", "pattern": part})
            for token_id in token_ids:
                constraint.advance(token_id)
        except ConstraintError:
            return False
    return True


@remembered
def are_disjoint(patterns: tuple[str, ...]) -> bool:
    """Whether llguidance takes each as one pattern, and can tell that no string has two."""
    parts = [enforceable_patterns(pattern) for pattern in patterns]
    if any(len(each) > 1 for each in parts):
        return False
    if len(parts) < 2:
        return True
    spend(_STEPS_TO_COMPILE * len(parts) * (len(parts) - 1) // 2)
    keys = {pattern: True for (pattern,) in parts}
    return len(keys) == len(parts) and is_enforceable({"patternProperties": keys})


def _is_native(pattern: str) -> bool:
    spend(_STEPS_TO_COMPILE + len(pattern) // 4)
    return is_enforceable({"type": "string", "pattern": pattern})


def _plain(node: Node) -> str:
    if _is_native(text := write(node)):
        return text
    return without_look_aheads(Concatenation((_anywhere(node), ANYTHING))) or _NOWHERE


def _anywhere(node: Node) -> Node:
    return Concatenation((ANYTHING, node))


@contextlib.contextmanager
def _naming(*patterns: str) -> Iterator[None]:
    try:
        yield
    except ConstraintError as error:
        names = " with ".join(map(reprlib.repr, patterns))
        raise ConstraintError(f"the pattern {names}: {error}") from error
