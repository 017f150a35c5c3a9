"""The threads that prepare requests: they render templates, tokenize and compile grammars."""

import contextvars
import enum
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from tokenmill.frontend.cancellation import cancellation_check
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.frontend.types.sampling_params import SamplingParams

_T = TypeVar("_T")

_SHORT_CHARS = 2**14
_LONG_CHARS = 2**20
_CHARS_PER_ITEM = 16
"""What an item of a list or a mapping counts for, beside its own text."""


class Lane(enum.IntEnum):
    """Work waits only for other work in its own lane."""

    SHORT = enum.auto()
    MEDIUM = enum.auto()
    LONG = enum.auto()
    IMAGES = enum.auto()
    """Decodes and resizes one image at a time."""


LANE_THREADS = {Lane.SHORT: 4, Lane.MEDIUM: 4, Lane.LONG: 1, Lane.IMAGES: 2}
"""These bound the memory of all preparation, since work that waits takes none."""


def lane_for(prompt: object) -> Lane:
    """For one prompt of any form, or a list of them."""
    return _lane(_size(prompt), isinstance(prompt, ChatPrompt) and bool(prompt.tools))


def lane_for_params(params: SamplingParams) -> Lane:
    """A request takes the longer of its two lanes."""
    lists = params.logit_bias, params.allowed_token_ids, params.stop_token_ids
    size = _size(params.bad_words) + sum(len(token_ids or ()) for token_ids in lists)
    return _lane(size, params.structured_outputs is not None)


def lane_for_audio(audio: object) -> Lane:
    """Never short, since even a small file can take long to decode."""
    return _lane(len(audio) if isinstance(audio, bytes) else 0, is_slow=True)


def _lane(size: int, is_slow: bool) -> Lane:
    """`is_slow`: even a small input can take long, as a grammar can."""
    if size > _LONG_CHARS:
        return Lane.LONG
    return Lane.MEDIUM if size > _SHORT_CHARS or is_slow else Lane.SHORT


def _size(value: object) -> int:
    """Roughly in characters. It runs on the event loop, so it reads no further than it must."""
    size, pending = 0, [value]
    while pending and size <= _LONG_CHARS:
        match item := pending.pop():
            case str() | [int(), *_]:
                size += len(item)
            case ChatPrompt():
                pending += [value for value in vars(item).values() if value is not None]
            case Mapping():
                size += _CHARS_PER_ITEM * len(item)
                pending += [*item, *item.values()]
            case list() | tuple():
                size += _CHARS_PER_ITEM * len(item)
                pending += item
    return size


class PreparationThreads:
    """For use from any asyncio loop."""

    def __init__(self, check_engine: Callable[[], None]) -> None:
        """`check_engine` raises once the engine has stopped, which ends all work here too."""
        self.num_waiting = 0
        """Sequences that are being prepared, or wait for that."""
        self._check_engine = check_engine
        self._lock = threading.Lock()
        self._lanes = {
            lane: ThreadPoolExecutor(count, f"tokenmill-prepare-{lane.name.lower()}")
            for lane, count in LANE_THREADS.items()
        }

    @contextmanager
    def waiting(self, count: int) -> Iterator[None]:
        with self._lock:
            self.num_waiting += count
        try:
            yield
        finally:
            with self._lock:
                self.num_waiting -= count

    async def run(self, lane: Lane, work: Callable[[], _T]) -> _T:
        """If the caller is cancelled, `work` never starts, or ends at a `check_cancelled`."""
        # The pool keeps its task for a moment after the result is out, but must not keep the data.
        pending, has_left = [work], False

        def check() -> None:
            self._check_engine()
            if has_left:
                raise CancelledError

        def checked_work() -> _T:
            check()
            cancellation_check.set(check)
            return pending.pop()()

        import asyncio  # `LLM` imports this module too, and starts sooner without it.

        self._check_engine()
        context = contextvars.copy_context()
        try:
            return await asyncio.wrap_future(self._lanes[lane].submit(context.run, checked_work))
        finally:
            has_left = True
