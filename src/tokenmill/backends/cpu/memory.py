"""Zeroed memory that costs nothing until it is touched, and returns to the system when dropped."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu._native import ROW_ALIGNMENT
from tokenmill.errors import ConfigError

_HUGE_PAGE = 2 << 20
_ARENA_CHUNK = 256 << 20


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


class Arena:
    """Hands out adjacent pieces, so that matrices smaller than a huge page still lie in one."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self.used = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        size += -size % 64
        if size > len(self._rest):
            self._rest = reserve(max(size, _ARENA_CHUNK), huge_pages=True)
        piece, self._rest = self._rest[:size], self._rest[size:]
        self.used += size
        return piece
