"""The life of an `AsyncLLM`'s engine, and what all kinds of request need of it."""

import asyncio
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from tokenmill.config.args import EngineArgs
from tokenmill.config.faults import STEP_TIMEOUT_VARIABLE, read_step_timeout
from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.live.lifecycle import Lifecycle
from tokenmill.frontend.loaded import LoadedModel
from tokenmill.frontend.runtime.aborts import AbortIndex
from tokenmill.frontend.runtime.admission import Capacity, Places
from tokenmill.frontend.runtime.background import BackgroundEngine
from tokenmill.frontend.runtime.group import SequenceGroup
from tokenmill.frontend.runtime.job import Job
from tokenmill.frontend.runtime.observation import Activity, Arrival
from tokenmill.frontend.runtime.threads import PreparationThreads
from tokenmill.messages.control import ResetPrefixCache
from tokenmill.messages.request import EngineStats

_IDLE_POLL_SECONDS = 0.02


class AsyncBase(LoadedModel):
    def _start(self, args: EngineArgs) -> None:
        step_timeout = read_step_timeout()
        self._engine = BackgroundEngine(self._load(args), step_timeout)
        verbs = threading.RLock(), self._engine.control_and_wait, self._engine.end_jobs
        self._lifecycle = Lifecycle(args, self.checkpoint, self.config, *verbs)
        self._capacity = Capacity(args.max_num_queued_reqs)
        self._threads = PreparationThreads(self._engine.check)
        self._aborts = AbortIndex()
        weakref.finalize(self, self._engine.stop)

    def reserve(self, count: int) -> Places:
        """Room for all `count` sequences of a request that needs several calls of `prepare`.

        Use it in a `with` block, and pass it to each call. They then count as one request, in the
        queue and in the batch. Raises `OverloadedError` if the queue is too full now, and
        `InvalidRequestError` if it could never hold so many.
        """
        self._engine.check()
        self._lifecycle.check_admits()
        limits = self.args.max_request_tokens, self.args.max_request_logprobs
        group = SequenceGroup(self._preparer.sequence_id(), count, *limits)
        return Places(self._capacity, group, count)

    @contextmanager
    def _running(self, job: Job, arrival: Arrival, *, aborted: bool) -> Iterator[None]:
        self._engine.submit(job, arrival, aborted=aborted)
        try:
            with self._aborts.watching(arrival.request_id, lambda: self._engine.abort(job)):
                yield
        finally:
            self._engine.release(job)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the running requests with these ids; their last outputs say `abort`."""
        for id_ in [request_id] if isinstance(request_id, str) else request_id:
            self._aborts.abort(id_)

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget every cached prefix, on every replica. A KV connector keeps its entries.

        Running requests go on, and no later request reuses their blocks. With
        `reset_running_requests` they are computed again too, which changes no reply.
        """
        await self._engine.control(ResetPrefixCache(reset_running_requests))
        return True

    def observe(self, observer: Callable[[Activity], None]) -> None:
        """Report on later requests to `observer`, after each step and before any stream gets its
        outputs. It runs in the engine's thread, so it must be quick."""
        self._engine.observers.append(observer)

    @property
    def num_unfinished(self) -> int:
        """Sequences that are being prepared, wait, run, or have an unread last output."""
        return self._capacity.held

    async def wait_until_idle(self) -> None:
        """Return when no request is unfinished, or the engine has stopped."""
        while self._capacity.held and not self._engine.stopped:
            await asyncio.sleep(_IDLE_POLL_SECONDS)

    def stats(self) -> EngineStats:
        """The queue and the cache as of the latest step. Never blocks.

        Sequences that are being prepared count as waiting.
        """
        stats = self._engine.stats
        return dataclasses.replace(stats, num_waiting=stats.num_waiting + self._threads.num_waiting)

    @property
    def is_running(self) -> bool:
        return not self._engine.stopped

    @property
    def errored(self) -> bool:
        """Whether the step loop has failed. It does not recover."""
        return self._engine.failure is not None

    async def check_health(self) -> None:
        """Raise `EngineStoppedError` if the engine has failed, is stuck or was shut down."""
        self._check_health()

    def _check_health(self) -> None:
        self._engine.check()
        if self._engine.stuck:
            raise EngineStoppedError(
                f"the engine is stuck: one step has taken over {self.step_timeout:g} seconds; "
                f"if steps are that slow here, raise {STEP_TIMEOUT_VARIABLE}"
            )

    @property
    def step_timeout(self) -> float:
        """The seconds after which a step counts as stuck, until it ends."""
        return self._engine.step_timeout

    @step_timeout.setter
    def step_timeout(self, seconds: float) -> None:
        self._engine.step_timeout = seconds

    def shutdown(self) -> None:
        """Fail all pending requests and free the model. Blocks for at most one step, and not for a
        stuck one."""
        self._engine.stop()

    close = shutdown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.shutdown)
