"""Removes look-aheads from a regular expression: to a minimal automaton, and back to text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias, assert_never

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.patterns.syntax import (
    ANY,
    ANYTHING,
    LAST_CHARACTER,
    Alternation,
    Chars,
    Concatenation,
    LookAhead,
    Node,
    Repetition,
    Start,
    UnicodeClass,
    write,
)
from tokenmill.grammar.work import spend

_MAX_STATES = 600
_MAX_TEXT = 50_000
_TOO_COMPLEX = "it is too complex"

_Stack: TypeAlias = tuple[tuple[Node, int], ...]
"""What is left to match, last first. The number counts a repetition's finished rounds."""


class _Thread(NamedTuple):
    """One way to go on. The stack is empty, or has characters on top."""

    stack: _Stack
    looks: frozenset[tuple[bool, "_State"]]
    """The look-aheads that are still undecided, and whether each must match."""


_State: TypeAlias = frozenset[_Thread]
_MATCHED = frozenset(_Thread(stack, frozenset()) for stack in ((), ((ANYTHING, 0), (ANY, 0))))
"""The state that accepts whatever follows."""


def without_look_aheads(node: Node) -> str | None:
    """A pattern that is found in exactly the texts that `node` matches whole; None if none is."""
    alphabet = _alphabet(node)
    moves, accepting = _minimal(*_explore(node, alphabet))
    text = _eliminate(moves, accepting, alphabet)
    return None if text is None else f"^{text}$"


def _char_sets(node: Node) -> Iterator[Chars]:
    match node:
        case Chars():
            yield node
        case Concatenation(children) | Alternation(children):
            for child in children:
                yield from _char_sets(child)
        case Repetition(item) | LookAhead(item):
            yield from _char_sets(item)


def _alphabet(node: Node) -> list[Chars]:
    """The groups of characters that the expression does not tell apart."""
    sets = [Chars(ranges) for ranges in {ANY.ranges, *(each.ranges for each in _char_sets(node))}]
    cuts = {cut for chars in sets for low, high in chars.ranges for cut in (low, high + 1)}
    spend(len(cuts) * len(sets) // 4)
    lows = sorted(cuts - {LAST_CHARACTER + 1})
    groups: defaultdict[tuple[bool, ...], list[tuple[int, int]]] = defaultdict(list)
    for low, after in zip(lows, [*lows[1:], LAST_CHARACTER + 1], strict=True):
        if low in ANY:
            groups[tuple(low in chars for chars in sets)].append((low, after - 1))
    return [Chars.of(ranges) for ranges in groups.values()]


def _explore(node: Node, alphabet: Sequence[Chars]) -> tuple[list[list[int]], list[bool]]:
    """The subset construction: each state's successors by the alphabet, and whether it accepts."""
    states = [_closure([_Thread(((node, 0),), frozenset())], at_start=True)]
    numbers, moves = {states[0]: 0}, []
    for state in states:
        targets = [_after(state, chars.ranges[0][0]) for chars in alphabet]
        for target in targets:
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        moves.append([numbers[target] for target in targets])
        if len(states) > _MAX_STATES:
            raise ConstraintError(_TOO_COMPLEX)
    return moves, [_accepts(state) for state in states]


def _after(state: _State, code: int) -> _State:
    threads = []
    spend(1 + len(state) // 4)
    for stack, looks in state:
        if stack and isinstance(top := stack[-1][0], Chars) and code in top:
            moved = [(wanted, _after(look, code)) for wanted, look in looks]
            undecided = [each for each in moved if each[1] and each[1] != _MATCHED]
            if all(bool(look) == wanted for wanted, look in set(moved).difference(undecided)):
                threads.append(_Thread(stack[:-1], frozenset(undecided)))
    return _closure(threads, at_start=False)


def _closure(pending: list[_Thread], *, at_start: bool) -> _State:
    seen, ready = set[_Thread](), set[_Thread]()
    while pending:
        thread = pending.pop()
        spend(1 + len(thread.stack) // 32)
        if thread in seen:
            continue
        seen.add(thread)
        if not thread.stack or isinstance(thread.stack[-1][0], Chars):
            ready.add(thread)
        else:
            pending += _opened(thread, at_start)
    return _MATCHED if ready >= _MATCHED else frozenset(ready)


def _opened(thread: _Thread, at_start: bool) -> list[_Thread]:
    (node, rounds), rest, looks = thread.stack[-1], thread.stack[:-1], thread.looks
    stacks: list[_Stack] = []
    match node:
        case Concatenation(items):
            stacks = [(*rest, *((item, 0) for item in reversed(items)))]
        case Alternation(options):
            stacks = [(*rest, (option, 0)) for option in options]
        case Repetition(item, least, most):
            stacks = [rest] if rounds >= least else []
            if most is None or rounds < most:
                done = min(rounds + 1, least if most is None else most)
                stacks.append((*rest, (node, done), (item, 0)))
        case LookAhead(item, is_positive):
            look = _Thread(((ANYTHING, 0), (item, 0)), frozenset())
            looks |= {(is_positive, _closure([look], at_start=at_start))}
            stacks = [rest]
        case Start():
            stacks = [rest] if at_start else []
        case Chars() | UnicodeClass():
            raise ConstraintError(r"\p is not supported beside a look-ahead, or negated")
        case _:
            assert_never(node)
    return [_Thread(stack, looks) for stack in stacks]


def _accepts(state: _State) -> bool:
    return any(
        not stack and all(_accepts(look) == wanted for wanted, look in looks)
        for stack, looks in state
    )


def _minimal(moves: list[list[int]], accepting: list[bool]) -> tuple[list[list[int]], list[bool]]:
    """Moore's algorithm. State 0 remains the start."""
    blocks = [0] * len(moves)
    while True:
        spend(len(moves) // 4)
        numbers: dict[tuple[int, ...], int] = {}
        finer = [
            numbers.setdefault((accepts, *map(blocks.__getitem__, row)), len(numbers))
            for accepts, row in zip(accepting, moves, strict=True)
        ]
        if finer == blocks:
            return [list(row[1:]) for row in numbers], [bool(row[0]) for row in numbers]
        blocks = finer


def _eliminate(
    moves: Sequence[Sequence[int]], accepting: Sequence[bool], alphabet: Sequence[Chars]
) -> str | None:
    """Removes one state after another, always the one that adds the least text to the edges."""
    first, last = -1, -2
    out: defaultdict[int, dict[int, str]] = defaultdict(dict)
    into: defaultdict[int, dict[int, str]] = defaultdict(dict)

    def connect(source: int, target: int, text: str) -> None:
        if target in out[source]:
            text = f"(?:{out[source][target]}|{text})"
        spend()
        if len(text) > _MAX_TEXT:
            raise ConstraintError(_TOO_COMPLEX)
        out[source][target] = into[target][source] = text

    def growth(state: int) -> int:
        ins, outs = into[state].values(), out[state].values()
        return sum(map(len, ins)) * len(outs) + sum(map(len, outs)) * len(ins)

    live = {state for state, row in enumerate(moves) if accepting[state] or set(row) != {state}}
    connect(first, 0, "")
    for state in sorted(live):
        for target in sorted(live.intersection(moves[state])):
            groups = (c for c, to in zip(alphabet, moves[state], strict=True) if to == target)
            connect(state, target, write(Chars.of(r for chars in groups for r in chars.ranges)))
        if accepting[state]:
            connect(state, last, "")
    while live:
        spend(len(live) // 4)
        live.remove(state := min(live, key=lambda each: (growth(each), each)))
        into[state].pop(state, None)
        loop = f"(?:{out[state].pop(state)})*" if state in out[state] else ""
        for target in out[state]:
            del into[target][state]
        for source, before in into[state].items():
            del out[source][state]
            for target, after in out[state].items():
                connect(source, target, before + loop + after)
    return out[first].get(last)
