"""The plain ways in which a value can break a schema's keywords."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

from tokenmill.config.json import Json
from tokenmill.grammar.narrowing.case import SIZE_OF, Case, is_lower
from tokenmill.grammar.narrowing.formats import OUTLINES, PATTERNS
from tokenmill.grammar.narrowing.terms import (
    ALWAYS,
    NUMBERS,
    TYPES,
    Keywords,
    Schema,
    having,
    lacking,
)
from tokenmill.grammar.patterns.syntax import escape

_IsPossible: TypeAlias = Callable[[tuple[Schema, ...]], bool]

_OPPOSITES = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_BOOLEANS: Mapping[str, Json] = {"true": True, "false": False}


def violations(
    case: Case, rule: Keywords, is_empty: Callable[[Case], bool], is_possible: _IsPossible
) -> Iterator[Keywords]:
    """Whatever fits the case and one of these keywords does not fit `rule`."""
    if case.values is not None:
        fitting = (case & rule).values or {}
        yield Keywords(values={key: v for key, v in case.values.items() if key not in fitting})
        return
    groups = [
        NUMBERS if kind == "number" else frozenset({kind})
        for kind in TYPES
        if kind in case.types and not (kind == "integer" and "number" in case.types)
    ]
    excluded = [types for types in groups if is_empty(case & Keywords(types) & rule)]
    if excluded:
        yield Keywords(frozenset().union(*excluded))
    for types in groups:
        if types not in excluded:
            for way in _within_type(case, rule, min(types), is_possible):
                yield replace(way, types=types)


def is_partly_opaque(case: Case, rule: Keywords) -> bool:
    """Whether a value may break `rule` in a way that `violations` does not find."""
    return bool(
        rule.format in PATTERNS
        or rule.multiple_of
        or rule.unique_items
        or rule.property_names
        or rule.unevaluated_properties
        or rule.unsupported
        or ("number" in case.types and rule.types & NUMBERS == {"integer"})
    )


def _within_type(
    case: Case, rule: Keywords, kind: str, is_possible: _IsPossible
) -> Iterator[Keywords]:
    for key, limit in rule.limits.items():
        if kind in NUMBERS and key in _OPPOSITES:
            yield Keywords(limits={_OPPOSITES[key]: limit})
        elif kind in SIZE_OF and key.endswith(ending := SIZE_OF[kind]):
            beyond = {f"max{ending}": limit - 1} if is_lower(key) else {f"min{ending}": limit + 1}
            yield Keywords(limits=beyond)
    if rule.values is not None:
        yield from _other_values(rule.values, kind)
    if kind == "string":
        if rule.pattern is not None:
            yield Keywords(absent_pattern=rule.pattern)
        if rule.format and rule.format in OUTLINES:
            yield Keywords(absent_pattern=OUTLINES[rule.format])
        if rule.absent_pattern is not None:
            yield Keywords(pattern=rule.absent_pattern)
    elif kind == "array":
        yield from _of_items(case, rule, is_possible)
    elif kind == "object":
        yield from _of_properties(case, rule, is_possible)


def _other_values(values: Mapping[str, Json], kind: str) -> Iterator[Keywords]:
    if kind == "boolean":
        yield Keywords(values={key: v for key, v in _BOOLEANS.items() if key not in values})
    elif kind == "string":
        texts = [escape(value) for value in values.values() if isinstance(value, str)]
        yield Keywords(absent_pattern=f"^(?:{'|'.join(texts)})$")
    elif kind in NUMBERS:
        numbers = sorted(
            value
            for value in values.values()
            if isinstance(value, int | float) and not isinstance(value, bool)
        )
        for above, below in itertools.pairwise([None, *numbers, None]):
            gap = {"exclusiveMinimum": above, "exclusiveMaximum": below}
            yield Keywords(limits={key: end for key, end in gap.items() if end is not None})


def _of_items(case: Case, rule: Keywords, is_possible: _IsPossible) -> Iterator[Keywords]:
    if rule.contains is not None:
        yield Keywords(items=rule.contains.negated)
    for index in range(len(rule.prefix_items) + 1):
        for schema in rule.of_item(index):
            if is_possible((*case.of_item(index), schema.negated)):
                prefix = [*[ALWAYS] * index, schema.negated]
                yield Keywords(prefix_items=prefix, limits={"minItems": index + 1})


def _of_properties(case: Case, rule: Keywords, is_possible: _IsPossible) -> Iterator[Keywords]:
    def wrong_values(names: Mapping[str, object]) -> list[Keywords]:
        return [
            having(name, schema.negated)
            for name in names
            for schema in rule.of_property(name)
            if is_possible((*case.of_property(name), schema.negated))
        ]

    missing = [lacking(name) for name in rule.required if name not in case.required]
    # A property that only the rule knows, with a wrong value, is a last resort: it means nothing.
    yield from [*missing, *wrong_values(case.names)] or wrong_values(rule.properties)
