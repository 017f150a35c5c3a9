"""Zeroed memory that costs nothing until it is touched, and returns to the system when dropped."""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu._native import ROW_ALIGNMENT
from tokenmill.backends.cpu.numa import interleave
from tokenmill.errors import ConfigError

_HUGE_PAGE = 2 << 20
_ARENA_CHUNK = 256 << 20
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def padded(width: int) -> int:
    return width + -width % ROW_ALIGNMENT


def reserve(size: int, *, huge_pages: bool = False) -> NDArray[np.uint8]:
    """Huge pages suit memory that is filled at once; they would bloat a sparsely used cache."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot reserve {size / 2**30:.1f} GiB of memory: {error}") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.__array_interface__["data"][0] % _HUGE_PAGE
    return memory[start : start + size]


def discard(memory: NDArray[np.generic]) -> None:
    """Return the pages of memory from `reserve` to the system. Its addresses stay valid."""
    if memory.nbytes and _libc.madvise(memory.ctypes.data, memory.nbytes, mmap.MADV_DONTNEED):
        raise ConfigError(f"cannot give memory back: {os.strerror(ctypes.get_errno())}")


def map_over(memory: NDArray[np.uint8], file: int, offset: int) -> None:
    """Put a file's pages at the addresses of memory from `reserve`.

    The mapping is private: a write copies its page, and never reaches the file.
    """
    address, access = memory.ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_FIXED
    if _libc.mmap(address, memory.nbytes, access, flags, file, offset) != address:
        raise ConfigError(f"cannot map the cached weights: {os.strerror(ctypes.get_errno())}")
    if sys.platform == "linux":
        _libc.madvise(address, memory.nbytes, mmap.MADV_HUGEPAGE)


def prefault(memory: NDArray[np.uint8]) -> None:
    """Bring in a mapped file's pages. One that cannot be read is an `OSError`, not a SIGBUS."""
    place = memory.ctypes.data, memory.nbytes
    failed = sys.platform == "linux" and _libc.madvise(*place, _MADV_POPULATE_READ)
    if failed and ctypes.get_errno() in (errno.EFAULT, errno.EIO):  # EINVAL before Linux 5.14
        raise OSError(errno.EIO, os.strerror(errno.EIO))


def lacks_huge_pages(mapped: NDArray[np.uint8]) -> bool:
    """Whether a file's mapping has mostly small pages, where `reserve` would give huge ones."""
    try:
        setting = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        mappings = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return False
    own = mappings.partition(b"\n%08x-" % mapped.ctypes.data)[2].partition(b"VmFlags")[0]
    huge = 1024 * sum(map(int, re.findall(rb"PmdMapped: *(\d+) kB", own)))
    return "[never]" not in setting and huge < 0.75 * mapped.nbytes


class Arena:
    """Hands out adjacent pieces, so that matrices smaller than a huge page still lie in one."""

    def __init__(self, nodes: Collection[int] = ()) -> None:
        self.nodes = nodes
        """The NUMA nodes over which its pages are interleaved, if any."""
        self.segments: list[NDArray[np.uint8]] = []
        """All that it has handed out. Each starts at a huge page."""
        self._chunk: NDArray[np.uint8] = np.zeros(0, np.uint8)

    @property
    def used(self) -> int:
        return sum(map(len, self.segments))

    def allocate(self, size: int) -> NDArray[np.uint8]:
        size += -size % 64
        if not self.segments or len(self.segments[-1]) + size > len(self._chunk):
            self._chunk = reserve(max(size, _ARENA_CHUNK), huge_pages=True)
            if self.nodes and not interleave(self._chunk, self.nodes):
                self.nodes = ()
            self.segments.append(self._chunk[:0])
        start = len(self.segments[-1])
        self.segments[-1] = self._chunk[: start + size]
        return self.segments[-1][start:]

    def holds(self, memory: NDArray[np.generic]) -> bool:
        return any(np.may_share_memory(segment, memory) for segment in self.segments)
