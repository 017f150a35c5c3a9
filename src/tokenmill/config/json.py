"""The type of parsed JSON, and parsing it with errors that name the file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from tokenmill.errors import CheckpointError
from tokenmill.files import read_text

Json: TypeAlias = Mapping[str, "Json"] | Sequence["Json"] | str | int | float | bool | None
JsonObject: TypeAlias = Mapping[str, Json]


def parse_json(text: str | bytes, what: str) -> Json:
    try:
        value: Json = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON: {error}.") from error
    return value


def parse_object(text: str | bytes, what: str) -> JsonObject:
    value = parse_json(text, what)
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object.")
    return value


def read_object(path: Path) -> JsonObject:
    return parse_object(read_text(path), str(path))
