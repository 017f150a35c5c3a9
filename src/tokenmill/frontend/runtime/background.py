"""Runs jobs on an `EngineLoop`, and wakes the event loops that wait for them."""

import asyncio
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

from tokenmill.engine.interface import Engine
from tokenmill.engine.loop import EngineLoop, describe
from tokenmill.errors import EngineStoppedError
from tokenmill.executor.children import check_not_forked
from tokenmill.frontend.runtime.job import Job
from tokenmill.frontend.runtime.observation import Arrival
from tokenmill.frontend.runtime.router import Router
from tokenmill.messages.control import Control
from tokenmill.messages.request import EngineOutput

_log = logging.getLogger(__name__)

_Output = TypeVar("_Output")

_POLL_SECONDS = 0.005


class _Reader:
    """The coroutine that waits for one job."""

    __slots__ = ("has_news", "is_woken", "loop", "waiter")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.has_news = False
        """A wake-up is on its way or unanswered, so no other is sent."""
        self.is_woken = False
        """It has arrived. Only then is news taken, or one stream could keep the loop to itself."""
        self.waiter: asyncio.Future[None] | None = None


class BackgroundEngine:
    """The router belongs to the loop's thread, like the engine."""

    def __init__(self, engine: Engine, step_timeout: float) -> None:
        self._router = Router(engine)
        self.observers = self._router.tracker.observers
        self.step_timeout = step_timeout
        self.stats = engine.stats()
        """As of the latest step."""
        self.failure: BaseException | None = None
        self._stopped = False
        self._owner = os.getpid()
        # The lock guards every job and reader, and is never held over a step. It is
        # reentrant because the garbage collector may close an abandoned stream at any point.
        self._lock = threading.RLock()
        self._readers: dict[Job, _Reader] = {}
        self._loop = EngineLoop(engine, self, "tokenmill-engine")

    @property
    def stopped(self) -> bool:
        return self._stopped or os.getpid() != self._owner

    @property
    def stuck(self) -> bool:
        since = self._loop.busy_since
        return since is not None and time.monotonic() - since > self.step_timeout

    def check(self) -> None:
        check_not_forked(self._owner, "an AsyncLLM")
        if self.failure is not None:
            raise EngineStoppedError(
                f"the engine failed: {describe(self.failure)}"
            ) from self.failure
        if self._stopped:
            raise EngineStoppedError("the engine was shut down")

    def submit(self, job: Job, arrival: Arrival, *, aborted: bool) -> None:
        """Start a job whose outputs the running loop will read. Pair it with `release`."""
        with self._lock:
            self.check()
            self._readers[job] = _Reader()
            self._loop.call(lambda _: self._change(job, arrival, aborted))

    async def next_output(self, job: Job, take: Callable[[], _Output]) -> _Output | None:
        """Wait for news of `job`, and call `take` while the job stands still.

        None means that it has finished. The engine need not wait while that is read.
        """
        reader = self._readers[job]
        if not reader.is_woken:  # An `asyncio.Event` would take twice as long, for every token.
            reader.waiter = waiter = reader.loop.create_future()
            await waiter
        reader.is_woken = False
        with self._lock:
            if job.finished:
                return None
            if self._stopped:
                self.check()
            reader.has_news = False
            return take()

    def abort(self, job: Job) -> None:
        if not job.finished:
            self._loop.call(lambda _: self._change(job, None, True))

    def release(self, job: Job) -> None:
        """The reader has left; stop the job if it still runs."""
        with self._lock:
            del self._readers[job]
        self.abort(job)

    async def control(self, message: Control) -> None:
        with self._naming_the_cause():
            await asyncio.wrap_future(self._loop.control(message))

    def control_and_wait(self, message: Control) -> None:
        with self._naming_the_cause():
            self._loop.control(message).result()

    def end_jobs(self, mode: Literal["abort", "wait"]) -> None:
        """Block until every job that has been submitted so far has finished."""
        with self._lock:
            jobs = list(self._readers)
        for job in jobs if mode == "abort" else ():
            self.abort(job)
        while jobs := [job for job in jobs if not job.finished]:
            self.check()
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except EngineStoppedError:
            self.check()
            raise

    def notice_work(self) -> None:
        """For an engine that comes to have work by itself. Any thread may call it."""
        self._loop.wake()

    def post(self, message: Control) -> None:
        """`control`, without waiting. It does nothing once the engine has stopped."""
        self._loop.call(lambda engine: engine.control(message))

    def stop(self) -> None:
        """Return once the engine's memory is free, or its step counts as stuck."""
        if os.getpid() != self._owner:  # The lock may have been held at the fork.
            return
        self._stopped = True
        self._loop.stop()
        if threading.current_thread() is self._loop.thread:
            return
        while self._loop.thread.is_alive() and not self.stuck:
            self._loop.thread.join(0.1)
        self._wake_all()

    def on_outputs(self, engine: Engine, outputs: list[EngineOutput]) -> None:
        with self._lock:
            news = self._router.deliver(outputs)
            self._publish()
        self._wake(news)

    def on_stop(self, error: BaseException | None) -> None:
        if error is not None:
            self.failure = error
            _log.error("The engine failed", exc_info=error)
        self._stopped = True
        self._router.tracker.end_all()
        self._router.tracker.report()
        self.observers.clear()  # One may refer to the `AsyncLLM`, whose finalizer refers to this.
        self._wake_all()

    def _change(self, job: Job, arrival: Arrival | None, aborted: bool) -> None:
        """Start the job if it comes with its arrival, and abort it if told to."""
        with self._lock:
            if arrival is not None:
                self._router.tracker.arrive(job, arrival)
                self._router.add(job)
            if aborted:
                self._router.abort(job)
            if job.finished:  # Else the loop publishes, right after this call.
                self._publish()
                self._wake([job])

    def _publish(self) -> None:
        """Call it under the lock, so that no reader sees an end that the figures lack."""
        self.stats = self._router.engine.stats()
        self._router.tracker.report()

    def _wake_all(self) -> None:
        with self._lock:
            self._wake(list(self._readers))

    def _wake(self, jobs: Iterable[Job]) -> None:
        """One call per loop and step, however many jobs moved."""
        by_loop = defaultdict[asyncio.AbstractEventLoop, list[_Reader]](list)
        with self._lock:
            for job in jobs:
                reader = self._readers.get(job)
                if reader is not None and not reader.has_news:
                    reader.has_news = True
                    by_loop[reader.loop].append(reader)
        for loop, readers in by_loop.items():
            try:
                loop.call_soon_threadsafe(_wake_readers, readers)
            except RuntimeError:  # The loop was closed with its readers still waiting.
                with self._lock:
                    for job, reader in list(self._readers.items()):
                        if reader.loop is loop:
                            self.abort(job)


def _wake_readers(readers: Iterable[_Reader]) -> None:
    for reader in readers:
        reader.is_woken = True
        waiter, reader.waiter = reader.waiter, None
        if waiter is not None and not waiter.cancelled():
            waiter.set_result(None)
