"""Several engines that look like one: a router over an `EngineLoop` for each."""

import contextlib
import dataclasses
import logging
import queue
import time
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import NamedTuple, TypeAlias

from tokenmill.engine.affinity import Affinity
from tokenmill.engine.interface import Engine
from tokenmill.engine.loop import EngineLoop
from tokenmill.errors import EngineStoppedError
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.control import Control, Reset, ResetPrefixCache
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 0.005
"""`step` waits no longer for news, or a busy replica would keep requests from an idle one."""
_CLOSE_SECONDS = 60.0
"""More than workers get to end their last plans and saves."""


@dataclasses.dataclass
class _Entry:
    request: EngineRequest
    constraint: TokenConstraint | None
    is_accepted: bool = False
    """Set by a replica's thread. Until then the request can go elsewhere; afterwards it may be
    what killed the replica, and must not go on to the next."""

    def add_to(self, engine: Engine) -> None:
        engine.check()
        self.is_accepted = True
        engine.add(self.request, self.constraint)


class _Death(NamedTuple):
    replica: int
    cause: str


_News: TypeAlias = tuple[int, list[EngineOutput]] | _Death


class _Replica:
    """Listens to one engine's loop, and passes its news on."""

    def __init__(self, index: int, engine: Engine, news: queue.SimpleQueue[_News]) -> None:
        self.stats = engine.stats()
        self.cause_of_death: str | None = None
        self._index, self._news = index, news
        self.loop = EngineLoop(engine, self, "tokenmill-replica")

    def abort(self, request_ids: Sequence[RequestId]) -> None:
        self.loop.call(lambda engine: engine.abort(request_ids))

    def on_outputs(self, engine: Engine, outputs: list[EngineOutput]) -> None:
        self.stats = engine.stats()
        if outputs:
            self._news.put((self._index, outputs))

    def on_stop(self, error: BaseException | None) -> None:
        if error is None:
            return
        is_expected = isinstance(error, EngineStoppedError)
        cause = f"replica {self._index} failed: {error if is_expected else repr(error)}"
        logger.error("Out of service: %s", cause, exc_info=None if is_expected else error)
        self.stats = dataclasses.replace(
            self.stats, num_running=0, num_waiting=0, num_free_blocks=0, num_blocks=0
        )
        self.cause_of_death = cause
        self._news.put(_Death(self._index, cause))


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
        return min(
            filter(None, [r.loop.busy_since for r in self._replicas if not r.cause_of_death]),
            default=None,
        )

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
        self._replicas[index].loop.call(entry.add_to)

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        ids = list(request_ids)
        for replica, unfinished in zip(self._replicas, self._unfinished, strict=True):
            if its_own := [id_ for id_ in ids if unfinished.pop(id_, None)]:
                replica.abort(its_own)

    def step(self) -> list[EngineOutput]:
        """What one step of one replica gave, so a request has at most one output."""
        try:
            news = self._news.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            self.check()
            return []
        if isinstance(news, _Death):
            return self._reroute(news)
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

    def control(self, message: Control) -> None:
        if isinstance(message, Reset):
            # Ids are never used twice, so `step` drops whatever is still on its way.
            self._unfinished = [{} for _ in self._replicas]
        if isinstance(message, Reset | ResetPrefixCache):
            self._affinity = Affinity(self.config.scheduler, len(self._replicas))
        # A replica that fails meanwhile is out of service, which `step` then reports.
        taken = [replica.loop.control(message) for replica in self._replicas]
        if not isinstance(message, Reset):  # It follows an interrupt, which must not wait a step.
            futures.wait(taken)
        self.check()

    def close(self) -> None:
        self._is_closed = True
        for replica in self._replicas:
            replica.loop.stop()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for replica in self._replicas:
            with contextlib.suppress(RuntimeError):  # The collector may call from that thread.
                replica.loop.thread.join(deadline - time.monotonic())

    def _reroute(self, death: _Death) -> list[EngineOutput]:
        """Fails the requests that a dead replica had accepted, and sends the rest elsewhere.

        All its outputs came before this news, and it got no request after it died.
        """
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
