"""Typed reading of a config: a model's or an adapter's JSON, or the metadata of a GGUF file."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError

V = TypeVar("V")
_Scalar = TypeVar("_Scalar", int, float, str, bool)

_NOUNS: Mapping[type, str] = {
    int: "an integer",
    float: "a number",
    str: "a string",
    bool: "true or false",
}


@dataclass(frozen=True)
class Settings:
    """A null reads as an absent key, and an absent key without a default is an error."""

    source: str
    """What errors begin with, such as the model's name. It may be empty."""
    values: JsonObject
    file: str = "the config"
    prefix: str = ""
    """What errors put before a key."""

    def with_defaults(self, defaults: JsonObject) -> "Settings":
        """Fills absent keys. A null stays, as it does in Transformers, where it means "off"."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: JsonObject) -> "Settings":
        return replace(self, values={**self.values, **values})

    def with_aliases(self, keys: Mapping[str, str]) -> "Settings":
        """From other spellings to the keys that they stand for. Given both, the other one wins."""
        values = self.values
        return self.with_values({key: values[old] for old, key in keys.items() if old in values})

    def get(self, key: str, default: Json = None) -> Json:
        value = self.values.get(key)
        return default if value is None else value

    def scalar(self, key: str, kind: type[_Scalar], default: _Scalar | None = None) -> _Scalar:
        """Any value of this type. An integer passes as a float, and a float must be finite."""
        return self._checked(key, self.get(key, default), kind)

    def optional(self, key: str, kind: type[_Scalar]) -> _Scalar | None:
        return None if self.get(key) is None else self.scalar(key, kind)

    def items(self, key: str, kind: type[_Scalar]) -> list[_Scalar]:
        """A list, which is empty if the key is absent."""
        values = self.get(key, [])
        found = [v for v in values if isinstance(v, kind)] if isinstance(values, list) else None
        if found is None or found != values:
            raise self.refuse(key, f"a list in which each item is {_NOUNS[kind]}")
        return found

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
        found = self.items(key, int)
        if length not in (None, len(found)):
            raise self.refuse(key, f"a list of {length} integers")
        return found

    def text(self, key: str, default: str | None = None) -> str:
        return self.scalar(key, str, default)

    def choice(self, key: str, choices: Mapping[str, V], default: str | None = None) -> V:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(key, " or ".join(map(repr, choices)))
        return choices[value]

    def flag(self, key: str, default: bool = False) -> bool:
        return self.scalar(key, bool, default)

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.refuse(key, "an object")
        return replace(self, values=value)

    def require(self, key: str, *supported: Json) -> None:
        """Refuses any other value of a key that changes results. The first is the default."""
        if self.get(key, supported[0]) not in supported:
            raise self.refuse(key, " or ".join(map(repr, supported)))

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = f"{self.values[key]!r:.80}" if key in self.values else "missing"
        return self.error(
            f"{self.prefix + key!r} in {self.file} is {found}; tokenmill needs {expected}"
        )

    def error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {reason}" if self.source else reason)

    def _checked(self, key: str, value: Json, kind: type[_Scalar]) -> _Scalar:
        if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
            raise self.refuse(key, "a finite number" if kind is float else _NOUNS[kind])
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise self.refuse(key, _NOUNS[kind])
        return value

    def _positive(self, key: str, value: Json) -> float:
        number = self._checked(key, value, float)
        if number <= 0:
            raise self.refuse(key, "a positive number")
        return number
