"""Several engines that look like one: routes requests, and moves them off a replica that fails."""

import contextlib
import dataclasses
import functools
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent import futures

from tokenmill.config.faults import FaultLimits
from tokenmill.engine.affinity import Affinity
from tokenmill.engine.interface import Engine
from tokenmill.engine.journal import Journal
from tokenmill.engine.replica import Life, News, Replica, StartEngine
from tokenmill.errors import EngineStoppedError
from tokenmill.executor.interface import WorkerProcesses
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.control import (
    REFUSALS,
    Control,
    Reset,
    ResetPrefixCache,
    Sleep,
    UpdateWeights,
)
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 0.005
"""`step` waits no longer for news, or a busy replica would keep requests from an idle one."""
_CLOSE_SECONDS = 60.0
"""More than workers get to end their last plans and saves."""
_SLOW_STEP_SECONDS = 5.0
"""New requests avoid a replica whose step has taken this long."""
_MOVE_SECONDS = 1.0
"""Requests leave a replica that has been seen to be silent for this long."""
_KILL_SECONDS = 30.0
"""And it is restarted after this long."""


@dataclasses.dataclass(eq=False)
class _Entry:
    request: EngineRequest
    constraint: TokenConstraint | None
    """At the start of the reply. Each replica gets a fork."""
    lives: list[Life] = dataclasses.field(default_factory=list)
    """Those that it was sent to. It is with the last."""
    reply: list[int] = dataclasses.field(default_factory=list)
    num_accepted: int = 0
    """Counted by the replicas' threads. It may be what kills a replica that has accepted it."""

    @property
    def may_move(self) -> bool:
        return self.num_accepted < 2

    def send_to(self, life: Life) -> None:
        request = self.request
        if self.reply:
            request = dataclasses.replace(request, reply=tuple(self.reply))

        def add(engine: Engine) -> None:
            engine.check()
            self.num_accepted += 1
            engine.add(request, self.constraint and self.constraint.fork())

        self.lives.append(life)
        life.load += 1
        life.loop.call(add)


class Replicas:
    """An `Engine` that fails only when none of its replicas is alive.

    A request that moves goes on from its latest token, as it would after a preemption.
    """

    def __init__(
        self,
        started: Sequence[tuple[WorkerProcesses, Engine]],
        restart: StartEngine,
        limits: FaultLimits,
        journal: Journal | None = None,
    ) -> None:
        self._journal = journal = journal or Journal()
        self.config = started[0][1].config
        self._limits = limits
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._replicas = [
            Replica(
                index, workers, engine, restart, limits.max_replica_restarts, self._news, journal
            )
            for index, (workers, engine) in enumerate(started)
        ]
        self._affinity = Affinity(self.config.scheduler, len(started))
        self._unfinished: dict[RequestId, _Entry] = {}
        self._failure: str | None = None
        self._is_closed = False

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished) and not (self._journal.is_paused and self._news.empty())

    @property
    def busy_since(self) -> float | None:
        """Since when every replica has been in its step; on closing, since when any has."""
        times = [life.loop.busy_since for life in self._alive()]
        if self._is_closed:
            return min(filter(None, times), default=None)
        return max(filter(None, times), default=None) if all(times) else None

    def stats(self) -> EngineStats:
        rows = [row for replica in self._replicas for row in replica.stats()]
        return EngineStats(*(sum([getattr(row, name) for row in rows]) for name in _STATS))

    def add(self, request: EngineRequest, constraint: TokenConstraint | None = None) -> None:
        entry = _Entry(request, constraint)
        while not (lives := self._alive()) or self._is_closed or self._failure:
            self.check()
        self._route(entry, self._in_service(lives) or lives)
        self._unfinished[request.id] = entry

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        by_life = defaultdict[Life, list[RequestId]](list)
        for request_id in request_ids:
            if entry := self._unfinished.pop(request_id, None):
                by_life[entry.lives[-1]].append(request_id)
        for life, ids in by_life.items():
            _withdraw(life, ids)

    def step(self) -> list[EngineOutput]:
        """What one step of one replica gave, so a request has at most one output."""
        try:
            life, outputs = self._news.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            self.check()
            return []
        self._watch()
        if outputs is None:
            return self._rescue(life)
        wanted = []
        for output in outputs:
            entry = self._unfinished.get(output.request_id)
            if entry and entry.lives[-1] is life:
                wanted.append(output)
                entry.reply += output.token_ids
                if output.finish_reason is not None:
                    del self._unfinished[output.request_id]
                    life.load -= 1
        return wanted

    def check(self) -> None:
        if self._is_closed:
            raise EngineStoppedError("the engine is closed")
        causes = [replica.life.cause_of_death for replica in self._replicas]
        if all(causes) and not self._failure:
            self._failure = f"no replica is left: {'; '.join(filter(None, causes))}"
            for replica in self._replicas:
                replica.stop()
        if self._failure:
            raise EngineStoppedError(self._failure)
        self._watch()

    def control(self, message: Control) -> None:
        """A silent replica is not waited for. It takes the message before any later request."""
        with self._journal.lock:
            before, lives = (self._journal.updates, dict(self._journal.settings)), self._alive()
            self._journal.record(message)
            taken = {life.loop.control(message): life for life in lives}
        if isinstance(message, Reset | ResetPrefixCache | UpdateWeights | Sleep):
            self._affinity = Affinity(self.config.scheduler, len(self._replicas))
        if isinstance(message, Reset):
            # Ids are never used twice, so `step` drops whatever is still on its way.
            self._unfinished.clear()
            for life in lives:
                life.load = 0
            taken.clear()  # It follows an interrupt, which must not wait for a step.
        # A replica that fails meanwhile is out of service, which `step` then reports.
        while left := [f for f, life in taken.items() if not (f.done() or life.silent_since)]:
            futures.wait(left, _MOVE_SECONDS)
            self._watch()
        self.check()
        for future, life in taken.items():
            if not future.done():
                future.add_done_callback(functools.partial(_kill_if_failed, life))
            elif isinstance(refusal := future.exception(), REFUSALS):
                # What it has spoilt must be sent again. A restarted replica would refuse it too.
                self._journal.updates, self._journal.settings = before
                raise refusal

    def close(self) -> None:
        self._is_closed = True
        for replica in self._replicas:
            if replica.life.workers.is_silent:
                _kill(replica.life, "the engine is closed")
            replica.stop()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for replica in self._replicas:
            # The garbage collector may call this from one of the replica's own threads.
            if threading.current_thread() is not replica.life.loop.thread:
                with contextlib.suppress(RuntimeError):
                    replica.thread.join(deadline - time.monotonic())

    def _alive(self) -> list[Life]:
        lives = [replica.life for replica in self._replicas]
        return [life for life in lives if life.cause_of_death is None]

    def _in_service(self, lives: Sequence[Life]) -> list[Life]:
        """Those that send heartbeats; of these, any whose step is not slow."""
        heard = [life for life in lives if not life.workers.is_silent]
        return [life for life in heard if _busy_for(life) < _SLOW_STEP_SECONDS] or heard

    def _route(self, entry: _Entry, lives: Sequence[Life]) -> bool:
        """False if it has been to them all: an engine must never see an id twice."""
        untried = {life.index: life for life in lives if life not in entry.lives}
        if untried:
            loads = {index: life.load for index, life in untried.items()}
            entry.send_to(untried[self._affinity.choose(entry.request, loads)])
        return bool(untried)

    def _entries_with(self, life: Life) -> list[_Entry]:
        return [entry for entry in self._unfinished.values() if entry.lives[-1] is life]

    def _watch(self) -> None:
        """Take requests from a silent replica, and end one that hangs, if another can serve.

        Silence counts from when it is noticed, since this process may have been the stopped one.
        """
        lives, timeout, now = self._alive(), self._limits.step_timeout, time.monotonic()
        for life in lives:
            life.silent_since = (life.silent_since or now) if life.workers.is_silent else None
        healthy = [life for life in lives if not life.silent_since and _busy_for(life) < timeout]
        for life in lives:
            if not healthy or life in healthy:
                continue
            silence = now - (life.silent_since or now)
            if not life.silent_since:
                _kill(life, f"one step has taken over {timeout:g} seconds")
            elif silence > min(timeout, _KILL_SECONDS):
                _kill(life, f"its workers have not answered for {silence:.0f} seconds")
            elif silence > _MOVE_SECONDS and life.load:
                entries = [entry for entry in self._entries_with(life) if entry.may_move]
                if ids := [entry.request.id for entry in entries if self._route(entry, healthy)]:
                    logger.warning("Replica %d is silent; %d sequences move", life.index, len(ids))
                    _withdraw(life, ids)

    def _rescue(self, dead: Life) -> list[EngineOutput]:
        """Move a dead replica's requests, and fail those that have moved before.

        All its outputs came before this news. It gets no request once its death is known.
        """
        self.check()
        self._affinity.forget(dead.index)
        lives, failures = self._alive(), []
        for entry in self._entries_with(dead):
            if not (entry.may_move and self._route(entry, self._in_service(lives) or lives)):
                id_, cause = entry.request.id, dead.cause_of_death
                del self._unfinished[id_]
                failures.append(EngineOutput(id_, (), (), (), 0, "error", cause, retryable=True))
        return failures


def _busy_for(life: Life) -> float:
    since = life.loop.busy_since
    return 0.0 if since is None else time.monotonic() - since


def _withdraw(life: Life, request_ids: Sequence[RequestId]) -> None:
    life.load -= len(request_ids)
    life.loop.call(lambda engine: engine.abort(request_ids))


def _kill_if_failed(life: Life, taken: futures.Future[None]) -> None:
    """Nobody waits for this replica's answer, so it must not serve without the others' state."""
    if isinstance(refusal := taken.exception(), REFUSALS):
        _kill(life, str(refusal))


def _kill(life: Life, cause: str) -> None:
    """In a thread, since a process that hangs in a driver may take long to go."""
    if not life.is_doomed:
        life.is_doomed = True
        threading.Thread(target=life.workers.kill, args=[cause], daemon=True).start()


_STATS = tuple(field.name for field in dataclasses.fields(EngineStats))
