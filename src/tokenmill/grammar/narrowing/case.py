"""A case: keywords that hold together, with every choice between schemas already made."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tokenmill.config.json import Json
from tokenmill.grammar.narrowing.terms import ALL_TYPES, Keywords, Schema, Term, flatten
from tokenmill.grammar.patterns.search import is_found
from tokenmill.grammar.work import spend

SIZE_OF = {"string": "Length", "array": "Items", "object": "Properties"}
"""How the keywords that limit each type's size end."""

_TYPE_OF: Mapping[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    str: "string",
}


def type_of(value: Json) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_OF[type(value)]


def is_lower(limit: str) -> bool:
    return limit.startswith(("min", "exclusiveMin"))


@dataclass(frozen=True)
class Case:
    parts: tuple[Keywords, ...]

    @classmethod
    def of(cls, terms: Iterable[Term]) -> "Case":
        """The keywords among the terms. Their choices and negations are left out."""
        return cls(tuple(term for term in flatten(terms) if isinstance(term, Keywords)))

    def __and__(self, part: Keywords) -> "Case":
        return Case((*self.parts, part))

    @functools.cached_property
    def types(self) -> frozenset[str]:
        return ALL_TYPES.intersection(*(part.types for part in self.parts))

    @functools.cached_property
    def limits(self) -> Mapping[str, float]:
        """The tightest of each kind."""
        limits: dict[str, float] = {}
        for part in self.parts:
            for key, limit in part.limits.items():
                limits[key] = (max if is_lower(key) else min)(limit, limits.get(key, limit))
        return limits

    @functools.cached_property
    def values(self) -> Mapping[str, Json] | None:
        """If some part lists its values: those that the other keywords do not plainly refuse."""
        lists = [part.values for part in self.parts if part.values is not None]
        if not lists:
            return None
        spend(min(map(len, lists)) // 2)
        return {
            key: value
            for key, value in min(lists, key=len).items()
            if all(key in each for each in lists) and self._may_take(value)
        }

    @functools.cached_property
    def required(self) -> Mapping[str, None]:
        return dict.fromkeys(name for part in self.parts for name in part.required)

    @functools.cached_property
    def names(self) -> Mapping[str, None]:
        """The properties that some part names, in the order in which they are written."""
        return dict.fromkeys([*(n for part in self.parts for n in part.properties), *self.required])

    @property
    def patterns(self) -> tuple[str, ...]:
        return _distinct(part.pattern for part in self.parts)

    @property
    def absent_patterns(self) -> tuple[str, ...]:
        return _distinct(part.absent_pattern for part in self.parts)

    @property
    def formats(self) -> tuple[str, ...]:
        return _distinct(part.format for part in self.parts)

    def of_property(self, name: str) -> tuple[Schema, ...]:
        return tuple(schema for part in self.parts for schema in part.of_property(name))

    def of_item(self, index: int) -> tuple[Schema, ...]:
        return tuple(schema for part in self.parts for schema in part.of_item(index))

    def sizes(self, kind: str) -> tuple[float, float]:
        ending = SIZE_OF[kind]
        return self.limits.get(f"min{ending}", 0), self.limits.get(f"max{ending}", math.inf)

    def integers(self) -> tuple[float, float]:
        """The least and the greatest integer within the limits."""
        lows, highs = [-math.inf], [math.inf]
        for key, limit in self.limits.items():
            if key.endswith("inimum"):
                lows.append(math.ceil(limit) if key == "minimum" else math.floor(limit) + 1)
            elif key.endswith("aximum"):
                highs.append(math.floor(limit) if key == "maximum" else math.ceil(limit) - 1)
        return max(lows), min(highs)

    def takes_numbers(self, low: float, high: float) -> bool:
        """Whether the limits allow some number from `low` to `high`."""
        get = self.limits.get
        low, high = max(low, get("minimum", low)), min(high, get("maximum", high))
        above, below = get("exclusiveMinimum", -math.inf), get("exclusiveMaximum", math.inf)
        return low <= high and above < high and low < below and above < below

    def _may_take(self, value: Json) -> bool:
        kind = type_of(value)
        if kind not in self.types:
            return False
        if isinstance(value, str):
            least, most = self.sizes(kind)
            found = functools.partial(is_found, text=value)
            return (
                least <= len(value) <= most
                and all(map(found, self.patterns))
                and not any(map(found, self.absent_patterns))
            )
        if isinstance(value, int | float) and kind != "boolean":
            return self.takes_numbers(value, value)
        return True


def _distinct(texts: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for text in texts if text is not None))
