"""The blocks on their way to and from a KV connector.

A load only fills the prefix cache. Its requests step out of the line meanwhile, and are admitted
as usual afterwards, so one that fails needs no repair.
"""

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.config.sections import SchedulerConfig
from tokenmill.connectors.interface import SchedulerConnector
from tokenmill.messages.request import EngineOutput, RequestId
from tokenmill.messages.transfer import (
    BlockHash,
    BlockId,
    KVConnectorOutput,
    Transfer,
    TransferId,
)
from tokenmill.scheduler.blocks import in_group
from tokenmill.scheduler.cache import PagedCache, held_blocks
from tokenmill.scheduler.state import RequestState, Table


@dataclass(slots=True, eq=False)
class _Flight:
    transfer: Transfer
    num_unreported: int
    num_arrived: int
    """The leading blocks that no worker has reported missing."""
    hits: Sequence[Table] = ()
    """What a load goes on from, held so that it is not evicted meanwhile."""
    waiters: list[RequestState] = field(default_factory=list)


class Transfers:
    def __init__(
        self,
        config: SchedulerConfig,
        cache: PagedCache,
        connector: SchedulerConnector,
        totals: Counter[str],
    ) -> None:
        self._config = config
        self._cache = cache
        self._connector = connector
        self._totals = totals
        self._ids = map(TransferId, itertools.count())
        self._new: list[Transfer] = []
        self._flights: dict[TransferId, _Flight] = {}
        self._load_of: dict[BlockHash, _Flight] = {}
        self._saves: dict[TransferId, None] = {}
        """In flight, oldest first."""
        self._held: deque[tuple[TransferId, EngineOutput]] = deque()
        """Last outputs, each with the latest save that it waits for."""
        self.num_waiters = 0

    @property
    def has_work(self) -> bool:
        return bool(self._flights)

    def load_for(self, state: RequestState, hits: Sequence[Table], room: int) -> bool:
        """Ask for what follows `hits`, in at most `room` blocks. True if `state` now waits."""
        if state.was_looked_up:
            return False
        size, groups, first = self._config.block_size, range(len(hits)), len(hits[0].blocks)
        stop = min(self._cache.reusable(state) // size, first + room // len(groups))
        if stop <= first or not self._connector.should_load((stop - first) * size):
            return False
        hashes = [in_group(h, g) for h in state.block_hashes(first, stop, size) for g in groups]
        flight = self._load_of.get(hashes[0])
        if flight is None:
            state.was_looked_up = True
            self._cache.pool.hold(held_blocks(hits))
            blocks = tuple(self._cache.pool.allocate() for _ in hashes)
            flight = self._begin(Transfer(next(self._ids), "load", blocks, tuple(hashes)))
            flight.hits = hits
            self._load_of.update(dict.fromkeys(hashes, flight))
        flight.waiters.append(state)
        self.num_waiters += 1
        return True

    def save(self, state: RequestState, filled: Sequence[tuple[BlockId, BlockHash]]) -> None:
        if filled and self._connector.should_save(len(state.request.prompt)):
            blocks, hashes = zip(*filled, strict=True)
            transfer = Transfer(next(self._ids), "save", blocks, hashes)
            self._begin(transfer)
            self._saves[transfer.id] = None

    def take_new(self) -> tuple[Transfer, ...]:
        new = tuple(self._new)
        self._new.clear()
        return new

    def holds_back(self, last: EngineOutput) -> bool:
        """Keep a producer's last output until all that was computed so far has been saved."""
        if not (self._saves and self._connector.holds_replies):
            return False
        self._held.append((next(reversed(self._saves)), last))
        return True

    def forget(self, request_id: RequestId) -> None:
        """Drop an aborted request. Its load goes on, since the workers write to those blocks."""
        self._held = deque(held for held in self._held if held[1].request_id != request_id)
        for flight in self._flights.values():
            staying = [state for state in flight.waiters if state.request.id != request_id]
            self.num_waiters -= len(flight.waiters) - len(staying)
            flight.waiters = staying

    def record(self, report: KVConnectorOutput) -> tuple[list[RequestState], list[EngineOutput]]:
        """The requests that go back to the line, and the outputs that are no longer held back."""
        for id_, count in report.failed:
            self._flights[id_].num_arrived = min(self._flights[id_].num_arrived, count)
        ready = []
        for id_ in (*report.finished, *(id_ for id_, _ in report.failed)):
            flight = self._flights[id_]
            flight.num_unreported -= 1
            if not flight.num_unreported:
                del self._flights[id_]
                self._saves.pop(id_, None)
                if flight.transfer.direction == "load":
                    ready += self._land(flight)
        outputs = []
        while self._held and (not self._saves or self._held[0][0] < next(iter(self._saves))):
            outputs.append(self._held.popleft()[1])
        return ready, outputs

    def _begin(self, transfer: Transfer) -> _Flight:
        flight = _Flight(transfer, self._config.num_workers, len(transfer.blocks))
        self._flights[transfer.id] = flight
        self._new.append(transfer)
        return flight

    def _land(self, flight: _Flight) -> list[RequestState]:
        pool, (_, _, blocks, hashes) = self._cache.pool, flight.transfer
        for block, block_hash in zip(blocks[: flight.num_arrived], hashes, strict=False):
            pool.publish(block, block_hash)
        for block_hash in hashes:
            self._load_of.pop(block_hash, None)
        pool.release(blocks)
        self._cache.release(flight.hits)
        self._totals["loaded"] += flight.num_arrived // len(flight.hits) * self._config.block_size
        self.num_waiters -= len(flight.waiters)
        return flight.waiters
