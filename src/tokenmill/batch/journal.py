"""The output file, which is also all that a run needs to resume.

Record `n` answers request `n` and begins with that request's digest. So the file tells where a run
stopped and whether it belongs to this input, with no second file to fall out of step with it.
"""

import codecs
import fcntl
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from pydantic_core import from_json, to_json

from tokenmill.batch.lines import BatchError, BatchInput
from tokenmill.batch.requests import BatchRequest
from tokenmill.server.http.errors import ApiError


class Record(NamedTuple):
    data: bytes
    error: str | None
    """The message, if the request was refused."""


def make_record(request: BatchRequest, result: Mapping[str, object] | ApiError) -> Record:
    status, message, error = 200, None, None
    if isinstance(result, ApiError):
        status, message = result.status, f"line {request.line}: {result.message}"
        detail = result.for_openai()["error"]
        error = {**detail, "message": message, "line": request.line}
        error["code"] = result.code or detail["type"]
        result = result.for_openai()
    fields = {
        "id": f"batch_req_{request.digest}",
        "custom_id": request.custom_id,
        "response": {"status_code": status, "request_id": request.digest, "body": result},
        "error": error,
    }
    data = to_json(fields, inf_nan_mode="null")
    for end in "\x85\u2028\u2029":  # JSON allows them raw, but `str.splitlines` splits at them
        data = data.replace(end.encode(), b"\\u%04x" % ord(end))
    return Record(data + b"\n", message)


class Journal:
    """Holds a lock on the file until it is closed. A pipe or a device is only written to."""

    def __init__(self, path: Path, source: BatchInput) -> None:
        self.path, self._source = path, source
        self.num_records = self.num_errors = 0
        self.first_error: str | None = None
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise BatchError(f"cannot write {path}: {error.strerror}") from None
        facts = os.fstat(self._file.fileno())
        self._is_regular = stat.S_ISREG(facts.st_mode)
        if self._is_regular and os.path.samestat(facts, os.fstat(source.fileno())):
            self._file.close()
            raise BatchError(f"{path} is both the input and the output")
        try:
            if self._is_regular:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise BatchError(f"another run is writing {path}") from None
        except OSError:
            pass  # some network file systems have no locks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            if self._is_regular:
                os.fsync(self._file.fileno())

    def resume(self, requests: Iterator[BatchRequest]) -> BatchRequest | None:
        """Take the requests that have their records, and return the first that has none.

        The file changes only if all of it is ours, and then loses only a torn last record.
        """
        if not self._is_regular:
            return next(requests, None)
        with self.path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                data = raw.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0")
                is_torn = not raw.endswith(b"\n")
                if not data and not is_torn:
                    continue
                request = next(requests, None)
                start = b'{"id":"batch_req_%s"' % request.digest.encode() if request else b""
                if is_torn and (start.startswith(data) or (start and data.startswith(start))):
                    self._file.truncate(file.tell() - len(raw))
                    return request
                if not (request and data.startswith(start) and self._count_stored(data)):
                    raise self._foreign(number, request)
        return next(requests, None)

    def append(self, record: Record) -> None:
        data = memoryview(record.data)
        try:
            while data:
                data = data[self._file.write(data) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            raise BatchError(
                f"cannot write {self.path}: {error.strerror}; the same command resumes"
            ) from None
        self._count(record.error)

    def _count_stored(self, data: bytes) -> bool:
        with suppress(ValueError):
            match from_json(data):
                case {"error": None}:
                    self._count(None)
                    return True
                case {"error": {"message": str(message)}}:
                    self._count(message)
                    return True
        return False

    def _count(self, error: str | None) -> None:
        self.num_records += 1
        self.num_errors += error is not None
        self.first_error = self.first_error or error

    def _foreign(self, number: int, request: BatchRequest | None) -> BatchError:
        wanted = f"line {request.line}" if request else "any line"
        return BatchError(
            f"line {number} of {self.path} is not this model's answer to {wanted} of "
            f"{self._source.path}, so the run cannot resume; remove it, or name another output"
        )
