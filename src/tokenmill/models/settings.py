"""Typed reading of a checkpoint's config."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError

V = TypeVar("V")


@dataclass(frozen=True)
class Settings:
    """A null reads as an absent key, and an absent key without a default is an error."""

    source: str
    values: JsonObject
    file: str = "the config"

    def with_defaults(self, defaults: JsonObject) -> "Settings":
        """Fills absent keys. A null stays, as it does in Transformers, where it means "off"."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: JsonObject) -> "Settings":
        return replace(self, values={**self.values, **values})

    def get(self, key: str, default: Json = None) -> Json:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():  # A script that scaled it wrote 8192.0.
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
            raise self.refuse(key, "a positive integer" if least else "a whole number")
        return value

    def optional_count(self, key: str) -> int | None:
        return None if self.get(key) is None else self.count(key)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, self.get(key, default))

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, Sequence) or len(values) != length:
            raise self.refuse(key, f"a list of {length} numbers")
        return [self._positive(key, value) for value in values]

    def integers(self, key: str, length: int | None = None) -> list[int]:
        values = self.get(key, [])
        found = [v for v in values if isinstance(v, int)] if isinstance(values, list) else None
        if found is None or found != values or length not in (None, len(found)):
            raise self.refuse(
                key, f"a list of {length} integers" if length else "a list of integers"
            )
        return found

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.refuse(key, "a string")
        return value

    def choice(self, key: str, choices: Mapping[str, V], default: str | None = None) -> V:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(key, " or ".join(map(repr, choices)))
        return choices[value]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "true or false")
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.refuse(key, "an object")
        return replace(self, values=value)

    def require(self, key: str, *supported: Json) -> None:
        """Refuse any other value of a key that changes the arithmetic. The first is the default."""
        if self.get(key, supported[0]) not in supported:
            raise self.refuse(key, " or ".join(map(repr, supported)))

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = f"{self.values[key]!r:.80}" if key in self.values else "missing"
        return CheckpointError(
            f"{self.source}: {key!r} in {self.file} is {found}; tokenmill needs {expected}"
        )

    def _positive(self, key: str, value: Json) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.refuse(key, "a number")
        if not 0 < value < math.inf:
            raise self.refuse(key, "a positive number")
        return float(value)
