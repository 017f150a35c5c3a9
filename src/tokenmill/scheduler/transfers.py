"""Tracks the loads and saves of a KV connector.

A load only fills the prefix cache. Its requests leave the waiting queue meanwhile, and are admitted
as usual afterwards, so a load that fails needs no recovery.

To a connector, recurrent state is more blocks: those after the pool's last stand for the parts of
the state slots. A snapshot is loaded after the blocks, once it is known how far they reach.
"""

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.config.sections import SchedulerConfig
from tokenmill.connectors.interface import SchedulerConnector
from tokenmill.messages.request import EngineOutput, RequestId
from tokenmill.messages.step import StateSlot
from tokenmill.messages.transfer import (
    BlockHash,
    BlockId,
    KVConnectorOutput,
    Transfer,
    TransferId,
)
from tokenmill.scheduler.blocks import in_group, state_hashes
from tokenmill.scheduler.cache import KVCacheManager
from tokenmill.scheduler.snapshots import Snapshot
from tokenmill.scheduler.state import Hit, RequestState

_SNAPSHOT_LOOKUPS = 2
"""A store is asked for a snapshot after the last block that matches, and after the one before."""


@dataclass(slots=True, eq=False)
class _PendingTransfer:
    transfer: Transfer
    num_unreported: int
    num_arrived: int
    """How many leading blocks no worker has reported missing."""
    hit: Hit | None = None
    """The cached prefix that a load extends, held so that it is not evicted meanwhile."""
    snapshot: Snapshot | None = None
    """What a load of recurrent state fills."""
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
        self._unsaved_blocks: list[BlockId] = []
        self._unsaved_slots: list[StateSlot] = []
        """Held until the plan that saves them is complete, though their requests have left."""
        self.num_waiters = 0

    @property
    def has_work(self) -> bool:
        return bool(self._pending)

    def load_for(self, state: RequestState, hit: Hit, room: int) -> bool:
        """Load what would extend `hit`, or join such a load. True if `state` now waits.

        It takes up to `room` blocks, or a state slot, which must be free.
        """
        pending = self._load_blocks(state, hit, room) or self._load_snapshot(state, hit)
        if pending:
            pending.waiters.append(state)
            self.num_waiters += 1
        return pending is not None

    def save(
        self,
        state: RequestState,
        filled: Sequence[tuple[BlockId, BlockHash]],
        *,
        hold: bool = False,
    ) -> None:
        """`hold`: the request releases these blocks before the next plan."""
        if filled and self._connector.should_save(len(state.request.prompt)):
            blocks, hashes = zip(*filled, strict=True)
            self._saves[self._begin("save", blocks, hashes).transfer.id] = None
            if hold:
                self._cache.pool.hold(blocks)
                self._unsaved_blocks += blocks

    def save_snapshots(self, state: RequestState, snapshots: Sequence[Snapshot]) -> None:
        for snapshot in snapshots:
            if self._cache.states and self._connector.should_save(len(state.request.prompt)):
                self._saves[self._begin("save", *self._parts(snapshot)).transfer.id] = None
                self._cache.states.pool.hold([snapshot.slot])
                self._unsaved_slots.append(snapshot.slot)

    def take_new(self) -> tuple[Transfer, ...]:
        """For a plan that is otherwise complete."""
        new = tuple(self._new)
        self._cache.pool.release(self._unsaved_blocks)
        if self._cache.states:
            self._cache.states.pool.release(self._unsaved_slots)
        for taken in (self._new, self._unsaved_blocks, self._unsaved_slots):
            taken.clear()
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
                    state.was_looked_up, state.num_snapshot_lookups = False, 0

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

    def _load_blocks(self, state: RequestState, hit: Hit, room: int) -> _PendingTransfer | None:
        size, groups, first = self._config.block_size, range(len(hit.tables)), hit.num_blocks
        stop = min(self._cache.reusable(state) // size, first + room // len(groups))
        if state.was_looked_up or stop <= first or (self._cache.states and stop <= hit.num_matched):
            return None
        if not self._connector.should_load((stop - first) * size):
            return None
        hashes = [in_group(h, g) for h in state.block_hashes(first, stop, size) for g in groups]
        if hashes[0] not in self._load_of:
            state.was_looked_up = True
            self._cache.pool.hold(hit.blocks)
            self._begin("load", [self._cache.pool.allocate() for _ in hashes], hashes).hit = hit
        return self._load_of[hashes[0]]

    def _load_snapshot(self, state: RequestState, hit: Hit) -> _PendingTransfer | None:
        size, states = self._config.block_size, self._cache.states
        count = hit.num_matched - state.num_snapshot_lookups
        if not states or state.num_snapshot_lookups == _SNAPSHOT_LOOKUPS or count <= hit.num_blocks:
            return None
        if not self._connector.should_load((count - hit.num_blocks) * size):
            return None
        state.num_snapshot_lookups += 1
        name = state.parent_hash(count, size)
        if joined := self._load_of.get(state_hashes(name, self._config.limits.blocks_per_state)[0]):
            return joined
        snapshot = Snapshot(states.pool.allocate(), name)
        pending = self._begin("load", *self._parts(snapshot))
        pending.snapshot = snapshot
        return pending

    def _parts(self, snapshot: Snapshot) -> tuple[list[BlockId], list[BlockHash]]:
        count = self._config.limits.blocks_per_state
        first = self._config.num_blocks + snapshot.slot * count
        blocks = [BlockId(block) for block in range(first, first + count)]
        return blocks, state_hashes(snapshot.block_hash, count)

    def _begin(
        self,
        direction: Literal["load", "save"],
        blocks: Sequence[BlockId],
        hashes: Sequence[BlockHash],
    ) -> _PendingTransfer:
        transfer = Transfer(next(self._ids), direction, tuple(blocks), tuple(hashes))
        pending = _PendingTransfer(transfer, self._config.num_workers, len(blocks))
        self._pending[transfer.id] = pending
        self._new.append(transfer)
        if direction == "load":
            self._load_of.update(dict.fromkeys(hashes, pending))
        return pending

    def _finish_load(self, pending: _PendingTransfer) -> list[RequestState]:
        pool, states, (_, _, blocks, hashes) = (
            self._cache.pool,
            self._cache.states,
            pending.transfer,
        )
        if hit := pending.hit:
            for block, block_hash in zip(blocks[: pending.num_arrived], hashes, strict=False):
                pool.publish(block, block_hash)
            pool.release(blocks)
            self._cache.release(hit.tables)
            num_blocks = pending.num_arrived // len(hit.tables)
            self._totals["loaded"] += num_blocks * self._config.block_size
        elif states and pending.snapshot:
            if pending.num_arrived == len(blocks):
                states.pool.publish(*pending.snapshot)
            states.pool.release([pending.snapshot.slot])
        for block_hash in hashes:
            self._load_of.pop(block_hash, None)
        self.num_waiters -= len(pending.waiters)
        return pending.waiters
