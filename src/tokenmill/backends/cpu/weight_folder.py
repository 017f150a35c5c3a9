"""The weight cache's folder, which any number of processes may share.

Nobody waits. An entry is written as a draft and renamed, and never changed afterwards, so whoever
has mapped it keeps its bytes. A writer locks its draft, which tells it from that of a killed one.
Nothing is synced: what a power cut tears fails its checksum.
"""

import errno
import fcntl
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tokenmill.files import atomic_write, write_cache

logger = logging.getLogger(__name__)

FOLDER = "tokenmill-weights"
DIGESTS = "digests"
_ENTRY = r"[\w.-]+-[0-9a-f]{16}\.weights"
_KEPT_DAYS = 30
_UNLOCKED_SECONDS = 1
"""A live draft has no lock just after it is created, and just before it is renamed."""


def entry_path(cache: Path, model: str, key: bytes) -> Path:
    """The model's name is for people."""
    label = re.sub(r"[^\w.-]+", "_", Path(model).name, flags=re.ASCII).strip(".")[:80]
    return cache / FOLDER / f"{label or 'model'}-{key.hex()[:16]}.weights"


def is_being_written(entry: Path) -> bool:
    return any(map(_is_locked, entry.parent.glob(f"{entry.name}.*.draft")))


@contextmanager
def new_entry(entry: Path, size: int) -> Iterator[BinaryIO]:
    """Yields the file that becomes `entry`. Raises `OSError`."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.unlink(missing_ok=True)  # It is of no use, and its room may be needed.
    _sweep(entry.parent)
    disk = os.statvfs(entry.parent)
    if disk.f_blocks and (free := disk.f_bavail * disk.f_frsize) < size:  # Some report no size.
        raise OSError(errno.ENOSPC, f"it needs {size >> 20:,} MiB, and {free >> 20:,} are free")
    with atomic_write(entry, f"{entry.name}.{os.urandom(8).hex()}.draft") as file:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def mark_used(entry: Path) -> None:
    """The entry's own times stay. To set them, overlayfs would copy it out of a container image."""
    write_cache(_use_mark(entry), "")


def _use_mark(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.used")


def _sweep(folder: Path) -> None:
    """Remove the drafts of killed writers, and what has not been used for long."""
    kept_seconds = _KEPT_DAYS * 86400
    for draft in _named(folder, _ENTRY + r"\.[0-9a-f]{16}\.draft"):
        with suppress(OSError):
            if _age(draft) > _UNLOCKED_SECONDS and not _is_locked(draft):
                draft.unlink()
    for path in (*_named(folder, _ENTRY + r"\.used"), *_named(folder / DIGESTS, "[0-9a-f]{64}")):
        with suppress(OSError):
            if _age(path) > kept_seconds:
                path.unlink()
    for entry in _named(folder, _ENTRY):
        with suppress(OSError):
            if _age(entry) > kept_seconds and not _use_mark(entry).exists():
                entry.unlink()
                logger.info("Removed %s, which was unused for %d days", entry, _KEPT_DAYS)


def _named(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob("*") if re.fullmatch(pattern, path.name)]


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime


def _is_locked(draft: Path) -> bool:
    try:
        with draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
