"""Flags derived from `EngineArgs`, and how the text of any flag is read.

A command takes the engine's options, flattened, by declaring `engine: EngineFlags`; the model is
then its first positional argument, or `--model`. With `engine: OptionalEngineFlags = None` the
model may be left out.
"""

import json
import re
import typing
from collections.abc import Mapping
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated

from cyclopts import UNSET, App, ArgumentCollection, Group, Parameter, Token

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError

_FLATTENED = Parameter(name="*", group=Group("Engine", sort_key=1))
EngineFlags = Annotated[EngineArgs, _FLATTENED]
OptionalEngineFlags = Annotated[EngineArgs | None, _FLATTENED]

_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def read_values(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """A cyclopts configuration hook that reads integers and JSON objects as vLLM does.

    Left alone, cyclopts would round `1.5` to an integer, and flatten an object into strings.
    """
    for argument in arguments:
        kinds = _kinds(argument.hint)
        for position, token in enumerate(argument.tokens):
            if token.implicit_value is not UNSET or token.keys:
                continue
            flag = token.keyword or argument.name
            if kinds == {int}:
                argument.tokens[position] = token.evolve(value=str(_integer(flag, token)))
            elif kinds in ({Mapping}, {dict}):
                argument.tokens[position] = token.evolve(
                    value="", implicit_value=_json_object(flag, token)
                )


def _kinds(hint: object) -> set[object]:
    """The outermost types that a hint allows, `None` aside."""
    if typing.get_origin(hint) in (typing.Union, UnionType):
        return {kind for member in typing.get_args(hint) for kind in _kinds(member)} - {NoneType}
    return {typing.get_origin(hint) or hint}


def _integer(flag: str, token: Token) -> int:
    match = re.fullmatch(r"([+-]?\d{1,30}(?:_\d{3})*(?:\.\d+)?)([kmgKMG]?)", token.value.strip())
    if match:
        number = Decimal(match[1]) * _MULTIPLES.get(match[2], 1) if match[2] else Decimal(match[1])
        if number == int(number):
            return int(number)
    raise ConfigError(
        f"{flag} must be a whole number such as 4096, 4k (4000) or 4K (4096), got {token.value!r}"
    )


def _json_object(flag: str, token: Token) -> object:
    try:
        value = json.loads(token.value)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ConfigError(f"{flag} must be a JSON object, got {token.value!r}")
    return value
