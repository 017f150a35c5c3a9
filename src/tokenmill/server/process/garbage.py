"""When a long-running server collects garbage, and hands freed memory back to the system."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator, Sized
from contextlib import contextmanager

_PROCESS = ctypes.CDLL(None)
_M_ARENA_MAX = -8
"""From glibc's malloc.h."""
_YOUNG_OBJECTS = 10_000
"""More than come and go with each step of a full batch. Python's 700 would have those collected,
and moved up a generation, several times a step."""
_ROUNDS_PER_MIDDLE = 1
_REQUESTS_PER_ROUND = 64
"""A round of the middle generation comes after 30,000 new objects, and a request has about 300."""


@contextmanager
def rare_full_collections(requests: Sized) -> Iterator[None]:
    """A full collection walks every waiting request, pauses all streams, and frees nothing.

    So freeze the objects that exist now, and run one only when new objects outnumber those of
    `requests`. Garbage then stays in proportion to the load.
    """
    young, middle, old = gc.get_threshold()

    def adjust(*_: object) -> None:
        rounds = old + len(requests) // _REQUESTS_PER_ROUND
        gc.set_threshold(_YOUNG_OBJECTS, _ROUNDS_PER_MIDDLE, rounds)

    gc.freeze()
    adjust()
    gc.callbacks.append(adjust)  # A timer would not get its turn during a burst.
    try:
        yield
    finally:
        gc.callbacks.remove(adjust)
        gc.set_threshold(young, middle, old)
        gc.unfreeze()


def share_one_heap() -> None:
    """Call it before threads start. glibc would give each a heap of its own, whose free memory no
    other can use and `return_free_pages` cannot fully return. Compiled grammars and their copies
    pass through many threads, and would leave holes in all those heaps.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        _PROCESS.mallopt(_M_ARENA_MAX, 1)


def return_free_pages() -> None:
    """glibc keeps the most that each thread ever used, so resident memory would only ever climb.

    It releases the GIL. Other C libraries have no such call, and are left alone.
    """
    if trim := getattr(_PROCESS, "malloc_trim", None):
        trim(ctypes.c_size_t(0))
