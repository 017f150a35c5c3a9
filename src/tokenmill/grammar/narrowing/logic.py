"""Splits schemas into cases. A negation becomes the plain ways to break the negated schema."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, assert_never

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.narrowing.case import Case, type_of
from tokenmill.grammar.narrowing.formats import EXCLUSIVE
from tokenmill.grammar.narrowing.terms import (
    NUMBERS,
    OBJECT,
    TYPES,
    Choice,
    Keywords,
    Not,
    Schema,
    Term,
    flatten,
)
from tokenmill.grammar.narrowing.violations import is_partly_opaque, violations
from tokenmill.grammar.patterns.search import are_disjoint
from tokenmill.grammar.work import spend

_Terms: TypeAlias = Sequence[Keywords | Choice | Not]

_MAX_VIOLATIONS = 24
"""Further ways to break a negated schema are left out, which only narrows."""
_PROOF_DEPTH = 4


class Logic:
    """For one document."""

    def __init__(self) -> None:
        self._doubts = 0
        """How often a negated keyword had no plain opposite."""
        self._cases: dict[tuple[Schema, ...], tuple[list[Case], bool]] = {}
        self._conflicts: dict[tuple[tuple[Term, ...], int], str | None] = {}

    def cases(self, schemas: tuple[Schema, ...]) -> list[Case]:
        """Whatever fits a case fits all the schemas. Without any case, nothing does."""
        cases, has_doubts = self._split(schemas)
        if has_doubts and not cases:
            raise ConstraintError(
                'no value is sure to fit a "not", or just one branch of a "oneOf"; if the '
                'branches may overlap, write "anyOf"'
            )
        return cases

    def conflict(self, terms: Sequence[Term], depth: int = _PROOF_DEPTH) -> str | None:
        """Why no value fits all the terms, if a short search can tell."""
        key = tuple(terms), depth
        if key not in self._conflicts:
            self._conflicts[key] = self._conflict(flatten(terms), depth)
        return self._conflicts[key]

    def _split(self, schemas: tuple[Schema, ...]) -> tuple[list[Case], bool]:
        if schemas not in self._cases:
            self._cases[schemas] = [], False  # A violation that depends on itself is none.
            doubts = self._doubts
            cases = list(dict.fromkeys(self._expand(flatten(schemas))))
            self._cases[schemas] = cases, self._doubts > doubts
        self._doubts += self._cases[schemas][1]
        return self._cases[schemas]

    def _expand(self, terms: _Terms) -> Iterator[Case]:
        spend(len(terms))
        case = Case.of(terms)
        if self.conflict(case.parts):
            return
        for index, term in enumerate(terms):
            if isinstance(term, Choice):
                for option in _options(term, case):
                    yield from self._expand(flatten([*terms[:index], *option, *terms[index + 1 :]]))
                return
        # Negations come last, when the most is known, and most of them then hold already.
        negations = [
            term
            for term in terms
            if isinstance(term, Not) and not self.conflict([*case.parts, term.schema])
        ]
        if not negations:
            yield case
            return
        ways = self._violations(case, negations[0].schema)
        each = (self._expand(flatten([*case.parts, *way, *negations[1:]])) for way in ways)
        yield from itertools.islice(itertools.chain.from_iterable(each), _MAX_VIOLATIONS)

    def _violations(self, case: Case, schema: Schema) -> Iterator[Sequence[Term]]:
        """Ways to break one of the schema's terms."""
        for term in flatten([schema]):
            match term:
                case Not():
                    yield [term.schema]
                case Choice():
                    yield [Not(option) for option in term.options]
                case Keywords():
                    self._doubts += is_partly_opaque(case, term)
                    spend(len(case.names) + len(term.properties))
                    for way in violations(case, term, self._conflicts_with, self._is_possible):
                        yield [way]
                case _:
                    assert_never(term)

    def _conflicts_with(self, case: Case) -> bool:
        return self.conflict(case.parts) is not None

    def _is_possible(self, schemas: tuple[Schema, ...]) -> bool:
        return bool(self._split(schemas)[0])

    def _conflict(self, terms: _Terms, depth: int) -> str | None:
        case = Case.of(terms)
        spend(1 + len(terms) * (4 + len(case.required)) // 8)
        types = case.types
        if case.values is not None:
            types = frozenset(map(type_of, case.values.values()))
            if not types:
                return "no value of enum or const fits the other keywords"
        reasons = [self._type_conflict(case, kind, depth) for kind in TYPES if kind in types]
        if all(reasons):
            return reasons[-1] if reasons else "no type is left"
        for term in terms if depth else ():
            if isinstance(term, Choice):
                others = [t for t in terms if isinstance(t, Keywords)]
                if all(self.conflict([*others, option], depth - 1) for option in term.options):
                    return "no branch of anyOf or oneOf fits the other keywords"
        return None

    def _type_conflict(self, case: Case, kind: str, depth: int) -> str | None:
        if kind in ("null", "boolean"):
            return None
        if kind in NUMBERS:
            low, high = case.integers() if kind == "integer" else (-math.inf, math.inf)
            return None if case.takes_numbers(low, high) else "minimum is above maximum"
        least, most = case.sizes(kind)
        if max(least, len(case.required) if kind == "object" else 0) > most:
            return f"the least size of the {kind} is above its greatest"
        if kind == "string":
            if len(EXCLUSIVE.intersection(case.formats)) > 1:
                return "no string has both formats"
            if any(map(_exclude_each_other, itertools.combinations(case.patterns, 2))):
                return "no string has both patterns"
            if set(case.patterns).intersection(case.absent_patterns):
                return "a pattern is both required and forbidden"
        elif kind == "array" and depth and least:
            return self.conflict(case.of_item(0), depth - 1)
        elif kind == "object" and depth:
            for name in case.required:
                if reason := self.conflict(case.of_property(name), depth - 1):
                    return f"the required property {name!r} can have no value: {reason}"
        return None


def _exclude_each_other(patterns: tuple[str, str]) -> bool:
    try:
        return are_disjoint(patterns)
    except ConstraintError:  # It is reported, or dropped, when the string is written.
        return False


def _options(choice: Choice, case: Case) -> Iterator[Sequence[Term]]:
    """For a `oneOf`, each option with the negation of its rivals."""
    has_rivals = choice.rivals and not _are_labelled(choice.options, case)
    for index, option in enumerate(choice.options):
        rivals = [*choice.rivals[:index], *choice.rivals[index + 1 :]] if has_rivals else []
        yield [option, *map(Not, rivals)]


def _are_labelled(options: Sequence[Schema], case: Case) -> bool:
    """Whether the options differ by their values, or by those of a tag that all of them require.

    Such a `oneOf` can be far too long to compare in pairs.
    """
    cases = [Case.of([*case.parts, option]) for option in options]
    if _have_distinct_values(cases):
        return True
    return all(each.types == OBJECT for each in cases) and any(
        all(tag in each.required for each in cases)
        and _have_distinct_values(Case.of(each.of_property(tag)) for each in cases)
        for tag in cases[0].required
    )


def _have_distinct_values(cases: Iterable[Case]) -> bool:
    keys: list[str] = []
    for case in cases:
        if case.values is None:
            return False
        keys += case.values
    return len(keys) == len(set(keys))
