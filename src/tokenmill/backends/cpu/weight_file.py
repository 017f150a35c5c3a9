"""The stored form of one worker's packed weights. docs/weight-cache.md specifies it.

A change to the header, the offsets or the checksum needs a new `VERSION`. A change to what the
parts hold does not, since `Stamp.code` notices it.
"""

import mmap
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tokenmill.backends.cpu.memory import lacks_huge_pages, map_over, prefault

Bytes = NDArray[np.uint8]

MAGIC = b"TMILLWT\n"
VERSION = 1
_HEADER = struct.Struct("<8sI16s16s16s16s")  # magic, version, the stamp, checksum
_ALIGNMENT = 2 << 20
"""Only at such an offset can a file be mapped with huge pages."""
_HASHED_BLOCK = 1 << 30
"""Large, so that a thread goes on hashing while the tokenizer's parser holds the GIL."""
_READ_BLOCK = 16 << 20


class Stamp(NamedTuple):
    """Digests of all that decides the bytes of an entry."""

    layout: bytes
    checkpoint: bytes
    code: bytes


_WHY_STALE = (
    "it holds other tensors or encodings",
    "the checkpoint has changed",
    "another build of tokenmill packed it",
)
"""For each field of `Stamp`."""


class UnusableEntryError(Exception):
    """The message says why."""


class Entry:
    """An open file of this version. Its methods raise `OSError` or `UnusableEntryError`."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as resources:
            self.file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            resources.callback(os.close, self.file)
            header = os.pread(self.file, _HEADER.size, 0)
            if len(header) < _HEADER.size or not header.startswith(MAGIC):
                raise UnusableEntryError("its header is damaged")
            _, version, *self._stamp, self._checksum = _HEADER.unpack(header)
            if version != VERSION:
                raise UnusableEntryError(f"its format is version {version}, not {VERSION}")
            self._resources = resources.pop_all()
        self._hashing: _Hashing | None = None

    def start_hashing(self, num_threads: int) -> "_Hashing":
        if self._hashing is None:
            self._hashing = _Hashing(self.file, num_threads)
            self._resources.callback(self._hashing.close)
        return self._hashing

    def check_header(self, stamp: Stamp, parts: Sequence[Bytes]) -> None:
        for found, expected, reason in zip(self._stamp, stamp, _WHY_STALE, strict=True):
            if found != expected:
                raise UnusableEntryError(reason)
        if (size := os.fstat(self.file).st_size) != entry_bytes(parts):
            raise UnusableEntryError(f"it has {size:,} bytes, not {entry_bytes(parts):,}")

    def load(self, stamp: Stamp, parts: Sequence[Bytes], num_threads: int, may_map: bool) -> bool:
        """Returns whether the parts are mapped. They get no byte before all are verified."""
        self.check_header(stamp, parts)
        hashing = self.start_hashing(num_threads)
        if hashing.result() != self._checksum:
            raise UnusableEntryError("its checksum is wrong")
        # Mapping costs next to nothing, but small pages would slow every step.
        if may_map and not lacks_huge_pages(hashing.data):
            for part, offset in _placed(parts):
                map_over(part, self.file, offset)
            return True
        hashing.close()
        blocks = [
            (part[start : start + _READ_BLOCK], offset + start)
            for part, offset in _placed(parts)
            for start in range(0, len(part), _READ_BLOCK)
        ]
        with ThreadPoolExecutor(num_threads) as pool:
            list(pool.map(lambda block: self._read(*block), blocks))
        return False

    def close(self) -> None:
        self._resources.close()

    def _read(self, block: Bytes, offset: int) -> None:
        while len(block):
            if not (count := os.preadv(self.file, [block.data], offset)):
                raise UnusableEntryError("it was cut short")
            block, offset = block[count:], offset + count


def write_entry(file: BinaryIO, stamp: Stamp, parts: Sequence[Bytes], num_threads: int) -> None:
    for part, offset in _placed(parts):
        file.seek(offset)
        file.write(part.data)
    file.flush()
    with (
        Path(file.name).open("rb") as written,
        closing(_Hashing(written.fileno(), num_threads)) as hashing,
    ):
        checksum = hashing.result()
    file.seek(0)
    file.write(_HEADER.pack(MAGIC, VERSION, *stamp, checksum))


def entry_bytes(parts: Sequence[Bytes]) -> int:
    return max(offset + len(part) for part, offset in _placed(parts))


def _placed(parts: Sequence[Bytes]) -> Iterator[tuple[Bytes, int]]:
    """Each part with its offset in the file."""
    end = _HEADER.size
    for part in parts:
        start = end + -end % _ALIGNMENT
        yield part, start
        end = start + len(part)


class _Hashing:
    """Computes a file's checksum in other threads."""

    def __init__(self, file: int, num_threads: int) -> None:
        if (size := os.fstat(file).st_size - _ALIGNMENT) <= 0:
            raise UnusableEntryError("it was cut short")
        pages = mmap.mmap(file, size, mmap.MAP_PRIVATE, mmap.PROT_READ, offset=_ALIGNMENT)
        if sys.platform == "linux":
            with suppress(OSError):  # What comes from the disk then goes into huge pages.
                pages.madvise(mmap.MADV_HUGEPAGE)
        self.data: Bytes = np.frombuffer(pages, np.uint8)
        blocks = [self.data[start:][:_HASHED_BLOCK] for start in range(0, size, _HASHED_BLOCK)]
        self._pool = ThreadPoolExecutor(num_threads)
        self._digests = [self._pool.submit(_block_digest, block) for block in blocks]

    def result(self) -> bytes:
        return xxh3_128_digest(b"".join(digest.result() for digest in self._digests))

    def close(self) -> None:
        """Also unmaps the file."""
        self._pool.shutdown(cancel_futures=True)
        self.data = np.zeros(0, np.uint8)


def _block_digest(block: Bytes) -> bytes:
    prefault(block)
    return xxh3_128_digest(block.data)
