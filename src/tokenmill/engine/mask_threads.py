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
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from tokenmill.config.machine import Machine

_SHARE_OF_STEP = 0.25
"""The next step waits for jobs that together are expected to take this much of the last one."""
_LEAST_SECONDS = 0.002
"""A job up to this long never queues behind a slow one."""
_GRACE_SECONDS = 0.02
"""How much longer it waits for a job that is slower than expected."""
_URGENT_GRACE_SECONDS = 0.1
"""The same for an urgent job, since missing it throws away work."""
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


def affordable(jobs: Iterable[_Job], seconds: float) -> list[_Job]:
    """The quickest, as far as they are expected to fit into this time together."""
    jobs, most = sorted(jobs, key=lambda job: job.seconds), max(_LEAST_SECONDS, seconds)
    totals = itertools.accumulate(job.seconds for job in jobs)
    return jobs[: sum(total <= most for total in totals)]


@dataclass(eq=False)
class _Lane(Generic[_Job]):
    """Jobs that are expected to be quick. Several threads may take from it, each job once."""

    jobs: deque[_Job]
    took_at: float = field(default_factory=time.monotonic)

    def take(self) -> Iterator[_Job]:
        with contextlib.suppress(IndexError):
            while True:
                job, self.took_at = self.jobs.popleft(), time.monotonic()
                yield job


class MaskThreads(Generic[_Job]):
    def __init__(self) -> None:
        self._done: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._num_uncollected = 0
        self._threads: list[threading.Thread] = []
        self._lanes: list[_Lane[_Job]] = []
        self._awaited: list[tuple[threading.Thread, float]] = []
        """Each with its deadline."""
        self._lock = threading.Lock()
        self._slow: list[tuple[float, int, _Job]] = []
        self._order = itertools.count()
        self._spare_threads = max(1, Machine().num_threads() // _CORES_PER_THREAD)

    def start(self, jobs: Sequence[_Job], step_seconds: float, urgent: Sequence[_Job] = ()) -> None:
        """A step that is under way needs the `urgent` jobs, so they are all awaited."""
        self._num_uncollected += len(jobs) + len(urgent)
        if urgent:
            deadline = time.monotonic() + sum(job.seconds for job in urgent) + _URGENT_GRACE_SECONDS
            self._awaited.append((self._open_lane(urgent), deadline))
        allowance = max(_LEAST_SECONDS, _SHARE_OF_STEP * step_seconds)
        jobs = sorted(jobs, key=lambda job: job.seconds)
        num_awaited = len(affordable(jobs, allowance))
        num_quick = max(num_awaited, sum(job.seconds <= _LEAST_SECONDS for job in jobs))
        if num_awaited:
            deadline = time.monotonic() + allowance + _GRACE_SECONDS
            self._awaited.append((self._open_lane(jobs[:num_awaited]), deadline))
        if num_quick > num_awaited:
            self._open_lane(jobs[num_awaited:num_quick])
        self._defer(jobs[num_quick:])

    def collect(self, *, is_idle: bool) -> list[_Job]:
        """The jobs that have ended, once the awaited ones have or their time is up."""
        if not self._num_uncollected:
            return []
        while self._awaited:
            thread, deadline = self._awaited.pop()
            thread.join(deadline - time.monotonic())
        self._lanes = [lane for lane in self._lanes if lane.jobs]
        for lane in self._lanes:
            if time.monotonic() - lane.took_at > _GRACE_SECONDS:  # A job has turned out slow.
                lane.took_at = time.monotonic()
                self._spawn(lane.take())
        done: list[_Job] = []
        with contextlib.suppress(queue.Empty):
            while True:
                done.append(self._done.get(is_idle and not done, _IDLE_SECONDS))
        self._num_uncollected -= len(done)
        return done

    def join(self) -> None:
        """The interpreter must not end while a thread is in native code."""
        for thread in self._threads:
            if thread is not threading.current_thread():  # The collector may call from any.
                thread.join()

    def _open_lane(self, jobs: Iterable[_Job]) -> threading.Thread:
        self._lanes.append(_Lane(deque(jobs)))
        return self._spawn(self._lanes[-1].take())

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

        thread = threading.Thread(target=work, name="tokenmill-masks", daemon=True)
        thread.start()
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        return thread
