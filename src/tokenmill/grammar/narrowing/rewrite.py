"""Writes a schema's cases with only the keywords that llguidance enforces."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping

from tokenmill.config.json import JsonObject
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.matcher import byte_constraint
from tokenmill.grammar.narrowing.case import SIZE_OF, Case, is_lower, type_of
from tokenmill.grammar.narrowing.formats import BUILT_IN, PATTERNS
from tokenmill.grammar.narrowing.graph import Draft, Node, document
from tokenmill.grammar.narrowing.logic import Logic
from tokenmill.grammar.narrowing.objects import TooManyKeysError, write_objects
from tokenmill.grammar.narrowing.reading import read_terms
from tokenmill.grammar.narrowing.terms import (
    ALL_TYPES,
    ALWAYS,
    NEVER,
    NUMBERS,
    TYPES,
    Keywords,
    Schema,
)
from tokenmill.grammar.patterns.search import combined_pattern, enforceable_patterns
from tokenmill.grammar.schema import HAS_SETS, UNIQUE_ITEMS, reopened
from tokenmill.grammar.work import bounded_work, charged, spend

_CACHED = 256
_CONTAINS_WITHIN = 4
"""An item that `contains` asks for is among this many first ones."""
_MAX_BOUND = 2**63 - 2**10
"""The greatest float that fits the 64-bit integers in which llguidance writes a range."""
_COUNT_DEPTH = 3
_MAX_COUNTED = 1000
_FREE: Mapping[str, Draft] = {
    "items": True,
    "properties": {},
    "required": [],
    "additionalProperties": True,
}


def narrowed(schema: JsonObject) -> JsonObject:
    """A schema for llguidance whose values all fit `schema`, once `sets` keeps items unique.

    Raises `ConstraintError` if there is none to be found. Nobody may change the result.
    """
    result = _outcome(json.dumps(schema), loose=False)
    if isinstance(result, str):
        raise ConstraintError(result)
    return result


def loosened(schema: JsonObject) -> JsonObject | None:
    """`schema` if it can be enforced; else a wider one, without what cannot; else None."""
    text = json.dumps(schema)
    for loose in (False, True):
        result = _outcome(text, loose=loose)
        if not isinstance(result, str) and _compiles(json.dumps(result)):
            return result if loose else schema
    return None


def _outcome(text: str, *, loose: bool) -> JsonObject | str:
    """The schema for llguidance, or why there is none."""
    return charged((text, loose), lambda steps: _rewritten(text, steps, loose=loose))


@functools.lru_cache(_CACHED)
def _rewritten(text: str, max_steps: int, *, loose: bool) -> tuple[JsonObject | str, int]:
    """The outcome, and the steps that it took."""
    with bounded_work(max_steps) as work:
        try:
            spend()
            return _Writer(loose).write(read_terms(json.loads(text), loose=loose)), work.steps
        except TooManyKeysError as error:
            return str(error), work.steps
        except ConstraintError as error:
            reason = str(error)
        except RecursionError:
            reason = "it is nested too deep, or refers to itself so that no text can satisfy it"
    # llguidance may need no rewriting. It refuses what it cannot enforce, and overlooks faults in
    # keywords that do not apply. Its proof that a `oneOf` has no overlap must not rest on `closed`.
    is_native = _compiles(json.dumps(json.loads(text, object_hook=reopened)))
    return json.loads(text) if is_native else reason, work.steps


@functools.lru_cache(_CACHED)
def _compiles(text: str) -> bool:
    try:
        byte_constraint(json.loads(text))
    except ConstraintError:
        return False
    return True


class _Writer:
    def __init__(self, loose: bool) -> None:
        self._loose = loose
        self._logic = Logic()
        self._nodes: dict[Case, Node] = {}
        self._unions: dict[tuple[Case, ...], Node] = {}
        self._queue: list[Case] = []
        self._has_sets = False

    def write(self, schema: Schema) -> JsonObject:
        root = self._value((schema,))
        if root is False:
            reason = self._logic.conflict([schema]) or 'a "not" or a "oneOf" excludes every value'
            raise ConstraintError(f"no value fits the schema: {reason}")
        while self._queue:
            case = self._queue.pop()
            self._nodes[case].body = self._case(case)
        result = document(root)
        return {HAS_SETS: True, **result} if self._has_sets else result

    def _value(self, schemas: tuple[Schema, ...]) -> Draft:
        """False if there is no such value. A node's body is written later, so cycles end."""
        spend()
        cases = tuple(self._logic.cases(schemas))
        if Case(()) in cases:
            return True
        for case in cases:
            if case not in self._nodes:
                self._nodes[case] = Node()
                self._queue.append(case)
        if len(cases) < 2:
            return bool(cases) and self._nodes[cases[0]]
        return self._unions.setdefault(cases, Node({"anyOf": [self._nodes[c] for c in cases]}))

    def _case(self, case: Case) -> Draft:
        for keyword in (keyword for part in case.parts for keyword in part.unsupported):
            raise ConstraintError(f"{keyword} is not supported")
        types = case.types
        if case.values is not None:
            types = frozenset(map(type_of, case.values.values()))
        kinds = [k for k in TYPES if k in types and not (k == "integer" and "number" in types)]
        options = [option for kind in kinds for option in self._options(case, kind)]
        is_free = len(options) == len(kinds) and all(map(_is_free, options))
        if not options:
            return False
        body = options[0] if len(options) == 1 else {"anyOf": options}
        if case.values is not None:
            return {"enum": list(case.values.values()), **({} if is_free else {"allOf": [body]})}
        return True if is_free and types == ALL_TYPES else body

    def _options(self, case: Case, kind: str) -> Iterator[Mapping[str, Draft]]:
        if kind == "object":
            yield from write_objects(case, self._logic, self._value)
        elif kind == "array":
            yield from self._arrays(case)
        elif kind == "string":
            yield from self._strings(case)
        elif kind in NUMBERS:
            limits = {
                key: max(limit, -_MAX_BOUND) if is_lower(key) else min(limit, _MAX_BOUND)
                for key, limit in case.limits.items()
                if key.endswith("imum")
            }
            steps = [part.multiple_of for part in case.parts if part.multiple_of is not None]
            yield _all_of(kind, limits, [{"multipleOf": step} for step in steps])
        else:
            yield {"type": kind}

    def _strings(self, case: Case) -> Iterator[Mapping[str, Draft]]:
        rules: list[Mapping[str, Draft]] = [{"format": f} for f in case.formats if f in BUILT_IN]
        patterns = [PATTERNS[f] for f in case.formats if f in PATTERNS and f not in BUILT_IN]
        if case.values is None:  # Else the values have been checked against the patterns.
            for pattern in case.patterns:
                with contextlib.suppress(*([ConstraintError] if self._loose else [])):
                    patterns += enforceable_patterns(pattern)
            for pattern in case.absent_patterns:
                if (opposite := combined_pattern((), (pattern,))) is None:
                    return
                patterns.append(opposite)
        rules += [{"pattern": pattern} for pattern in patterns]
        yield _all_of("string", _sizes(case, "string"), rules)

    def _arrays(self, case: Case) -> Iterator[Mapping[str, Draft]]:
        variants = [case]
        for wanted in filter(None, (part.contains for part in case.parts)):
            places = [
                Keywords(prefix_items=[*[ALWAYS] * index, wanted], limits={"minItems": index + 1})
                for index in range(_CONTAINS_WITHIN)
            ]
            variants = [variant & place for variant in variants for place in places]
            spend(len(variants))
        for variant in variants:
            length = max((len(part.prefix_items) for part in variant.parts), default=0)
            *prefix, rest = (self._value(variant.of_item(index)) for index in range(length + 1))
            array = {"type": "array", **_sizes(variant, "array"), "items": rest}
            least, most = variant.sizes("array")
            if any(part.unique_items for part in case.parts):
                self._has_sets = array[UNIQUE_ITEMS] = True
                count = length + self._count(variant.of_item(length), _COUNT_DEPTH)
                if count < min(most, _MAX_COUNTED):
                    array["maxItems"] = most = count
            possible = next((i for i, item in enumerate([*prefix, rest]) if item is False), most)
            if least <= min(most, possible):
                yield {**array, "prefixItems": prefix} if prefix else array

    def _count(self, schemas: tuple[Schema, ...], depth: int) -> int:
        """At least the number of values, up to `_MAX_COUNTED`. A set that has all must close."""
        count = 0
        listed: set[str] = set()
        for case in self._logic.cases(schemas):
            spend()
            if case.values is not None:
                listed.update(case.values)
                continue
            count += sum(self._count_of_type(case, kind, depth) for kind in case.types)
        return min(count + len(listed), _MAX_COUNTED)

    def _count_of_type(self, case: Case, kind: str, depth: int) -> int:
        if kind in ("null", "boolean"):
            return 1 if kind == "null" else 2
        if kind == "integer":
            low, high = case.integers()
            return int(max(0, min(high - low + 1, _MAX_COUNTED)))
        if kind == "array" and depth:
            least, most = case.sizes(kind)
            if least == most < _MAX_COUNTED:
                return _product(self._count(case.of_item(i), depth - 1) for i in range(int(most)))
        is_closed = any(
            part.additional_properties is NEVER and not part.pattern_properties
            for part in case.parts
        )
        if kind == "object" and depth and is_closed:
            return _product(
                self._count(case.of_property(name), depth - 1) + (name not in case.required)
                for name in case.names
            )
        return _MAX_COUNTED


def _product(counts: Iterable[int]) -> int:
    return functools.reduce(lambda a, b: min(a * b, _MAX_COUNTED), counts, 1)


def _sizes(case: Case, kind: str) -> dict[str, Draft]:
    return {key: limit for key, limit in case.limits.items() if key.endswith(SIZE_OF[kind])}


def _all_of(
    kind: str, keywords: Mapping[str, Draft], rules: list[Mapping[str, Draft]]
) -> Mapping[str, Draft]:
    first, *others = rules or [{}]
    more = {"allOf": [{"type": kind, **rule} for rule in others]} if others else {}
    return {"type": kind, **keywords, **first, **more}


def _is_free(option: Mapping[str, Draft]) -> bool:
    """Whether it takes every value of its type."""
    return all(key == "type" or _FREE.get(key) == value for key, value in option.items())
