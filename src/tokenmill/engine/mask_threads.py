"""Runs grammar work off the engine's thread, and decides how much of it a step waits for.

Quick jobs run between two steps, so that their sequences miss none. The rest run beside the steps.
A thread lasts only while it has work, so an engine can be forked or dropped at any idle moment.
"""

import contextlib
import heapq
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from tokenmill.config.machine import Machine

_SHARE_OF_STEP = 0.25
"""The next step waits for jobs that together are expected to take this much of the last one."""
_LEAST_SECONDS = 0.002
_GRACE_SECONDS = 0.02
"""How much longer it waits for a job that is slower than expected."""
_IDLE_SECONDS = 0.005
"""An engine with nothing else to do waits no longer, since a new request may have come."""
_PATIENCE = 16
"""A slow job lets quicker ones go first for this many times its own length."""
_CORES_PER_THREAD = 4


class Job(Protocol):
    seconds: float
    """The processor time that it is expected to take."""

    def run(self) -> None:
        """It never raises."""


_Job = TypeVar("_Job", bound=Job)


class MaskThreads(Generic[_Job]):
    def __init__(self) -> None:
        self._done: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._num_uncollected = 0
        self._awaited: list[tuple[threading.Thread, deque[_Job], float]] = []
        """Each thread of quick jobs, with those that it has yet to begin, and its deadline."""
        self._lock = threading.Lock()
        self._slow: list[tuple[float, int, _Job]] = []
        self._order = itertools.count()
        self._spare_threads = max(1, Machine().num_threads() // _CORES_PER_THREAD)

    def start(self, jobs: Sequence[_Job], step_seconds: float) -> None:
        self._num_uncollected += len(jobs)
        allowance = max(_LEAST_SECONDS, _SHARE_OF_STEP * step_seconds)
        jobs = sorted(jobs, key=lambda job: job.seconds)
        totals = itertools.accumulate(job.seconds for job in jobs)
        count = sum(total <= allowance for total in totals)
        self._defer(jobs[count:])
        if quick := deque(jobs[:count]):
            thread = self._spawn(_drain(quick))
            self._awaited.append((thread, quick, time.monotonic() + allowance + _GRACE_SECONDS))

    def collect(self, *, is_idle: bool) -> list[_Job]:
        """The jobs that have ended, once the quick ones have or their time is up."""
        if not self._num_uncollected:
            return []
        while self._awaited:
            thread, unbegun, deadline = self._awaited.pop()
            thread.join(deadline - time.monotonic())
            self._defer(_drain(unbegun))
        done: list[_Job] = []
        with contextlib.suppress(queue.Empty):
            while True:
                done.append(self._done.get(is_idle and not done, _IDLE_SECONDS))
        self._num_uncollected -= len(done)
        return done

    def _defer(self, jobs: Iterable[_Job]) -> None:
        for job in jobs:
            due = time.monotonic() + _PATIENCE * job.seconds
            with self._lock:
                heapq.heappush(self._slow, (due, next(self._order), job))
                if self._spare_threads:
                    self._spare_threads -= 1
                    self._spawn(self._slow_jobs())

    def _slow_jobs(self) -> Iterator[_Job]:
        while True:
            with self._lock:
                if not self._slow:
                    self._spare_threads += 1
                    return
                _, _, job = heapq.heappop(self._slow)
            yield job

    def _spawn(self, jobs: Iterator[_Job]) -> threading.Thread:
        def work() -> None:
            for job in jobs:
                started = time.thread_time()
                job.run()
                job.seconds = max(time.thread_time() - started, job.seconds / 2)
                self._done.put(job)

        # No daemon: the interpreter must not end while a thread is in native code.
        thread = threading.Thread(target=work, name="tokenmill-masks", daemon=False)
        thread.start()
        return thread


def _drain(jobs: deque[_Job]) -> Iterator[_Job]:
    """Two threads may drain one queue, and each job goes to one of them."""
    with contextlib.suppress(IndexError):
        while True:
            yield jobs.popleft()
