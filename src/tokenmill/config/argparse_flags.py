"""The engine's options as flags of a script's own `argparse` parser."""

import argparse
import dataclasses
import functools
import typing
from collections.abc import Sequence

from tokenmill.config.flag_text import counts_or_json, flag_of, json_or_text, kinds, parse_integer
from tokenmill.config.vllm_options import ENGINE_RULES, SHORT_FLAGS


def add_flags(parser: argparse.ArgumentParser, options: type) -> None:
    """`options` is a dataclass, which checks the values. vLLM's other flags are taken too, but
    stay out of the help, and out of the namespace unless they are given."""
    # A script may define a flag that is one of ours but none of its vLLM's, such as `--backend`,
    # or a short one such as `-n`. Its own wins, whether it comes before this call or after.
    taken = set(parser._option_string_actions)
    for container in (parser, *parser._action_groups):
        container.conflict_handler = "resolve"
    add = parser.add_argument_group("engine options").add_argument
    hints, hidden = typing.get_type_hints(options), argparse.SUPPRESS
    for name, arity in ENGINE_RULES.arities.items():
        if not (flags := _spellings(name, taken)):
            continue
        if arity == "switch":
            add(*flags, action=argparse.BooleanOptionalAction, default=hidden, help=hidden)
        else:
            count = "+" if arity == "list" else None
            add(*flags, type=json_or_text, nargs=count, default=hidden, help=hidden)
    for field in dataclasses.fields(options):
        if not (flags := _spellings(field.name, taken)):
            continue
        allowed = kinds(hints[field.name])
        default = None if field.default is dataclasses.MISSING else field.default
        if allowed == {bool}:
            add(*flags, action=argparse.BooleanOptionalAction, default=default)
        elif allowed == {Sequence}:
            add(*flags, nargs="+", default=default)
        elif allowed == {str, bool}:
            add(*flags, nargs="?", const=True, default=default)
        else:
            add(*flags, type=functools.partial(_value, field.name, allowed), default=default)


def _spellings(name: str, taken: set[str]) -> list[str]:
    long = dict.fromkeys([flag_of(name), f"--{name}"])
    short = [flag for flag, full in SHORT_FLAGS.items() if full == name and flag not in taken]
    return [*long, *short] if taken.isdisjoint(long) else []


def _value(name: str, allowed: set[object], text: str) -> object:
    if str in allowed:
        return text
    if name == "limit_mm_per_prompt":
        return counts_or_json(text)
    number = parse_integer(text, is_size=name.endswith("_bytes")) if allowed == {int} else None
    return json_or_text(text) if number is None else number
