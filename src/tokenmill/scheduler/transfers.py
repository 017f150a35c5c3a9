"""Tracks the loads and saves of a KV connector.

A load only fills the prefix cache. Its requests leave the waiting queue meanwhile, and are admitted
as usual afterwards, so a load that fails needs no recovery.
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
from tokenmill.scheduler.cache import KVCacheManager, held_blocks
from tokenmill.scheduler.state import BlockTable, RequestState


@dataclass(slots=True, eq=False)
class _PendingTransfer:
    transfer: Transfer
    num_unreported: int
    num_arrived: int
    """How many leading blocks no worker has reported missing."""
    hits: Sequence[BlockTable] = ()
    """The cached prefix that a load extends, held so that it is not evicted meanwhile."""
    waiters: list[RequestState] = field(default_factory=list)


class Transfers:
    def __init__(
        self,
        config: SchedulerConfig,
        cache: KVCacheManager,
        connector: SchedulerConnector,
        totals: Counter[str],
    ) -> None:
        self._config = config
        self._cache = cache
        self._connector = connector
        self._totals = totals
        self._ids = map(TransferId, itertools.count())
        self._new: list[Transfer] = []
        self._pending: dict[TransferId, _PendingTransfer] = {}
        self._load_of: dict[BlockHash, _PendingTransfer] = {}
        self._saves: dict[TransferId, None] = {}
        """In flight, oldest first."""
        self._held: deque[tuple[TransferId, EngineOutput]] = deque()
        """Final outputs that are delayed, each with the latest save that it waits for."""
        self.num_waiters = 0

    @property
    def has_work(self) -> bool:
        return bool(self._pending)

    def load_for(self, state: RequestState, hits: Sequence[BlockTable], room: int) -> bool:
        """Load up to `room` blocks after `hits`, or join such a load. True if `state` now waits."""
        if state.was_looked_up:
            return False
        size, groups, first = self._config.block_size, range(len(hits)), len(hits[0].blocks)
        stop = min(self._cache.reusable(state) // size, first + room // len(groups))
        if stop <= first or not self._connector.should_load((stop - first) * size):
            return False
        hashes = [in_group(h, g) for h in state.block_hashes(first, stop, size) for g in groups]
        pending = self._load_of.get(hashes[0])
        if pending is None:
            state.was_looked_up = True
            self._cache.pool.hold(held_blocks(hits))
            blocks = tuple(self._cache.pool.allocate() for _ in hashes)
            pending = self._begin(Transfer(next(self._ids), "load", blocks, tuple(hashes)))
            pending.hits = hits
            self._load_of.update(dict.fromkeys(hashes, pending))
        pending.waiters.append(state)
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
        """Delay a producer's final output until the saves in flight end. True if it is delayed."""
        if not (self._saves and self._connector.holds_replies):
            return False
        self._held.append((next(reversed(self._saves)), last))
        return True

    def forget(self, request_id: RequestId) -> None:
        """Drop an aborted request. Its load goes on, since the workers write to those blocks."""
        self._held = deque(held for held in self._held if held[1].request_id != request_id)
        for pending in self._pending.values():
            remaining = [state for state in pending.waiters if state.request.id != request_id]
            self.num_waiters -= len(pending.waiters) - len(remaining)
            pending.waiters = remaining

    def discard_loads(self) -> None:
        """Keep the loads in flight out of the prefix cache. Their requests will ask again."""
        for pending in self._pending.values():
            if pending.transfer.direction == "load":
                pending.num_arrived = 0
                for state in pending.waiters:
                    state.was_looked_up = False

    def record(self, report: KVConnectorOutput) -> tuple[list[RequestState], list[EngineOutput]]:
        """The requests that return to the queue, and the outputs that are no longer held back."""
        for id_, count in report.failed:
            self._pending[id_].num_arrived = min(self._pending[id_].num_arrived, count)
        ready = []
        for id_ in (*report.finished, *(id_ for id_, _ in report.failed)):
            pending = self._pending[id_]
            pending.num_unreported -= 1
            if not pending.num_unreported:
                del self._pending[id_]
                self._saves.pop(id_, None)
                if pending.transfer.direction == "load":
                    ready += self._finish_load(pending)
        outputs = []
        while self._held and (not self._saves or self._held[0][0] < next(iter(self._saves))):
            outputs.append(self._held.popleft()[1])
        return ready, outputs

    def _begin(self, transfer: Transfer) -> _PendingTransfer:
        pending = _PendingTransfer(transfer, self._config.num_workers, len(transfer.blocks))
        self._pending[transfer.id] = pending
        self._new.append(transfer)
        return pending

    def _finish_load(self, pending: _PendingTransfer) -> list[RequestState]:
        pool, (_, _, blocks, hashes) = self._cache.pool, pending.transfer
        for block, block_hash in zip(blocks[: pending.num_arrived], hashes, strict=False):
            pool.publish(block, block_hash)
        for block_hash in hashes:
            self._load_of.pop(block_hash, None)
        pool.release(blocks)
        self._cache.release(pending.hits)
        self._totals["loaded"] += pending.num_arrived // len(pending.hits) * self._config.block_size
        self.num_waiters -= len(pending.waiters)
        return pending.waiters
