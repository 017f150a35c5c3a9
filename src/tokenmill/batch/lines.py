"""A batch file's lines, one at a time, however the file was saved."""

import codecs
import io
import json
import select
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from tokenmill.errors import TokenmillError
from tokenmill.files import not_text
from tokenmill.server.http.body import may_have_images

_PADDING = " \t\n\u00a0\ufeff\x1a"
"""Byte order marks end up between records when files are concatenated."""
_MARK_UNDECODABLE = "tokenmill-mark-undecodable"


class BatchError(TokenmillError, ValueError):
    """A batch cannot be run at all. A fault in one line is a record in the output instead."""


class Line(NamedTuple):
    number: int
    text: str
    """A lone surrogate stands for bytes that are not text."""
    is_cut: bool
    """Whether it is longer than the limit, and `text` only its start."""
    start: str | None = None
    """Of a line that was read on for its images: all that earlier releases read of it."""


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error(_MARK_UNDECODABLE, _mark)


class BatchInput:
    """Iterating gives the lines that are not blank. It may be a pipe."""

    def __init__(self, path: Path, max_length: int, image_length: int = 0) -> None:
        """A line that seems to have images may be `image_length` longer."""
        self.path, self.max_length, self._image_length = path, max_length, image_length
        try:
            file = path.open("rb")
        except OSError as error:
            raise BatchError(f"cannot read {path}: {error.strerror}") from None
        start = file.peek(4)
        encoding = json.detect_encoding(start)
        self._text = io.TextIOWrapper(file, encoding, _MARK_UNDECODABLE)
        complaint = not_text(start)
        if "".join(start.decode(encoding, "ignore").split()).startswith("[{"):
            complaint = "is a JSON list; give each request a line, as `jq -c '.[]'` does"
        if complaint:
            file.close()
            raise BatchError(f"{path} {complaint}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._text.close()

    def fileno(self) -> int:
        return self._text.fileno()

    def is_ready(self) -> bool:
        """False if reading on might wait for the writer of a pipe."""
        return self._text.seekable() or bool(select.select([self], [], [], 0)[0])

    def count(self) -> int | None:
        """None for a pipe, which can be read only once. Call it before iterating."""
        if not self._text.seekable():
            return None
        count = sum(1 for _ in self)
        self._text.seek(0)
        return count

    def __iter__(self) -> Iterator[Line]:
        number, limit = 0, self.max_length + 1
        while piece := self._text.readline(limit):
            number += 1
            is_cut, start = len(piece.removesuffix("\n")) == limit, None
            if is_cut and may_have_images(piece.encode(errors="ignore")):
                start = piece.strip(_PADDING)
                piece += self._text.readline(self._image_length)
                is_cut = len(piece.removesuffix("\n")) == limit + self._image_length
            text = piece.strip(_PADDING)
            while is_cut and piece and not piece.endswith("\n"):
                piece = self._text.readline(limit)
            if text or is_cut:
                yield Line(number, text, is_cut, start)
