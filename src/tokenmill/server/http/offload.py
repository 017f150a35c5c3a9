"""Moves the work on a large request or reply off the event loop, where it would pause streams."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

_MANY_BYTES = 2**14
_HUGE_BYTES = 2**20
_MANY_TOKENS = 128

body_bytes = contextvars.ContextVar("body_bytes", default=0)
"""The size of the current request's body."""

_thread = ThreadPoolExecutor(1, "tokenmill-offload")
"""The work holds the GIL, so a second thread would only take more time from the streams."""


class _PacedThread:
    """Rests for as long as it has worked.

    Single calls on a huge body hold the GIL for many milliseconds. Back to back, they would make
    the engine and the event loop wait that long each of the many times that they need it.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tokenmill-offload-huge")
        self._rested_at = 0.0

    def run(self, work: Callable[[], _T]) -> asyncio.Future[_T]:
        def paced() -> _T:
            time.sleep(max(self._rested_at - time.monotonic(), 0))
            started = time.monotonic()
            try:
                return work()
            finally:
                self._rested_at = 2 * time.monotonic() - started

        return _offload(paced, self._thread)


_huge_bodies = _PacedThread()


async def offload_if_large_body(work: Callable[[], _T]) -> _T:
    if body_bytes.get() > _HUGE_BYTES:
        return await _huge_bodies.run(work)
    return await _offload(work) if body_bytes.get() > _MANY_BYTES else work()


async def offload_if_many_tokens(count: int, work: Callable[[], _T]) -> _T:
    """`count` is the number of tokens that `work` describes one by one, as with logprobs."""
    return await _offload(work) if count > _MANY_TOKENS else work()


def _offload(work: Callable[[], _T], thread: ThreadPoolExecutor = _thread) -> asyncio.Future[_T]:
    return asyncio.wrap_future(thread.submit(contextvars.copy_context().run, work))
