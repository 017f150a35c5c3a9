"""Paths, text files and atomic writes, with errors that name the file or the option."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from tokenmill.errors import CheckpointError, ConfigError

IMPORTED_AT_NS = time.time_ns()
"""A source file that has changed since may not be the code that this process runs."""

_LFS_POINTER = b"version https://git-lfs"
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"PK\x03\x04": "is a zip archive or a spreadsheet; unpack it, or save it as text",
    b"PAR1": "is a Parquet file; save it as JSON Lines or text",
    _LFS_POINTER: "is a Git LFS pointer, not the file itself",
}


def option_path(option: str, value: str) -> Path:
    """The path that an option names, with `~` expanded. Raises `ConfigError`."""
    try:
        if b"\0" in os.fsencode(value):
            raise ValueError("it has a NUL byte")
        return Path(value).expanduser()
    except (ValueError, RuntimeError) as error:  # The latter is for an unknown `~user`.
        raise ConfigError(f"{option}: {value!r:.200} is not a valid path: {error}") from None


def cache_folder(name: str) -> Path:
    """One of tokenmill's own caches. It may not exist yet."""
    caches = os.path.expandvars(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    # Unlike pathlib's, this does not raise for a user without a home.
    return Path(os.path.expanduser(caches), "tokenmill", name)  # noqa: PTH111


@contextmanager
def open_file(path: Path) -> Iterator[FileIO]:
    """Opens a file for reading. An `OSError` inside the block becomes a `CheckpointError`."""
    try:
        with FileIO(path) as file:
            if os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER:
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the file itself. "
                    "Run `git lfs pull` in its folder."
                )
            yield file
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from error


def not_text(start: bytes) -> str | None:
    """What to say of a file that begins like a well-known kind other than text."""
    return next((said for magic, said in _NOT_TEXT.items() if start.startswith(magic)), None)


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM. Every line ending becomes a line feed."""
    text = data.decode(json.detect_encoding(data))
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text(path: Path) -> str:
    with open_file(path) as file:
        data = file.readall()
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error


@contextmanager
def atomic_write(path: Path, temporary: str = "", mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yields a new file that replaces `path` once the block succeeds. Nothing is synced.

    Until then it lies beside `path`, under the name `temporary` or a random one.
    """
    unfinished = path.with_name(temporary or f".{os.urandom(8).hex()}")
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        unfinished.replace(path)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        raise


def write_cache(path: Path, text: str) -> None:
    """Failure is ignored, as it only makes the next start slower."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(text.encode())
