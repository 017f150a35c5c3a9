"""Text and JSON files as people save them, with errors that name the file and the line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import TokenmillError
from tokenmill.files import decode_text, not_text

# Byte order marks end up between records when files are concatenated.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")


class DataError(TokenmillError, ValueError):
    """A data file cannot be read or used."""


class Record(NamedTuple):
    fields: JsonObject
    where: str
    """The file and the line, for error messages."""


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    if complaint := not_text(data):
        raise DataError(f"{path} {complaint}")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not Unicode text; save the file as UTF-8") from None
    if not text or text.isspace():
        raise DataError(f"{path} is empty")
    return text


def json_records(text: str, path: Path) -> Iterator[Record]:
    """The objects of a JSON list, or of JSON Lines, in which an object may span lines."""

    def skip_gap(position: int) -> int:
        gap = _GAP.match(text, position)
        return gap.end() if gap else position

    # Objects are decoded one by one, so that each knows its line and few are in memory.
    decoder = json.JSONDecoder(strict=False)
    start, previous, line, in_list = skip_gap(0), 0, 1, False
    while start < len(text):
        line += text.count("\n", previous, start)
        previous, where = start, f"{path}, line {line}"
        if text[start] == ("]" if in_list else "["):
            start, in_list = skip_gap(start + 1), not in_list
            continue
        value: Json
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise DataError(f"{where}: not valid JSON ({error.msg}: {place})") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{where}: not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise DataError(f"{where}: expected a JSON object")
        yield Record(value, where)
        start = skip_gap(end)
    if in_list:
        raise DataError(f"{path}, line {line}: the JSON list has no end; is the file cut short?")
