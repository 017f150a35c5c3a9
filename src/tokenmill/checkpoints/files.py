"""Reading text, JSON and byte ranges, with errors that name the file."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"PK\x03\x04": "is a zip archive or a spreadsheet; unpack it, or save it as text",
    b"PAR1": "is a Parquet file; save it as JSON Lines or text",
    _LFS_POINTER: "is a Git LFS pointer, not the file itself",
}
_CHECKED_NUMBERS = 1024

# A mapping costs a file descriptor for as long as it lives, which small tensors are not worth.
_SMALLEST_MAPPING = 1 << 18
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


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


def read_range(
    path: Path, offset: int, size: int, alignment: int = 1, may_map: bool = True
) -> NDArray[np.uint8]:
    """Read-only bytes at an aligned address. Dropping the array releases its pages.

    Touching a mapped page beyond the end of its file kills the process, so a file that may be
    rewritten while it is in use must not be mapped.
    """
    with open_file(path) as file:
        if offset + size > os.fstat(file.fileno()).st_size:
            data = np.empty(0, np.uint8)
        elif size < _SMALLEST_MAPPING or not may_map:
            data = np.frombuffer(os.pread(file.fileno(), size, offset), np.uint8)
        else:
            lead = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(
                file.fileno(), lead + size, _MAP_FLAGS, mmap.PROT_READ, offset=offset - lead
            )
            data = np.frombuffer(pages, np.uint8, size, lead)
    if len(data) < size:
        raise CheckpointError(f"{path} was cut short after it was opened.")
    if data.ctypes.data % alignment:
        data = data.copy()
        data.flags.writeable = False
    return data


def remember(path: Path, text: str) -> None:
    """Writes to a cache, atomically. Failure is ignored: it only costs the next start a request."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{os.urandom(8).hex()}")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


def fingerprint(paths: Iterable[Path], config: JsonObject) -> str:
    """A digest of a config and of its weight files' places, sizes and times."""
    stats = [(str(path.resolve()), path.stat()) for path in paths]
    facts = [(place, stat.st_size, stat.st_mtime_ns) for place, stat in stats]
    return hashlib.sha256(json.dumps([facts, config], sort_keys=True).encode()).hexdigest()


def truncated(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated: it has {size:,} bytes of at least {needed:,}. "
        "Delete it and fetch it again."
    )


def check_numbers(path: Path, name: str, weights: NDArray[np.generic]) -> None:
    """Kernels turn a NaN into a number, so a diverged model would answer with nonsense.

    Such a model is spoilt throughout, so the start of each tensor is enough to tell.
    """
    with np.errstate(invalid="ignore"):  # a signalling NaN
        finite = np.isfinite(weights.flat[:_CHECKED_NUMBERS]).all()
    if not finite:
        raise CheckpointError(
            f"{path} has NaN or infinite weights in {name}. The file is damaged, or the model's "
            "training diverged."
        )
