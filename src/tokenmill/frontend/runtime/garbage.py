"""When garbage is collected, and when a server hands freed memory back to the system."""

import ctypes
import gc
import os
import platform
import threading
from collections.abc import Iterator, Sized
from contextlib import contextmanager

_PROCESS = ctypes.CDLL(None)
_M_ARENA_MAX = -8
"""From glibc's malloc.h."""
_YOUNG_OBJECTS = 50_000
"""Python's 700 come and go several times in each step of a full batch, and nearly all are freed
without the collector."""
_SECONDS_BETWEEN_SWEEPS = 2.0
_REQUESTS_PER_SWEEP = 16
"""For so many unfinished requests, a full collection waits for one more sweep."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making many lasting objects at once, such as requests or logprobs. The collector would
    walk them again and again, for longer than it takes to make them."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def rare_collections(requests: Sized) -> Iterator[None]:
    """A collection pauses all streams, and a full one walks every waiting request to free nothing.

    So freeze the objects that exist now, and let many new ones pile up. A few of those can hold a
    large body, so a timer also sweeps them. Its full collections are rarer with more `requests`.
    """
    thresholds, has_ended = gc.get_threshold(), threading.Event()

    def sweep() -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_SWEEPS):
            due = thresholds[2] + len(requests) // _REQUESTS_PER_SWEEP
            gc.collect(2 if gc.get_count()[2] > due else 1)

    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 1)
    sweeper = threading.Thread(target=sweep, name="tokenmill-garbage", daemon=True)
    sweeper.start()
    try:
        yield
    finally:
        has_ended.set()
        sweeper.join()
        gc.set_threshold(*thresholds)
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
