"""From the text after a flag to its value, as vLLM reads it."""

import json
import re
import typing
from decimal import Decimal
from types import NoneType, UnionType

_NUMBER = re.compile(r"([+-]?\d{1,30}(?:_\d{3})*(?:\.\d+)?) ?([A-Za-z]*)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_BYTE_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}i{b}": 1024**power for power, prefix in enumerate("kmgt", 1) for b in ("b", "")},
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds(hint: object) -> set[object]:
    """The outermost types that a hint allows, `None` aside."""
    if typing.get_origin(hint) in (typing.Union, UnionType):
        return {kind for member in typing.get_args(hint) for kind in kinds(member)} - {NoneType}
    return {typing.get_origin(hint) or hint}


def parse_integer(text: str, *, is_size: bool) -> int | None:
    """`4k` is 4000 and `4K` 4096. A size may also be `50MB` or `1.1GiB`, and is rounded down."""
    match = _NUMBER.fullmatch(text.strip())
    if not match:
        return None
    digits, unit = match.groups()
    multiple = _MULTIPLES.get(unit) or (_BYTE_UNITS.get(unit.lower(), 0) if is_size else 0)
    number = Decimal(digits) * multiple
    return int(number) if multiple and (number == int(number) or (is_size and unit)) else None


def json_or_text(text: str) -> object:
    try:
        return json.loads(re.sub(r"^\.(?=\d+$)", "0.", text))
    except (ValueError, RecursionError):
        # As text, "False" would be true to a chat template.
        return {"None": None, "True": True, "False": False}.get(text, text)


def counts_or_json(text: str) -> object:
    """`--limit-mm-per-prompt` also has an older form, `image=4,video=0`."""
    if not re.fullmatch(r"\w+=\d{1,9}(, ?\w+=\d{1,9})*", text):
        return json_or_text(text)
    return {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", text)}
