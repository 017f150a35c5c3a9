"""From lines to requests: the envelope is checked here, and the body by its route's logic."""

import hashlib
import sqlite3
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from tokenmill.batch.lines import BatchError, BatchInput, Line
from tokenmill.server.http.body import has_excess_text, parse_json
from tokenmill.server.http.errors import ApiError


@dataclass(frozen=True, slots=True)
class Call:
    url: str
    body: dict[str, object]


@dataclass(frozen=True, slots=True)
class BatchRequest:
    digest: str
    """A hash of the model, the line's text and its position, which ties a record to its line."""
    line: int
    size: int
    custom_id: str | int | None
    call: Call | ApiError
    former_digest: str | None = None
    """That of the error record which earlier releases wrote for a line with large images."""


def read_requests(source: BatchInput, model: str) -> Generator[BatchRequest, None, None]:
    # The ids seen so far go in a temporary file, so that memory does not grow with their number.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for place, line in enumerate(source):
            facts = _facts(model, place, line.text)
            custom_id = None
            call: Call | ApiError
            try:
                fields = _fields(line, source.max_length)
                custom_id = _custom_id(fields)
                _claim(seen, custom_id, line.number)
                call = _call(fields)
            except ApiError as error:
                call = error.with_traceback(None)
            except sqlite3.OperationalError as error:
                raise BatchError(f"cannot keep the ids in a temporary file: {error}") from None
            former = _digest(_facts(model, place, line.start)) if line.start else None
            yield BatchRequest(_digest(facts), line.number, len(facts), custom_id, call, former)


def _facts(model: str, place: int, text: str) -> bytes:
    return f"{model}\n{place}\n{text}".encode(errors="surrogatepass")


def _digest(facts: bytes) -> str:
    return hashlib.sha256(facts).hexdigest()[:32]


def _fields(line: Line, max_length: int) -> dict[str, object]:
    message = f"The line has more than {max_length} characters (--max-body-bytes)"
    if line.is_cut and len(line.text) > max_length + 1:
        message += " and more for images than --max-body-image-bytes allows"
    if line.is_cut:
        raise ApiError(413, message)
    try:
        fields = parse_json(line.text.encode())
    except UnicodeEncodeError:
        raise ApiError(400, "The line is not Unicode text; save the file as UTF-8") from None
    except ApiError as error:
        fault = error.message.replace("The body", "The line").replace(" line 1 column", " column")
        raise ApiError(error.status, fault, code="invalid_json_line") from None
    if has_excess_text(fields, len(line.text), max_length):
        raise ApiError(413, message)
    return fields


def _custom_id(fields: dict[str, object]) -> str | int:
    custom_id = fields.get("custom_id")
    if isinstance(custom_id, bool) or not isinstance(custom_id, str | int):
        problem = "is required" if custom_id is None else "should be a string"
        raise ApiError(400, f"custom_id {problem}", "custom_id")
    return custom_id


def _claim(seen: sqlite3.Connection, custom_id: str | int, line: int) -> None:
    name = str(custom_id)
    if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (name, line)).rowcount:
        (first,) = seen.execute("SELECT line FROM ids WHERE id = ?", (name,)).fetchone()
        message = f"custom_id {name[:200]!r} is already used on line {first}"
        raise ApiError(400, message, "custom_id", "duplicate_custom_id")


def _call(fields: dict[str, object]) -> Call:
    method, url, body = fields.get("method") or "POST", fields.get("url"), fields.get("body")
    if not isinstance(method, str) or method.upper() != "POST":
        raise ApiError(405, "method should be 'POST'", "method")
    if not isinstance(url, str):
        raise ApiError(400, "url should be a path, such as '/v1/chat/completions'", "url")
    if not isinstance(body, dict):
        raise ApiError(400, "body should be an object", "body")
    return Call(url, body)
