"""Steps the engine in a thread of its own, and wakes the event loops that wait for it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

from tokenmill.engine.interface import Engine
from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.runtime.job import Job
from tokenmill.frontend.runtime.observation import Arrival
from tokenmill.frontend.runtime.router import Router

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 1.0

_Command: TypeAlias = tuple[Job, Arrival | None, bool]
"""A job, its arrival if it is new, and whether to abort it."""
_Output = TypeVar("_Output")


class _Reader:
    """The coroutine that waits for one job."""

    __slots__ = ("event", "has_news", "loop")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.event = asyncio.Event()
        self.has_news = False
        """A wake-up is on its way or unanswered, so no other is sent."""


class EngineThread:
    """The engine and the router belong to the thread. Others reach them through the inbox."""

    def __init__(self, engine: Engine, step_timeout: float) -> None:
        router = Router(engine)
        self._engine = engine
        self.observers = router.tracker.observers
        self.step_timeout = step_timeout
        self.stats = engine.stats()
        """As of the latest step."""
        self.failure: BaseException | None = None
        self._stopped = False
        self._busy_since: float | None = None
        """When the thread began its current step or command; None while it sleeps."""
        self._inbox: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        # The lock guards every job and reader, and is never held over a step. It is
        # reentrant because the garbage collector may close an abandoned stream at any point.
        self._lock = threading.RLock()
        self._readers: dict[Job, _Reader] = {}
        self._thread = threading.Thread(
            target=self._run, args=(router,), name="tokenmill-engine", daemon=True
        )
        self._thread.start()

    @property
    def stopped(self) -> bool:
        return self._stopped

    @property
    def stuck(self) -> bool:
        since = min(filter(None, [self._busy_since, self._engine.busy_since]), default=None)
        return since is not None and time.monotonic() - since > self.step_timeout

    def check(self) -> None:
        if self.failure is not None:
            raise EngineStoppedError(f"the engine failed: {self.failure!r}") from self.failure
        if self._stopped:
            raise EngineStoppedError("the engine was shut down")

    def submit(self, job: Job, arrival: Arrival, *, aborted: bool) -> None:
        """Start a job whose outputs the running loop will read. Pair it with `release`."""
        with self._lock:
            self.check()
            self._readers[job] = _Reader()
            self._inbox.put((job, arrival, aborted))

    async def next_output(self, job: Job, take: Callable[[], _Output]) -> _Output | None:
        """Wait for news of `job`, and call `take` while the job stands still.

        None means that it has finished. The engine need not wait while that is read.
        """
        reader = self._readers[job]
        await reader.event.wait()
        reader.event.clear()
        with self._lock:
            if job.finished:
                return None
            self.check()
            reader.has_news = False
            return take()

    def abort(self, job: Job) -> None:
        if not job.finished:
            self._inbox.put((job, None, True))

    def release(self, job: Job) -> None:
        """The reader has left; stop the job if it still runs."""
        with self._lock:
            del self._readers[job]
        self.abort(job)

    def stop(self) -> None:
        """Return once the engine's memory is free, or its step counts as stuck."""
        self._stopped = True
        self._inbox.put(None)
        if threading.current_thread() is self._thread:
            return
        while self._thread.is_alive() and not self.stuck:
            self._thread.join(0.1)
        self._wake_all()

    def _run(self, router: Router) -> None:
        try:
            while self._obey_inbox(router):
                self._busy_since = time.monotonic()
                self._step(router)
        except BaseException as error:
            self.failure = error
            _log.exception("The engine failed")
        finally:
            self._stopped = True
            router.tracker.end_all()
            router.tracker.report()
            self._wake_all()
            router.engine.close()

    def _obey_inbox(self, router: Router) -> bool:
        """Carry out commands, asleep between them, until a step is due. False means stop."""
        while not (self._inbox.empty() and router.engine.has_work):
            if not self._obey(router):
                return False
        return True

    def _obey(self, router: Router) -> bool:
        self._busy_since = None
        try:
            command = self._inbox.get(timeout=_SECONDS_BETWEEN_CHECKS)
        except queue.Empty:
            self._busy_since = time.monotonic()
            router.engine.check()
            self.stats = router.engine.stats()  # Replicas abort, and die, between steps.
            return True
        self._busy_since = time.monotonic()
        if command is None:
            return False
        job, arrival, aborted = command
        with self._lock:
            if arrival is not None:
                router.tracker.arrive(job, arrival)
                router.add(job)
            if aborted:
                router.abort(job)
            self._publish(router)
        if job.finished:
            self._wake([job])
        return True

    def _step(self, router: Router) -> None:
        outputs = router.engine.step()
        with self._lock:
            news = router.deliver(outputs)
            self._publish(router)
        self._wake(news)

    def _publish(self, router: Router) -> None:
        """Call it under the lock, so that no reader sees an end that the figures lack."""
        self.stats = router.engine.stats()
        router.tracker.report()

    def _wake_all(self) -> None:
        with self._lock:
            self._wake(list(self._readers))

    def _wake(self, jobs: Iterable[Job]) -> None:
        """One call per loop and step, however many jobs moved."""
        events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        with self._lock:
            for job in jobs:
                reader = self._readers.get(job)
                if reader is not None and not reader.has_news:
                    reader.has_news = True
                    events.setdefault(reader.loop, []).append(reader.event)
        for loop, batch in events.items():
            try:
                loop.call_soon_threadsafe(_set_all, batch)
            except RuntimeError:  # The loop was closed with its readers still waiting.
                with self._lock:
                    for job, reader in list(self._readers.items()):
                        if reader.loop is loop:
                            self.abort(job)


def _set_all(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()
