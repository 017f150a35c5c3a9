"""The `disk` connector: one file for each entry, in a folder that several processes may share.

Readers take no lock. A writer holds the lock on the file `usage`, which counts the entries' bytes,
while it makes room, writes `draft` and renames it. So the limit holds for all processes together,
and a killed writer leaves at most one draft, which the next one removes. Nothing is synced: what a
power cut tears fails its checksum.
"""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenmill.config.fields import read_section
from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors.connector import StoreConnector
from tokenmill.connectors.entry import Key
from tokenmill.connectors.interface import Connector
from tokenmill.connectors.store import OPTION, StoreSettings
from tokenmill.errors import ConfigError
from tokenmill.files import atomic_write, option_path

FOLDER = "tokenmill-kv"
_TEMPORARY = "draft"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kv")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_LOW_WATERMARK = 0.9
"""Eviction frees down to this share of the limit, so that not every write lists the folder."""
_COUNT_WIDTH = 20


@dataclass(frozen=True, kw_only=True)
class DiskSettings(StoreSettings):
    path: str = ""
    max_bytes: int = 16 * 2**30

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("max_bytes")
        if not self.path:
            raise ConfigError(f"{OPTION}: the disk connector needs path, a folder for its cache")
        option_path(f"{OPTION}: path", self.path)


def disk_connector(config: KVTransferConfig) -> Connector:
    settings = read_section(DiskSettings, OPTION, config.kv_connector_extra_config)
    writes = config.kv_role != "kv_consumer"
    return StoreConnector(config, settings, partial(DiskStore, settings, writes=writes))


class DiskStore:
    def __init__(self, settings: DiskSettings, entry_bytes: int, *, writes: bool = True) -> None:
        if settings.max_bytes < entry_bytes:
            raise ConfigError(
                f"{OPTION}: max_bytes is {settings.max_bytes}, but one entry takes {entry_bytes}"
            )
        self._max_bytes, self._entry_bytes = settings.max_bytes, entry_bytes
        self._has_counted = False
        """The stored count may be stale after a power cut, so each process counts once."""
        try:
            self._folder = Path(settings.path).expanduser().absolute() / FOLDER
            if writes:
                os.close(self._open_usage())
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise ConfigError(f"{OPTION}: cannot write to {settings.path}: {error}") from error

    @property
    def name(self) -> str:
        return str(self._folder)

    def get(self, keys: Sequence[Key]) -> Iterator[bytes]:
        for key, used_at in zip(keys, _descending_times(), strict=False):
            try:
                file = os.open(self._path(key), os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                return
            try:
                if not stat.S_ISREG(os.fstat(file).st_mode):
                    return
                entry = os.read(file, self._entry_bytes + 1)
                with suppress(OSError):  # a read-only folder still serves
                    os.utime(file, ns=(used_at, used_at))
            finally:
                os.close(file)
            yield entry

    def put(self, entries: Iterable[tuple[Key, bytes]]) -> None:
        for position, ((key, entry), used_at) in enumerate(
            zip(entries, _descending_times(), strict=False)
        ):
            if (position + 1) * len(entry) > self._max_bytes:
                return  # Later blocks would only evict the earlier ones that they need.
            with self._locked() as usage:
                try:
                    self._add(usage, self._path(key), entry, used_at)
                except OSError as error:
                    if error.errno in _DISK_FULL:  # Evict, or no new entry would ever fit.
                        used = self._evict(self._max_bytes)
                        _write_count(usage, self._evict(int(used * _LOW_WATERMARK)))
                    raise

    def check(self) -> None:
        with suppress(FileNotFoundError):
            self._folder.stat()

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _path(self, key: Key) -> Path:
        return self._folder / f"{key.hex()}.kv"

    def _open_usage(self) -> int:
        # Made each time, as the cache may be deleted while it is in use.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.open(self._folder / "usage", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        usage = self._open_usage()
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            with suppress(OSError):  # closing would not do it if the process has forked meanwhile
                fcntl.flock(usage, fcntl.LOCK_UN)
            os.close(usage)

    def _add(self, usage: int, path: Path, entry: bytes, used_at: int) -> None:
        (self._folder / _TEMPORARY).unlink(missing_ok=True)
        count = _read_count(usage) if self._has_counted else None
        if count is None:
            count, self._has_counted = self._evict(self._max_bytes), True
        if count - _size(path) + len(entry) > self._max_bytes:
            low = int(self._max_bytes * _LOW_WATERMARK)
            count = self._evict(min(low, self._max_bytes - len(entry)))
        # Counted before it is written, so that a kill leaves the count too high and not too low.
        _write_count(usage, count + max(0, len(entry) - _size(path)))
        with atomic_write(path, _TEMPORARY, 0o600) as file:
            file.write(entry)
            file.flush()
            os.utime(file.fileno(), ns=(used_at, used_at))

    def _evict(self, target: int) -> int:
        """Remove the least recently used entries until `target` bytes hold the rest, and count."""
        found: list[tuple[int, int, str]] = []
        with os.scandir(self._folder) as listing:
            for item in listing:
                if _ENTRY_NAME.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        facts = item.stat(follow_symlinks=False)
                        found.append((facts.st_mtime_ns, facts.st_size, item.name))
        found.sort(reverse=True)
        count = sum(size for _, size, _ in found)
        while count > target:
            _, size, name = found.pop()
            (self._folder / name).unlink(missing_ok=True)
            count -= size
        return count


def _descending_times() -> range:
    """Last-used times for a sequence's blocks, such that its last block is evicted first."""
    return range(time.time_ns(), 0, -1)


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0


def _read_count(usage: int) -> int | None:
    digits = os.pread(usage, _COUNT_WIDTH, 0)
    return int(digits) if len(digits) == _COUNT_WIDTH and digits.isdigit() else None


def _write_count(usage: int, count: int) -> None:
    os.pwrite(usage, b"%0*d\n" % (_COUNT_WIDTH, count), 0)
