"""Run-time checks of user-facing dataclasses against their own annotations."""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from tokenmill.errors import ConfigError

_Section = TypeVar("_Section")


def read_section(cls: type[_Section], option: str, values: Mapping[str, object]) -> _Section:
    """The dataclass that a nested option spells as a mapping. A null reads as an absent key."""
    if complaints := [complaint for _, complaint in unknown_names(cls, values)]:
        raise ConfigError(f"{option}: {'; '.join(complaints)}")
    return cls(**{name: value for name, value in values.items() if value is not None})


def check_section(instance: object, option: str) -> None:
    """For the `__post_init__` of such a dataclass."""
    simplify_fields(instance)
    for _, complaint in mistyped_fields(instance):
        raise ConfigError(f"{option}: {complaint}")


def unknown_names(cls: type, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield (name, complaint) for each name that is not a field of the dataclass `cls`."""
    known = _annotations(cls)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            yield name, f"{name!r} is not an option that tokenmill supports{hint}"


def simplify_fields(instance: object) -> None:
    """Replace paths by strings, and numpy's integers, whose arithmetic wraps, by Python's."""
    for name, value in _unusual_fields(instance):
        if isinstance(value, os.PathLike):
            object.__setattr__(instance, name, os.fspath(value))
        elif not isinstance(value, int) and isinstance(value, numbers.Integral):
            object.__setattr__(instance, name, int(value))


def mistyped_fields(instance: object) -> Iterator[tuple[str, str]]:
    """Yield (name, complaint) for each field whose value does not fit its annotation."""
    cls: type = type(instance)
    for name, value in _unusual_fields(instance):
        if not _fits(value, annotation := _annotations(cls)[name]):
            is_secret = any(f.name == name and not f.repr for f in dataclasses.fields(cls))
            shown = f"a {type(value).__name__}" if is_secret else reprlib.repr(value)
            yield name, f"{name} must be {_describe(annotation)}, got {shown}"


def _unusual_fields(instance: object) -> Iterator[tuple[str, object]]:
    """Those that need a closer look. In most requests there is none."""
    cls: type = type(instance)
    for name, default, plain_types in _usual_values(cls):
        if (value := getattr(instance, name)) is default:
            continue
        is_plain = type(value) in plain_types
        if isinstance(value, float):
            is_plain = is_plain and math.isfinite(value)
        elif isinstance(value, list):
            is_plain = is_plain and not value
        if not is_plain:
            yield name, value


@functools.cache
def _usual_values(cls: type) -> Sequence[tuple[str, object, frozenset[type]]]:
    """Each field's name, its default, and the types that its annotation allows as such."""

    def plain_types(annotation: object) -> Iterator[type]:
        origin = typing.get_origin(annotation)
        if origin in (typing.Union, types.UnionType):
            for each in typing.get_args(annotation):
                yield from plain_types(each)
        elif origin is Sequence:
            yield list
        elif origin is None and isinstance(annotation, type):
            yield annotation

    return [
        (field.name, field.default, frozenset(plain_types(_annotations(cls)[field.name])))
        for field in dataclasses.fields(cls)
    ]


@functools.cache
def _annotations(cls: type) -> Mapping[str, object]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def _fits(value: object, annotation: object) -> bool:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, arg) for arg in args)
    if origin is typing.Literal:
        return isinstance(value, str) and value in args
    if origin is Sequence:
        return isinstance(value, list | tuple) and _all_fit(value, args[0])
    if origin is Mapping:
        return (
            isinstance(value, Mapping)
            and _all_fit(value.keys(), args[0])
            and _all_fit(value.values(), args[1])
        )
    if annotation is int:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if annotation is float:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and _finite(value)
    cls = origin or annotation
    return isinstance(cls, type) and isinstance(value, cls)


def _all_fit(items: Collection[object], annotation: object) -> bool:
    # A request may list a whole vocabulary, so the usual items are passed without a call.
    return all(
        _fits(item, annotation)
        for item in items
        if type(item) is not annotation or (type(item) is float and not math.isfinite(item))
    )


def _finite(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        return False


_NOUNS: Mapping[object, str] = {
    int: "an integer",
    float: "a finite number",
    str: "a string",
    bool: "true or false",
    types.NoneType: "None",
}


def _describe(annotation: object) -> str:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, args))
    if origin is typing.Literal:
        return "one of " + ", ".join(map(repr, args))
    if origin is Sequence:
        return f"a list with each item {_describe(args[0])}"
    if origin is Mapping and args[1] is object:
        return "a mapping"
    if origin is Mapping:
        return f"a mapping from {_describe(args[0])} to {_describe(args[1])}"
    return _NOUNS.get(annotation) or f"a {getattr(annotation, '__name__', annotation)}"
