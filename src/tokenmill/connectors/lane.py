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

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0


@dataclass(eq=False)
class Job:
    transfer: Transfer
    work: Callable[["Job"], None]
    """Runs on the lane's thread."""
    num_moved: int = 0
    over: bool = False
    """Once set, nothing more is moved, counted or reported for it."""


class Lane:
    """No transfer waits for a store that is known to fail: the thread alone tries it again.

    The thread is a daemon, since a call on a dead network file system may never return. Every
    method but the constructor needs the lock of `changed`.
    """

    def __init__(
        self,
        activity: str,
        store: Store,
        timeout: float,
        changed: threading.Condition,
        on_end: Callable[[Job], None],
    ) -> None:
        self._activity, self._store, self._timeout = activity, store, timeout
        self._changed, self._on_end = changed, on_end
        self.jobs: deque[Job] = deque()
        """Those that have not ended. The first is under way."""
        self.is_up = True
        self._deadline: float | None = None
        """For the store's next progress. None while the thread waits for something else."""
        self._pause = 0.0
        """Before the next check. 0 until a failure, and again after a transfer without one."""
        self._closed = False
        threading.Thread(target=self._serve, name=f"tokenmill-{activity}", daemon=True).start()

    def submit(self, job: Job) -> None:
        self.jobs.append(job)
        self._changed.notify_all()

    def advance(self, job: Job, ready: Callable[[], bool] = lambda: True) -> bool:
        """For `Job.work`: note progress, wait until `ready`, and say whether to go on."""
        self._deadline = None
        self._changed.wait_for(lambda: job.over or ready())
        self._deadline = time.monotonic() + self._timeout
        return not job.over

    def watch(self) -> float:
        """Give up on a store that hangs. Returns the seconds after which to watch again."""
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
        job.over = True
        self._on_end(job)
        self._changed.notify_all()

    def _fail(self, cause: str) -> None:
        if not self._pause and not self._closed:
            logger.warning(
                "KV connector: %s failed (%s: %s). Prompts are computed until it works again",
                self._activity,
                self._store.name,
                cause,
            )
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.is_up = False
        self.end_all()

    def _serve(self) -> None:
        while not self._closed:
            try:
                if self.is_up:
                    self._run_next()
                else:
                    self._recover()
            except Exception as error:  # whatever a store raises means computing instead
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
            if job.over:
                return
            self._end_first()
            if self._pause:
                self._pause = 0
                logger.info("KV connector: %s works again (%s)", self._activity, self._store.name)

    def _recover(self) -> None:
        with self._changed:
            if self._changed.wait_for(lambda: self._closed, self._pause):
                return
        self._store.check()
        with self._changed:
            self.is_up = True
