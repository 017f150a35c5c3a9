"""The output file, which is also all that a run needs to resume.

Each record begins with the digest of its request. So the file tells which requests are left and
whether it belongs to this input, with no second file to fall out of step with it. Records are only
appended. Those that fill gaps are put in their places at the end, by replacing the whole file.
"""

import codecs
import fcntl
import itertools
import os
import pickle
import sqlite3
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from io import FileIO
from pathlib import Path
from typing import Self

from tokenmill.batch.lines import BatchError, BatchInput
from tokenmill.batch.records import Record, begins_record, digest_of, read_record
from tokenmill.batch.requests import BatchRequest
from tokenmill.files import atomic_write

_TABLE = """CREATE TABLE records (
    digest TEXT PRIMARY KEY,
    output_line INTEGER,  -- of a record that an earlier run wrote
    offset INTEGER,  -- null for a torn record
    input_line INTEGER  -- null until its request has been read
) WITHOUT ROWID"""
_OUT_OF_ORDER = """SELECT 1 FROM (
    SELECT offset < lag(offset) OVER (ORDER BY input_line) AS is_early FROM records
) WHERE is_early"""


class Journal:
    """Holds a lock on the file until it is closed. A pipe or a device is only written to."""

    def __init__(self, path: Path, source: BatchInput) -> None:
        self.path, self._source = path, source
        self.num_records = self.num_errors = 0
        self.first_error: str | None = None
        with ExitStack() as stack:
            try:
                self._file = stack.enter_context(FileIO(path, "a"))
            except OSError as error:
                raise BatchError(f"cannot write {path}: {error.strerror}") from None
            facts = os.fstat(self._file.fileno())
            self._is_regular = stat.S_ISREG(facts.st_mode)
            if self._is_regular and os.path.samestat(facts, os.fstat(source.fileno())):
                raise BatchError(f"{path} is both the input and the output")
            # The run that held the lock may have replaced the file since it was opened.
            if self._is_regular and not (
                _lock(self._file) and os.path.samestat(facts, path.stat())
            ):
                raise BatchError(f"another run is writing {path}")
            # In a temporary file, so that memory does not grow with the number of records.
            self._index = stack.enter_context(closing(sqlite3.connect("")))
            self._index.execute(_TABLE)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._stack:
            if self._is_regular:
                os.fsync(self._file.fileno())
        if isinstance(error, sqlite3.OperationalError):
            raise BatchError(f"cannot index the records in a temporary file: {error}") from None

    def resume(
        self, requests: Iterator[BatchRequest], retry_failed: bool
    ) -> Iterator[BatchRequest]:
        """The requests that have no record, or under `retry_failed` none but an error.

        The file changes only if all of it is ours, and then loses only a torn last record and
        the errors that are retried.
        """
        if not self._is_regular:
            return requests
        length, num_retried = self._read(retry_failed)
        skipped = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        num_skipped = 0
        for request in self._unanswered(requests):
            pickle.dump(request, skipped)
            num_skipped += 1
        self._file.truncate(length)
        if num_retried:
            self._rewrite()
        skipped.seek(0)
        return itertools.chain((pickle.load(skipped) for _ in range(num_skipped)), requests)

    def append(self, line: int, record: Record) -> None:
        """`line` is the number of its request's."""
        if self._is_regular:
            row = record.digest, self._file.seek(0, os.SEEK_END), line
            self._index.execute("INSERT INTO records VALUES (?, NULL, ?, ?)", row)
        data = memoryview(record.data)
        try:
            while data:
                data = data[self._file.write(data) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            raise self._unwritable(error) from None
        self._count(record)

    def sort(self) -> None:
        """Put the records in the order of the input."""
        if self._index.execute(_OUT_OF_ORDER).fetchone():
            self._rewrite()

    def _read(self, retry_failed: bool) -> tuple[int, int]:
        """Index the file. Returns its length without a torn end, and the errors left out."""
        length = num_retried = 0
        with self.path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                data = _stripped(raw)
                if not raw.endswith(b"\n"):
                    if not begins_record(data):
                        raise self._foreign(number)
                    if digest := digest_of(data):
                        self._add_stored(digest, number, None)
                    break
                record = read_record(data)
                if record and record.error and retry_failed:
                    num_retried += 1
                elif record:
                    self._add_stored(record.digest, number, length)
                    self._count(record)
                elif data:
                    raise self._foreign(number)
                length += len(raw)
        return length, num_retried

    def _add_stored(self, digest: str, number: int, offset: int | None) -> None:
        insert = "INSERT OR IGNORE INTO records VALUES (?, ?, ?, NULL)"
        if not self._index.execute(insert, (digest, number, offset)).rowcount:
            raise self._foreign(number)

    def _unanswered(self, requests: Iterator[BatchRequest]) -> Iterator[BatchRequest]:
        """Read requests until each stored record has met its own, and yield those without one."""
        index = self._index
        (unmet,) = index.execute("SELECT count(*) FROM records").fetchone()
        while unmet and (request := next(requests, None)):
            digests = request.digest, request.former_digest
            meet = "UPDATE records SET input_line = ? WHERE digest IN (?, ?) AND offset IS NOT NULL"
            if index.execute(meet, (request.line, *digests)).rowcount:
                unmet -= 1
            else:
                drop_torn = "DELETE FROM records WHERE digest IN (?, ?)"
                unmet -= index.execute(drop_torn, digests).rowcount
                yield request
        if unmet:
            first = "SELECT min(output_line) FROM records WHERE input_line IS NULL"
            raise self._foreign(index.execute(first).fetchone()[0])

    def _rewrite(self) -> None:
        """Replace the file by its indexed records in the input's order, and keep the lock."""
        path, index = self.path.resolve(), self._index
        try:
            with path.open("rb") as old, atomic_write(path) as new:
                os.fchmod(new.fileno(), stat.S_IMODE(os.fstat(old.fileno()).st_mode))
                # Sorting reads every row before it returns one, so the updates cannot disturb it.
                rows = index.execute("SELECT digest, offset FROM records ORDER BY input_line")
                for digest, offset in rows:
                    move = "UPDATE records SET offset = ? WHERE digest = ?"
                    index.execute(move, (new.tell(), digest))
                    old.seek(offset)
                    new.write(_stripped(old.readline()) + b"\n")
                new.flush()
                os.fsync(new.fileno())
                self._file = self._stack.enter_context(FileIO(new.name, "a"))
                _lock(self._file)
        except OSError as error:
            raise self._unwritable(error) from None

    def _count(self, record: Record) -> None:
        self.num_records += 1
        self.num_errors += record.error is not None
        self.first_error = self.first_error or record.error

    def _unwritable(self, error: OSError) -> BatchError:
        return BatchError(f"cannot write {self.path}: {error.strerror}; the same command resumes")

    def _foreign(self, number: int) -> BatchError:
        return BatchError(
            f"line {number} of {self.path} is not this model's answer to a line of "
            f"{self._source.path}, so the run cannot resume; remove it, or name another output. "
            "If it is an error, --retry-failed drops it"
        )


def _stripped(raw: bytes) -> bytes:
    """A line without what an editor or a crash may have put around it."""
    return raw.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\0")


def _lock(file: FileIO) -> bool:
    """False if another run has the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True
