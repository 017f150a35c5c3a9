"""Moves the work on a large request or reply off the event loop, where it would pause streams."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

_MANY_BYTES = 2**14
_MANY_TOKENS = 128

body_bytes = contextvars.ContextVar("body_bytes", default=0)
"""The size of the current request's body."""

_thread = ThreadPoolExecutor(1, "tokenmill-offload")
"""The work holds the GIL, so a second thread would only take more time from the streams."""


async def offload_if_large_body(work: Callable[[], _T]) -> _T:
    return await _offload(work) if body_bytes.get() > _MANY_BYTES else work()


async def offload_if_many_tokens(count: int, work: Callable[[], _T]) -> _T:
    """`count` is the number of tokens that `work` describes one by one, as with logprobs."""
    return await _offload(work) if count > _MANY_TOKENS else work()


def _offload(work: Callable[[], _T]) -> asyncio.Future[_T]:
    return asyncio.wrap_future(_thread.submit(contextvars.copy_context().run, work))
