"""Applies a table of rules to options that were written for vLLM.

A rule's key is an option (`swap_space`), a key within one (`compilation_config.level`), or either
with one value (`task=embed`, in lower case). A value's rule comes first. Otherwise an option that
we have is passed on as it is, so it needs no rule, and overrides any that the table has for it.
"""

import difflib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, assert_never

from tokenmill.errors import ConfigError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Renamed:
    """Honoured as another option, with the same value unless `value` gives one."""

    name: str
    value: str | int | None = None


@dataclass(frozen=True)
class Accepted:
    """It has no effect, and is named in the log."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """It would change a result. With a value that asks for nothing, it is accepted instead."""

    way_out: str
    harmless: tuple[object, ...] = ()
    """Values that ask for nothing, as None does."""
    same_as: str | None = None
    """Another name. Repeating its value asks for nothing either."""

    def is_idle(self, value: object, given: Mapping[str, object]) -> bool:
        other = given.get(self.same_as or "")
        if value is None or value in self.harmless:
            return True
        # The value of a command's own flag is still text.
        return other is not None and other == (str(value) if isinstance(other, str) else value)


Verdict: TypeAlias = Renamed | Accepted | Refused
Arity: TypeAlias = Literal["switch", "value", "list"]
"""How many words follow the flag: none, one, or several."""

AT_DEFAULT = Accepted("asks for nothing")


class Rules:
    def __init__(self, *rows: tuple[str, Verdict, Arity]) -> None:
        self.rows = rows
        self.verdicts = {key: verdict for key, verdict, _ in rows}
        self.arities = {key: arity for key, _, arity in rows if key.isidentifier()}
        """By the name of each option."""
        self.sections = {key.partition(".")[0] for key in self.verdicts if "." in _name(key)}
        """The options whose keys have rules."""
        self._with_values = {_name(key) for key in self.verdicts if "=" in key}

    def __add__(self, other: "Rules") -> "Rules":
        return Rules(*self.rows, *other.rows)

    def for_value(self, name: str, value: object) -> Verdict | None:
        if name not in self._with_values:
            return None
        return self.verdicts.get(f"{name}={str(value).lower()}")


def _name(key: str) -> str:
    return key.partition("=")[0]


def screen(
    given: Mapping[str, object],
    own: Collection[str],
    rules: Rules,
    spell: Callable[[str], str] = str,
    places: Mapping[str, str] | None = None,
) -> dict[str, object]:
    """`given` in terms of the options that `own` names. One warning lists those without effect.

    Raises one `ConfigError` for all that are refused or unknown. Messages write a name with
    `spell`, or as `places` has it, such as "config.yaml, line 3: swap-space".
    """
    screening = _Screening(given, own, rules, spell, places or {})
    for name, value in given.items():
        screening.take(name, value)
    screening.place_renamed()
    if complaints := list(screening.complaints()):
        raise ConfigError(". ".join(complaints).replace("?. ", "? "))
    if screening.accepted:
        groups = (f"{', '.join(names)} ({why})" for why, names in screening.accepted.items())
        logger.warning("Accepted without effect: %s", "; ".join(groups))
    return screening.kept


class _Screening:
    def __init__(
        self,
        given: Mapping[str, object],
        own: Collection[str],
        rules: Rules,
        spell: Callable[[str], str],
        places: Mapping[str, str],
    ) -> None:
        self._given, self._own, self._rules = given, own, rules
        self._spell, self._places = spell, places
        self.kept: dict[str, object] = {}
        self.accepted: dict[str, list[str]] = defaultdict(list)
        self._refused: dict[str, list[str]] = defaultdict(list)
        self._unknown: list[str] = []
        self._renamed: list[tuple[str, str, object]] = []
        """The old name as it is shown, the new name, and the value."""

    def take(self, name: str, value: object) -> None:
        rules, (option, _, key) = self._rules, name.partition(".")
        if name in rules.sections and isinstance(value, Mapping) and value:
            for inner, item in value.items():
                self.take(f"{name}.{inner}", item)
        elif verdict := rules.for_value(name, value):
            self._apply(verdict, f"{self._show(name)}={value}", value)
        elif name not in self._own and (verdict := rules.verdicts.get(name)):
            self._apply(self._unless_idle(verdict, value), self._show(name), value)
        elif option in self._own:
            self._keep(self._show(name), name, value)
        elif key and (verdict := rules.verdicts.get(option)):
            self._apply(self._unless_idle(verdict, value), self._show(name), value)
        else:
            self._unknown.append(name)

    def place_renamed(self) -> None:
        """Last, so that a conflict is blamed on the old spelling."""
        for shown, name, value in self._renamed:
            if name.partition(".")[0] in self._own and name not in self._rules.sections:
                self._keep(shown, name, value)
            else:
                self.take(name, value)

    def complaints(self) -> Iterator[str]:
        for way_out, names in self._refused.items():
            yield f"{', '.join(names)} {'are' if names[1:] else 'is'} refused: {way_out}"
        for name in self._unknown:
            close = difflib.get_close_matches(name, [*self._own, *self._rules.arities], 1, 0.8)
            hint = f"; did you mean {self._spell(close[0])!r}?" if close else ""
            shown = self._places.get(name) or repr(self._spell(name))
            yield f"{shown} is not an option that tokenmill supports{hint}"

    def _show(self, name: str) -> str:
        option, dot, key = name.partition(".")
        return (self._places.get(option) or self._spell(option)) + dot + key

    def _unless_idle(self, verdict: Verdict, value: object) -> Verdict:
        """A refused option asks for nothing if it is off, zero or empty."""
        if not isinstance(verdict, Refused):
            is_off = value is None or value is False
            return AT_DEFAULT if is_off and isinstance(verdict, Renamed) else verdict
        is_empty = isinstance(value, int | float | str | list | tuple | set | dict) and not value
        return AT_DEFAULT if is_empty or verdict.is_idle(value, self._given) else verdict

    def _apply(self, verdict: Verdict, shown: str, value: object) -> None:
        match verdict:
            case Renamed(name, new_value):
                self._renamed.append((shown, name, value if new_value is None else new_value))
            case Accepted(reason):
                self.accepted[reason].append(shown)
            case Refused(way_out):
                self._refused[way_out].append(shown)
            case _:
                assert_never(verdict)

    def _keep(self, shown: str, name: str, value: object) -> None:
        option, _, key = name.partition(".")
        earlier = self.kept.get(option)
        if not key and earlier in (None, "auto", value):
            self.kept[option] = value
        elif key and earlier is None:
            self.kept[option] = {key: value}
        elif key and isinstance(earlier, Mapping) and earlier.get(key) in (None, value):
            self.kept[option] = {**earlier, key: value}
        else:
            self._refused[f"{self._show(option)} is given too; say it there alone"].append(shown)
