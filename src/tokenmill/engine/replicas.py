"""Several engines that look like one. Each is stepped by a thread of its own."""

import contextlib
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from tokenmill.engine.affinity import Affinity
from tokenmill.engine.interface import Engine
from tokenmill.errors import EngineStoppedError
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 0.005
"""`step` waits no longer for news, or a busy replica would keep requests from an idle one."""
_CHECK_SECONDS = 0.5
_CLOSE_SECONDS = 60.0
"""More than workers get to end their last plans and saves."""


@dataclasses.dataclass
class _Entry:
    request: EngineRequest
    constraint: TokenConstraint | None
    is_accepted: bool = False
    """Set by a replica's thread. Until then the request can go elsewhere; afterwards it may be
    what killed the replica, and must not go on to the next."""


class _Death(NamedTuple):
    replica: int
    cause: str


_Order: TypeAlias = _Entry | list[RequestId] | Literal["reset", "close"]
_News: TypeAlias = tuple[int, list[EngineOutput]] | _Death


class _Replica:
    """The engine belongs to the thread, and others reach it through the inbox."""

    def __init__(self, index: int, engine: Engine, news: queue.SimpleQueue[_News]) -> None:
        self.inbox: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        self.stats = engine.stats()
        self.cause_of_death: str | None = None
        self.busy_since: float | None = None
        self._index, self._engine, self._news = index, engine, news
        self.thread = threading.Thread(target=self._run, name="tokenmill-replica", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            while self._obey_inbox():
                self.busy_since = time.monotonic()
                outputs = self._engine.step()
                self.busy_since = None
                self.stats = self._engine.stats()
                if outputs:
                    self._news.put((self._index, outputs))
        except BaseException as error:
            self.busy_since = None
            is_expected = isinstance(error, EngineStoppedError)
            cause = f"replica {self._index} failed: {error if is_expected else repr(error)}"
            logger.error("Out of service: %s", cause, exc_info=not is_expected)
            self.stats = dataclasses.replace(
                self.stats, num_running=0, num_waiting=0, num_free_blocks=0, num_blocks=0
            )
            self.cause_of_death = cause
            self._news.put(_Death(self._index, cause))
        finally:
            self._engine.close()

    def _obey_inbox(self) -> bool:
        """Carry out orders, asleep between them, until a step is due. False means stop."""
        while not (self.inbox.empty() and self._engine.has_work):
            try:
                order = self.inbox.get(timeout=_CHECK_SECONDS)
            except queue.Empty:
                self._engine.check()
                continue
            match order:
                case _Entry(request, constraint):
                    self._engine.check()
                    order.is_accepted = True
                    self._engine.add(request, constraint)
                case list():
                    self._engine.abort(order)
                case "reset":
                    self._engine.reset()
                case "close":
                    return False
            self.stats = self._engine.stats()
        return True


class Replicas:
    """An `Engine` that fails only once all of its replicas have."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.config = engines[0].config
        self._news: queue.SimpleQueue[_News] = queue.SimpleQueue()
        self._replicas = [_Replica(i, engine, self._news) for i, engine in enumerate(engines)]
        self._affinity = Affinity(self.config.scheduler, len(engines))
        self._unfinished: list[dict[RequestId, _Entry]] = [{} for _ in engines]
        self._is_closed = False

    @property
    def has_work(self) -> bool:
        return any(self._unfinished)

    @property
    def busy_since(self) -> float | None:
        return min(filter(None, [replica.busy_since for replica in self._replicas]), default=None)

    def stats(self) -> EngineStats:
        rows = [replica.stats for replica in self._replicas]
        return EngineStats(*(sum([getattr(row, name) for row in rows]) for name in _STATS))

    def add(self, request: EngineRequest, constraint: TokenConstraint | None = None) -> None:
        loads = {
            index: len(self._unfinished[index])
            for index, replica in enumerate(self._replicas)
            if replica.cause_of_death is None
        }
        if not loads or self._is_closed:
            self.check()
        index = self._affinity.choose(request, loads)
        entry = self._unfinished[index][request.id] = _Entry(request, constraint)
        self._replicas[index].inbox.put(entry)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        ids = list(request_ids)
        for replica, unfinished in zip(self._replicas, self._unfinished, strict=True):
            if its_own := [id_ for id_ in ids if unfinished.pop(id_, None)]:
                replica.inbox.put(its_own)

    def step(self) -> list[EngineOutput]:
        """What one step of one replica gave, so a request has at most one output."""
        try:
            news = self._news.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            self.check()
            return []
        if isinstance(news, _Death):
            return self._bury(news)
        index, outputs = news
        unfinished = self._unfinished[index]
        wanted = [output for output in outputs if output.request_id in unfinished]
        for output in wanted:
            if output.finish_reason is not None:
                del unfinished[output.request_id]
        return wanted

    def check(self) -> None:
        if self._is_closed:
            raise EngineStoppedError("the engine is closed")
        causes = [replica.cause_of_death for replica in self._replicas]
        if all(causes):
            raise EngineStoppedError(f"no replica is left: {'; '.join(filter(None, causes))}")

    def reset(self) -> None:
        # Ids are never used twice, so `step` drops whatever is still on its way.
        self._unfinished = [{} for _ in self._replicas]
        self._affinity = Affinity(self.config.scheduler, len(self._replicas))
        for replica in self._replicas:
            replica.inbox.put("reset")

    def close(self) -> None:
        self._is_closed = True
        for replica in self._replicas:
            replica.inbox.put("close")
        deadline = time.monotonic() + _CLOSE_SECONDS
        for replica in self._replicas:
            with contextlib.suppress(RuntimeError):  # The collector may call from that thread.
                replica.thread.join(deadline - time.monotonic())

    def _bury(self, death: _Death) -> list[EngineOutput]:
        """All that the replica said came before this, and nothing was sent to it afterwards."""
        self.check()
        orphans, self._unfinished[death.replica] = self._unfinished[death.replica], {}
        outputs = []
        for id_, entry in orphans.items():
            if entry.is_accepted:
                outputs.append(EngineOutput(id_, (), (), (), 0, "error", death.cause))
            else:
                self.add(entry.request, entry.constraint)
        return outputs


_STATS = tuple(field.name for field in dataclasses.fields(EngineStats))
