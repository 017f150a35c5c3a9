"""One model of several: loaded by its first request, and freed when idle, in the way or broken."""

import asyncio
import contextvars
import functools
import gc
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from tokenmill.engine.loop import describe
from tokenmill.errors import EngineStoppedError, OverloadedError, TokenmillError
from tokenmill.frontend.isolated import IsolatedLLM
from tokenmill.server.apis.common.listing import ListedModel, ModelFacts, ModelState, Trace
from tokenmill.server.apis.common.served import ServedModel
from tokenmill.server.pool.entry import PoolEntry
from tokenmill.server.pool.lease import Lease, MemoryBudget
from tokenmill.server.pool.single import LAST_STEP_SECONDS
from tokenmill.server.pool.sizing import Needs, fetch_and_measure, outline_facts
from tokenmill.server.telemetry.metrics import Metrics
from tokenmill.server.telemetry.status import StatusLine

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


@dataclass(eq=False)
class Running:
    """A loaded model. Nothing else may keep these for long, or unloading would not free them."""

    llm: IsolatedLLM
    served: ServedModel
    status: StatusLine
    needs: Needs
    num_cores: int | None = None
    """Its share while other models are busy. None until it has had to share."""


@dataclass(eq=False)
class Stay(Lease):
    running: Running | None = None
    failure: str = "the server is stopping"
    """For the requests that wait, if it never runs."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it runs, or never will."""


class PooledModel(ListedModel):
    def __init__(
        self,
        entry: PoolEntry,
        budget: MemoryBudget,
        on_traffic: Callable[[], None],
        trace: Trace | None,
    ) -> None:
        """`on_traffic` is called whenever a request begins or ends."""
        super().__init__(entry.args, entry.options, pinned=entry.pinned)
        self._idle_timeout = entry.idle_timeout
        self._budget, self._on_traffic, self._trace = budget, on_traffic, trace
        self._needs: Needs | None = None
        self.stays: dict[Stay, asyncio.Task[None]] = {}
        """By age. Each waits for the one before it to be freed, so only the first can run."""
        self.num_loads = self.num_failures = 0

    @property
    def state(self) -> ModelState:
        if stay := self._current:
            return "loaded" if stay.running else "loading"
        return "failed" if self.error else "unloading" if self.stays else "unloaded"

    @property
    def memory_bytes(self) -> int:
        return sum(stay.size for stay in self.stays)

    @property
    def seconds_left(self) -> float:
        return stay.seconds_left if (stay := self._current) else 0

    @property
    def _current(self) -> Stay | None:
        return next((stay for stay in self.stays if not stay.is_retired), None)

    @asynccontextmanager
    async def hold(self, idle_timeout: float | None = None) -> AsyncIterator[ServedModel]:
        self.review()
        stay = self._current or self._begin()
        if not stay.running and stay.holds >= self.args.max_num_queued_reqs:
            raise OverloadedError(
                f"the queue is full: {stay.holds} requests wait for {self.names[0]} to load "
                "(max_num_queued_reqs); try again later"
            )
        if idle_timeout is not None and not self.pinned:
            stay.idle_timeout = idle_timeout
        try:
            with stay.held():
                await stay.settled.wait()
                if stay.running is None:
                    raise EngineStoppedError(f"The model {self.names[0]!r} failed: {stay.failure}")
                self._on_traffic()
                yield stay.running.served
        finally:
            self._on_traffic()

    def unload(self) -> None:
        if (stay := self._current) and not self.pinned:
            stay.retire()

    def close(self) -> None:
        """Free it now, though it has requests, or is still loading."""
        for stay, life in self.stays.items():
            stay.end()
            if not stay.settled.is_set():
                life.cancel()

    def review(self) -> None:
        """End a stay that has been idle for too long, or whose engine has failed or is stuck."""
        for stay in self.stays:
            if stay.running and not stay.ended.is_set():
                try:
                    stay.running.llm.check_running()
                except EngineStoppedError as error:
                    self._fail(stay, error)
                stay.review()

    async def read_facts(self) -> None:
        """So that listings know its task before it has been loaded. A load reports any fault."""
        with suppress(Exception):
            facts = await _in_thread(lambda: outline_facts(self.args))
            self.facts = self.facts or facts

    def _begin(self) -> Stay:
        stay, earlier = Stay(self.pinned, self._idle_timeout), list(self.stays.values())
        # It outlives the request that began it, whose id must not mark its lines in the log.
        life = asyncio.create_task(self._live(stay, earlier), context=contextvars.Context())
        self.stays[stay], self.error = life, None
        return stay

    async def _live(self, stay: Stay, earlier: list[asyncio.Task[None]]) -> None:
        try:
            if earlier:
                await asyncio.wait(earlier)
            await self._load(stay)
            stay.settled.set()
            await stay.ended.wait()
        except Exception as error:
            self._fail(stay, error)
        finally:
            stay.end()
            stay.settled.set()
            try:
                await self._free(stay)
            finally:
                self._budget.release(stay)
                del self.stays[stay]

    async def _load(self, stay: Stay) -> None:
        if self._needs is None:
            self.facts, self._needs = await _in_thread(lambda: fetch_and_measure(self.args))
        needs = self._needs
        sized = await self._budget.grant(stay, needs.within)
        if sized is None:
            stay.end()
            return
        llm = await _in_thread(lambda: IsolatedLLM.from_engine_args(sized))
        served = ServedModel(llm, self.names, self.options, self.created, self.adapters)
        try:
            for adapter in () if self.num_loads else list(self.adapters.values()):
                await llm.add_lora(adapter)  # Later, each is read when a request names it.
        except BaseException:
            await asyncio.to_thread(llm.shutdown)
            raise
        stay.running = Running(llm, served, StatusLine(llm.stats), needs)
        self.num_loads += 1
        self.facts, self.error = ModelFacts.of_loaded(llm), None
        self.is_on_cpu = llm.config.is_on_cpu
        if self.metrics:
            self.metrics.watch(llm)
        else:
            self.metrics = Metrics(llm, self.names[0], is_alone=False)
        llm.observe(stay.running.status.observe)
        if self._trace:
            llm.observe(functools.partial(self._trace, self.names[0]))

    def _fail(self, stay: Stay, error: Exception) -> None:
        """Only the text is kept, since a traceback would keep the model alive."""
        stay.failure = self.error = describe(error)
        stay.end()
        self.num_failures += 1
        self._needs = None  # Its files may be mended before the next try.
        cause = None if isinstance(error, TokenmillError) else error
        logger.error("The model %s failed: %s", self.names[0], self.error, exc_info=cause)

    async def _free(self, stay: Stay) -> None:
        if stay.running is None:
            return
        llm = stay.running.llm
        llm.step_timeout = min(llm.step_timeout, LAST_STEP_SECONDS)
        await asyncio.to_thread(llm.shutdown)
        if self.metrics:
            self.metrics.watch(None)
        stay.running = None
        del llm
        gc.collect()  # Its tokenizer is in cycles, and full collections are rare here.
        logger.info("Unloaded %s", self.names[0])


def _in_thread(work: Callable[[], _T]) -> asyncio.Future[_T]:
    """Unlike with `asyncio.to_thread`, the process can exit meanwhile. Workers then end too."""
    done: Future[_T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)
        except BaseException as error:  # A panic in a Rust library, or a plug-in's `sys.exit`.
            done.set_exception(RuntimeError(describe(error)))

    threading.Thread(target=run, name="tokenmill-load", daemon=True).start()
    return asyncio.wrap_future(done)
