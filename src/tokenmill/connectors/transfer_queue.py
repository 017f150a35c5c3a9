"""A queue of transfers in one direction, with the thread that serves it and its back-off."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.connectors.store import Store
from tokenmill.messages.transfer import Transfer

logger = logging.getLogger(__name__)

_MIN_BACKOFF, _MAX_BACKOFF = 0.1, 10.0


@dataclass(eq=False)
class Job:
    transfer: Transfer
    work: Callable[["Job"], None]
    """Runs on the queue's thread."""
    num_moved: int = 0
    is_done: bool = False
    """Once set, nothing more is moved, counted or reported for it."""


class TransferQueue:
    """While the store is down, transfers fail at once, and the thread probes it with back-off.

    The thread is a daemon, since a call on a dead network file system may never return. Every
    method but the constructor needs the lock of `changed`.
    """

    def __init__(
        self,
        activity: str,
        store: Store,
        timeout: float,
        changed: threading.Condition,
        on_done: Callable[[Job], None],
    ) -> None:
        self._activity, self._store, self._timeout = activity, store, timeout
        self._changed, self._on_done = changed, on_done
        self.jobs: deque[Job] = deque()
        """The unfinished jobs. The first is running."""
        self.is_up = True
        self._deadline: float | None = None
        """When the store times out. None while the thread is not waiting for the store."""
        self._backoff = 0.0
        """Seconds between probes of a failed store. A successful transfer resets it to 0."""
        self._closed = False
        threading.Thread(target=self._serve, name=f"tokenmill-{activity}", daemon=True).start()

    def submit(self, job: Job) -> None:
        self.jobs.append(job)
        self._changed.notify_all()

    def advance(self, job: Job, ready: Callable[[], bool] = lambda: True) -> bool:
        """For `Job.work`: note progress, wait until `ready`, and say whether to go on."""
        self._deadline = None
        self._changed.wait_for(lambda: job.is_done or ready())
        self._deadline = time.monotonic() + self._timeout
        return not job.is_done

    def check_timeout(self) -> float:
        """Fails the jobs if the store hangs. Returns the seconds until the next check is due."""
        if self._deadline is None or not self.is_up:
            return self._timeout
        left = self._deadline - time.monotonic()
        if left <= 0:
            self._fail(f"no answer for {self._timeout:g} s")
        return max(left, 0)

    def end_all(self) -> None:
        while self.jobs:
            self._end_first()

    def close(self) -> None:
        self._closed = True
        self.end_all()
        self._changed.notify_all()

    def _end_first(self) -> None:
        job = self.jobs.popleft()
        job.is_done = True
        self._on_done(job)
        self._changed.notify_all()

    def _fail(self, cause: str) -> None:
        if not self._backoff and not self._closed:
            logger.warning(
                "KV connector: %s failed (%s: %s). Prompts are computed until it works again",
                self._activity,
                self._store.name,
                cause,
            )
        self._backoff = min(max(2 * self._backoff, _MIN_BACKOFF), _MAX_BACKOFF)
        self.is_up = False
        self.end_all()

    def _serve(self) -> None:
        while not self._closed:
            try:
                if self.is_up:
                    self._run_next()
                else:
                    self._recover()
            except Exception as error:  # Whatever a store raises, the blocks are recomputed.
                with self._changed:
                    self._deadline = None
                    self._fail(str(error) or type(error).__name__)

    def _run_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.jobs or self._closed)
            if self._closed:
                return
            job = self.jobs[0]
            self.advance(job)
        job.work(job)
        with self._changed:
            self._deadline = None
            if job.is_done:
                return
            self._end_first()
            if self._backoff:
                self._backoff = 0
                logger.info("KV connector: %s works again (%s)", self._activity, self._store.name)

    def _recover(self) -> None:
        with self._changed:
            if self._changed.wait_for(lambda: self._closed, self._backoff):
                return
        self._store.check()
        with self._changed:
            self.is_up = True
