"""Steps the engine in a thread of its own, and wakes the event loops that wait for it."""

import asyncio
import logging
import queue
import threading
from collections.abc import Container, Iterable
from typing import Literal

from tokenmill.engine.core import Engine
from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.generation import Generation
from tokenmill.frontend.outputs import RequestOutput
from tokenmill.frontend.router import Router

_log = logging.getLogger(__name__)


class _Reader:
    """The coroutine that waits for one request."""

    __slots__ = ("event", "has_news", "loop")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.event = asyncio.Event()
        self.has_news = False
        """A wake-up is on its way or unanswered, so no other is sent."""


class EngineThread:
    """The engine and the router belong to the thread. Others reach them through the inbox."""

    def __init__(self, engine: Engine) -> None:
        self.stats = engine.stats()
        """As of the latest step."""
        self.failure: BaseException | None = None
        self._stopped = False
        self._inbox: queue.SimpleQueue[tuple[Literal["add", "abort"], Generation] | None]
        self._inbox = queue.SimpleQueue()
        # The lock guards every generation and reader, and is never held over a step. It is
        # reentrant because the garbage collector may close an abandoned stream at any point.
        self._lock = threading.RLock()
        self._readers: dict[Generation, _Reader] = {}
        self._thread = threading.Thread(
            target=self._run, args=(Router(engine),), name="tokenmill-engine", daemon=True
        )
        self._thread.start()

    @property
    def stopped(self) -> bool:
        return self._stopped

    def check(self) -> None:
        if self.failure is not None:
            raise EngineStoppedError(f"the engine failed: {self.failure!r}") from self.failure
        if self._stopped:
            raise EngineStoppedError("the engine was shut down")

    def submit(self, generation: Generation) -> None:
        """Start a request whose outputs the running loop will read. Pair it with `release`."""
        with self._lock:
            self.check()
            self._readers[generation] = _Reader()
        self._inbox.put(("add", generation))

    async def next_output(self, generation: Generation) -> RequestOutput:
        reader = self._readers[generation]
        await reader.event.wait()
        reader.event.clear()
        with self._lock:
            if not generation.finished:
                self.check()
            reader.has_news = False
            return generation.take()

    def release(self, generation: Generation) -> None:
        """The reader has left; stop the request if it still runs."""
        with self._lock:
            del self._readers[generation]
        if not generation.finished:
            self._inbox.put(("abort", generation))

    def abort(self, request_ids: Container[str]) -> None:
        with self._lock:
            generations = list(self._readers)
        for generation in generations:
            if generation.request.request_id in request_ids:
                self._inbox.put(("abort", generation))

    def stop(self) -> None:
        """Return once the current step has ended and the engine's memory is free."""
        self._stopped = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, router: Router) -> None:
        try:
            while self._obey_inbox(router):
                self._step(router)
        except BaseException as error:
            self.failure = error
            _log.exception("The engine failed")
        finally:
            with self._lock:
                self._stopped = True
                self._wake(list(self._readers))
            router.engine.close()

    def _obey_inbox(self, router: Router) -> bool:
        """Carry out commands, asleep between them, until a step is due. False means stop."""
        while not (self._inbox.empty() and router.engine.has_work):
            if not self._obey(self._inbox.get(), router):
                return False
        return True

    def _obey(self, command: tuple[str, Generation] | None, router: Router) -> bool:
        if command is None:
            return False
        action, generation = command
        with self._lock:
            if action == "add":
                router.add(generation)
            else:
                router.abort(generation)
            self.stats = router.engine.stats()
            if generation.finished:
                self._wake([generation])
        return True

    def _step(self, router: Router) -> None:
        outputs = router.engine.step()
        with self._lock:
            news = router.deliver(outputs)
            self.stats = router.engine.stats()
            events = self._claim_wake_ups(news)
        self._send(events)

    def _wake(self, generations: Iterable[Generation]) -> None:
        self._send(self._claim_wake_ups(generations))

    def _claim_wake_ups(
        self, generations: Iterable[Generation]
    ) -> dict[asyncio.AbstractEventLoop, list[asyncio.Event]]:
        events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        for generation in generations:
            reader = self._readers.get(generation)
            if reader is not None and not reader.has_news:
                reader.has_news = True
                events.setdefault(reader.loop, []).append(reader.event)
        return events

    def _send(self, events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]]) -> None:
        """One call per loop and step, however many requests moved."""
        for loop, batch in events.items():
            try:
                loop.call_soon_threadsafe(_set_all, batch)
            except RuntimeError:  # The loop was closed with its readers still waiting.
                with self._lock:
                    for generation, reader in list(self._readers.items()):
                        if reader.loop is loop:
                            self._inbox.put(("abort", generation))


def _set_all(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()
