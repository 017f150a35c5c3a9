"""One of several replicas: its engine's loop, its health, and its restarts."""

import contextlib
import dataclasses
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tokenmill.engine.interface import Engine
from tokenmill.engine.journal import Journal, replay
from tokenmill.engine.loop import EngineLoop, describe
from tokenmill.errors import EngineStoppedError
from tokenmill.executor.interface import WorkerProcesses
from tokenmill.messages.request import EngineOutput, EngineStats

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.5
"""Before a restart. It doubles with each further one."""
_LONGEST_PAUSE_SECONDS = 60.0
_PROVEN_SECONDS = 3600.0
"""A replica that has served this long has all its restarts again."""


class Life:
    """A replica's engine from one start until its death. It passes on its loop's news."""

    def __init__(
        self, index: int, engine: Engine, workers: WorkerProcesses, news: "queue.SimpleQueue[News]"
    ) -> None:
        self.index, self.workers, self._news = index, workers, news
        self.stats = engine.stats()
        self.began_at = time.monotonic()
        self.cause_of_death: str | None = None
        self.silent_since: float | None = None
        """When its workers were first seen to send no heartbeats."""
        self.is_doomed = False
        """Whether its workers are being killed."""
        self.load = 0
        """Its unfinished requests."""
        self.loop = EngineLoop(engine, self, "tokenmill-replica")

    def on_outputs(self, engine: Engine, outputs: list[EngineOutput]) -> None:
        self.stats = engine.stats()
        if outputs:
            self._news.put(News(self, outputs))

    def on_stop(self, error: BaseException | None) -> None:
        if error is None:
            return
        cause = f"replica {self.index} failed: {describe(error)}"
        is_expected = isinstance(error, EngineStoppedError)
        logger.error("Out of service: %s", cause, exc_info=None if is_expected else error)
        self.stats = dataclasses.replace(
            self.stats,
            num_running=0,
            num_waiting=0,
            num_free_blocks=0,
            num_blocks=0,
            num_replicas=0,
            num_state_slots=0,
            num_free_state_slots=0,
        )
        self.cause_of_death = cause
        self._news.put(News(self, None))


class News(NamedTuple):
    life: Life
    outputs: list[EngineOutput] | None
    """One step's. None, last of all, if it has died."""


StartEngine: TypeAlias = Callable[[WorkerProcesses], Engine]
"""From workers that have loaded the model."""


class Replica:
    """Starts a new `Life` when one ends, in a thread of its own."""

    def __init__(
        self,
        index: int,
        workers: WorkerProcesses,
        engine: Engine,
        start: StartEngine,
        max_restarts: int,
        news: queue.SimpleQueue[News],
        journal: Journal,
    ) -> None:
        self._journal = journal
        self.life = Life(index, engine, workers, news)
        self._past: tuple[EngineStats, ...] = ()
        self._start, self._max_restarts, self._news = start, max_restarts, news
        self._loading: WorkerProcesses | None = None
        self._is_closed = threading.Event()
        self._lock = threading.RLock()
        self.thread = threading.Thread(target=self._run, name="tokenmill-restarts", daemon=True)
        self.thread.start()

    def stats(self) -> list[EngineStats]:
        """Of each life, so that totals never fall."""
        with self._lock:
            return [*self._past, self.life.stats]

    def stop(self) -> None:
        """Ask the thread to end, which it does once no worker is left."""
        with self._lock:
            self._is_closed.set()
            self.life.loop.stop()
            loading = self._loading
        if loading:
            loading.kill("the engine is closed")

    def _run(self) -> None:
        num_tries = 0
        while True:
            self.life.loop.thread.join()
            if num_tries and time.monotonic() - self.life.began_at > _PROVEN_SECONDS:
                num_tries = 0
            while self.life.cause_of_death and num_tries < self._max_restarts:
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(num_tries, 16), _LONGEST_PAUSE_SECONDS)
                if self._is_closed.wait(pause):
                    return
                num_tries += 1
                if self._restart(f"try {num_tries} of {self._max_restarts}"):
                    break
            else:
                if not self._is_closed.is_set():
                    logger.error(
                        "Replica %d stays out of service: max_replica_restarts is %d",
                        self.life.index,
                        self._max_restarts,
                    )
                return

    def _restart(self, which_try: str) -> bool:
        index = self.life.index
        logger.warning("Restarting replica %d, %s", index, which_try)
        try:
            with contextlib.ExitStack() as on_failure:
                workers = self._loading = self.life.workers.respawn()
                on_failure.callback(workers.close)
                if self._is_closed.is_set():
                    return False
                workers.await_loading()
                engine = self._start(workers)
                with self._journal.lock, self._lock:
                    if self._is_closed.is_set():
                        return False
                    self._past += (dataclasses.replace(self.life.stats, num_replica_restarts=1),)
                    life = Life(index, engine, workers, self._news)
                    # This comes before any request. If it fails, so does the life.
                    life.loop.call(functools.partial(replay, self._journal.messages()))
                    self.life, self._loading = life, None
                on_failure.pop_all()
        except Exception as error:
            if not self._is_closed.is_set():
                logger.error("Replica %d did not restart: %s", index, describe(error))
            return False
        logger.info("Replica %d is back in service", index)
        return True
