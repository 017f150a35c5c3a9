"""Writes the objects of a case: which keys they may have, and how many."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.narrowing.case import Case
from tokenmill.grammar.narrowing.formats import PATTERNS
from tokenmill.grammar.narrowing.graph import Draft
from tokenmill.grammar.narrowing.logic import Logic
from tokenmill.grammar.narrowing.terms import (
    ALWAYS,
    Choice,
    Keywords,
    Schema,
    flatten,
)
from tokenmill.grammar.patterns.search import (
    are_disjoint,
    combined_pattern,
    enforceable_patterns,
    is_found,
)
from tokenmill.grammar.patterns.syntax import escape
from tokenmill.grammar.schema import canonical
from tokenmill.grammar.work import spend

_STRING = Schema([Keywords(frozenset({"string"}))])
_MAX_KEY_CLASSES = 32
_MAX_EXCLUDED_TEXT = 60
_MAX_OPTIONAL_RUN = 2000
"""llguidance's parser has room for no more next keys, and compiles them in quadratic time."""

_KeyClass = tuple[tuple[str, ...], tuple[str, ...]]
"""The keys in which all of the first patterns are found, and none of the second."""


class TooManyKeysError(ConstraintError):
    """llguidance would fail on the object in any spelling, but only after a long time."""


def write_objects(
    case: Case, logic: Logic, write: Callable[[tuple[Schema, ...]], Draft]
) -> Iterator[Mapping[str, Draft]]:
    """Alternatives. `write` gives the draft for a value, or False if it can have none."""
    case = _with_unevaluated(case)
    rules = (_STRING, *(part.property_names for part in case.parts if part.property_names))
    key_cases = logic.cases(rules)
    listed = [name for keys in key_cases for name in (keys.values or {}).values()]
    properties: dict[str, Draft] = {}
    for name in (*case.names, *map(str, listed)):
        is_legal = len(rules) == 1 or any(_takes_key(keys, name) for keys in key_cases)
        properties[name] = is_legal and write(case.of_property(name))
    if any(properties[name] is False for name in case.required):
        return
    names = (name for name, value in properties.items() if value is not False)
    for is_required, run in itertools.groupby(names, case.required.__contains__):
        if not is_required and len(list(run)) > _MAX_OPTIONAL_RUN:
            raise TooManyKeysError(
                f"an object has more than {_MAX_OPTIONAL_RUN} optional properties in a row"
            )
    classes = [_key_class(keys) for keys in key_cases if keys.values is None]
    others = _other_keys(case, classes, write)
    for required, absent, rest in _counted(case, properties, others):
        spend(len(properties) // 2)
        yield {
            "type": "object",
            "properties": {**properties, **dict.fromkeys(absent, False)},
            "required": required,
            **rest,
        }


def _with_unevaluated(case: Case) -> Case:
    """`unevaluatedProperties` as `additionalProperties`, now that the branches are chosen."""
    for value, owner in filter(None, (part.unevaluated_properties for part in case.parts)):
        below = set(_keywords_below(owner))
        parts = [part for part in case.parts if part in below and not part.is_constant]
        if not any(part.additional_properties for part in parts):
            case &= Keywords(
                properties={name: ALWAYS for part in parts for name in part.properties},
                pattern_properties={key: ALWAYS for p in parts for key in p.pattern_properties},
                additional_properties=value,
            )
    return case


def _keywords_below(schema: Schema) -> Iterator[Keywords]:
    for term in flatten([schema]):
        if isinstance(term, Keywords):
            yield term
        elif isinstance(term, Choice):
            yield from itertools.chain.from_iterable(map(_keywords_below, term.options))


def _takes_key(keys: Case, name: str) -> bool:
    formats = [PATTERNS[each] for each in keys.formats if each in PATTERNS]
    fits = (keys & Keywords(values={canonical(name): name})).values
    return bool(fits) and all(is_found(pattern, name) for pattern in formats)


def _key_class(keys: Case) -> _KeyClass:
    found = [*keys.patterns, *(PATTERNS[each] for each in keys.formats if each in PATTERNS)]
    least, most = keys.sizes("string")
    if least or most < math.inf:
        found.append(rf"^[\s\S]{{{least},{most if most < math.inf else ''}}}$")
    return tuple(found), keys.absent_patterns


def _other_keys(
    case: Case, legal: Sequence[_KeyClass], write: Callable[[tuple[Schema, ...]], Draft]
) -> Mapping[str, Draft]:
    """The keywords for keys that the case does not name. llguidance needs disjoint patterns."""

    def value(found: Sequence[str]) -> Draft:
        schemas: list[Schema] = []
        for part in case.parts:
            matched = [part.pattern_properties[p] for p in found if p in part.pattern_properties]
            schemas += matched or filter(None, [part.additional_properties])
        return write(tuple(schemas))

    patterns = list(dict.fromkeys(p for part in case.parts for p in part.pattern_properties))
    if ((), ()) in legal and are_disjoint(tuple(patterns)):
        by_pattern = {enforceable_patterns(p)[0]: value([p]) for p in patterns}
        rest = value([])
    else:
        classes = _disjoint(legal)
        for pattern in patterns:
            halves = (((*found, pattern), absent) for found, absent in classes)
            others = ((found, (*absent, pattern)) for found, absent in classes)
            classes = [each for each in (*halves, *others) if combined_pattern(*each)]
            if len(classes) > _MAX_KEY_CLASSES:
                raise ConstraintError("too many of its patternProperties overlap")
        by_pattern = {p: value(each[0]) for each in classes if (p := combined_pattern(*each))}
        rest = False
    if len(by_pattern) == 1:
        by_pattern = {_without_names(p, case, draft): draft for p, draft in by_pattern.items()}
    return {
        **({"patternProperties": by_pattern} if by_pattern else {}),
        "additionalProperties": rest,
    }


def _without_names(pattern: str, case: Case, value: Draft) -> str:
    """llguidance would apply a pattern's schema to named keys again, and cannot if it recurs."""
    names = [escape(name) for name in case.names if is_found(pattern, name)]
    if names and not isinstance(value, bool) and len("".join(names)) <= _MAX_EXCLUDED_TEXT:
        with contextlib.suppress(ConstraintError):
            return combined_pattern((pattern,), (f"^(?:{'|'.join(names)})$",)) or pattern
    return pattern


def _disjoint(classes: Sequence[_KeyClass]) -> list[_KeyClass]:
    """The union of the classes, as one."""
    if len(classes) < 2:
        return list(classes)
    patterns = filter(None, (combined_pattern(*each) for each in classes))
    return [(("|".join(f"(?:{pattern})" for pattern in patterns),), ())]


def _counted(
    case: Case, properties: Mapping[str, Draft], others: Mapping[str, Draft]
) -> Iterator[tuple[list[str], list[str], Mapping[str, Draft]]]:
    """(required names, absent names, other keywords) for each way to have a legal number of keys.

    llguidance counts only unnamed keys. So named ones are decided until the rest cannot matter.
    """
    least, most = case.sizes("object")
    optional = [n for n, v in properties.items() if v is not False and n not in case.required]
    is_closed = others == {"additionalProperties": False}
    limits = {key: limit for key, limit in case.limits.items() if key.endswith("Properties")}
    pending = [(list(case.required), list[str](), 0)]
    while pending:
        present, absent, decided = pending.pop()
        open_names = optional[decided:]
        spend(1 + len(optional) // 64)
        if is_closed and len(present) + len(open_names) < least:
            continue
        if len(present) >= least and most == math.inf:
            yield present, absent, others
        elif not open_names or len(present) >= most:
            yield present, absent + open_names, {**others, **limits}
        elif len(present) >= least and len(present) + len(open_names) <= most:
            yield present, absent, {"additionalProperties": False}
        elif is_closed and least <= len(present) + 1 and most in (len(present) + 1, math.inf):
            yield present, absent, {**others, **limits}  # It can count one of the named keys.
        else:
            pending.append((present, [*absent, open_names[0]], decided + 1))
            pending.append(([*present, open_names[0]], absent, decided + 1))
