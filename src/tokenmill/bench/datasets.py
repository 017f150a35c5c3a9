"""Readers of public request data: ShareGPT, MT-Bench and the Azure LLM inference trace."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from tokenmill.bench.files import DataError, Record, json_records, read_text
from tokenmill.config.json import Json

Format: TypeAlias = Literal["sharegpt", "mt-bench", "azure"]

_USER_ROLES = ("human", "user")
_TRACE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_WHOLE_NUMBER = re.compile(r"(\d{1,9}|[1-9]\d{0,2}(?:[, \u00a0\u202f']\d{3}){1,2})(?:[.,]0{1,2})?")
_EXPONENT_FORM = re.compile(r"\d(\.\d+)?[eE]\+?0?[0-8]")

_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One request of a data set. A number stands for an unknown text of that many tokens."""

    prompt: str | int
    reply: str | int | None = None
    arrival: float | None = None
    """Seconds after the first request."""


def read_samples(path: Path, kind: Format | None = None) -> list[Sample]:
    """Without `kind`, the file's content decides."""
    text = read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl") or re.match(r"[\s\ufeff]*[\[{]", text)
    if kind == "azure" or (kind is None and not is_json):
        samples = _read_trace(text, path)
    else:
        samples, skipped = [], []
        for record in json_records(text, path):
            kind = kind or _kind_of(record)
            if sample := _conversation(record) if kind == "sharegpt" else _question(record):
                samples.append(sample)
            else:
                skipped.append(record.where)
        if skipped:
            _log.warning(
                'Skipped %d conversations with no reply to a "human" or "user" message; first: %s',
                len(skipped),
                skipped[0],
            )
    if not samples:
        raise DataError(f"{path} holds no requests")
    return samples


def _kind_of(record: Record) -> Format:
    if "conversations" in record.fields:
        return "sharegpt"
    if "turns" in record.fields:
        return "mt-bench"
    raise DataError(f'{record.where}: expected "conversations" (ShareGPT) or "turns" (MT-Bench)')


def _question(record: Record) -> Sample:
    match record.fields.get("turns"):
        case [str(first), *_] if first.strip():
            return Sample(first)
    raise DataError(f'{record.where}: "turns" must be a list that starts with a question')


def _conversation(record: Record) -> Sample | None:
    """The user's first message that has a reply. None if there is no such exchange."""
    turns = record.fields.get("conversations")
    if not isinstance(turns, list):
        raise DataError(f'{record.where}: "conversations" must be a list of messages')
    prompt = ""
    for role, text in (_message(turn, record.where) for turn in turns):
        if role in _USER_ROLES:
            prompt = text
        elif role != "system" and prompt.strip() and text.strip():
            return Sample(prompt, text)
    return None


def _message(turn: Json, where: str) -> tuple[str, str]:
    match turn:
        case {"from": str(role), "value": str(text)} | {"role": str(role), "content": str(text)}:
            return role.strip().lower(), text
    raise DataError(f'{where}: each message needs "from" and "value" as strings')


def _read_trace(text: str, path: Path) -> list[Sample]:
    rows = []
    for where, (stamp, context, generated) in _trace_rows(text, path):
        lengths = (
            _count(context, "ContextTokens", where),
            _count(generated, "GeneratedTokens", where),
        )
        # No request can be sent with a length of 0.
        rows.append((_time(stamp, where), max(lengths[0], 1), max(lengths[1], 1)))
    rows.sort(key=lambda row: row[0])
    return [Sample(n_in, n_out, (time - rows[0][0]).total_seconds()) for time, n_in, n_out in rows]


def _trace_rows(text: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    """The trace's three cells from each row below the header, whatever the delimiter."""
    lines = io.StringIO(text)
    for header_line, line in enumerate(lines, 1):  # noqa: B007
        if all(name in _plain(line) for name in _TRACE_COLUMNS):
            break
    else:
        raise DataError(
            f"{path} is not JSON, and has no header TIMESTAMP,ContextTokens,GeneratedTokens"
        )
    delimiter = max(",;\t|", key=line.count)
    header = [_plain(cell) for cell in line.split(delimiter)]
    if any(header.count(name) != 1 for name in _TRACE_COLUMNS):
        raise DataError(
            f"{path}, line {header_line}: the header must name TIMESTAMP, ContextTokens and "
            "GeneratedTokens once each, between commas, semicolons or tabs"
        )
    columns = [header.index(name) for name in _TRACE_COLUMNS]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            where = f"{path}, line {header_line + reader.line_num}"
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#"):
                continue
            if len(cells) <= max(columns) or any(cells[len(header) :]):
                raise DataError(f"{where}: expected {len(header)} columns, found {len(cells)}")
            if _plain(cells[columns[0]]) != "timestamp":  # Joined files repeat the header.
                yield where, [cells[column] for column in columns]
    except csv.Error as error:
        raise DataError(f"{path}, line {header_line + reader.line_num}: {error}") from None


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _count(cell: str, column: str, where: str) -> int:
    if match := _WHOLE_NUMBER.fullmatch(cell):
        return int(re.sub(r"\D", "", match[1]))
    if _EXPONENT_FORM.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    raise DataError(f"{where}: {column} must be a whole number, got {cell!r}")


def _time(cell: str, where: str) -> datetime:
    try:
        time = datetime.fromisoformat(cell.replace("/", "-"))
    except ValueError:
        raise DataError(
            f"{where}: TIMESTAMP must look like 2023-11-16 18:17:03.97, got {cell!r}"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
