"""The running requests, and the seats, blocks and adapter slots that they hold."""

import bisect
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Iterator

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.media import PlacedMedia, overlapping
from tokenmill.messages.request import RequestId
from tokenmill.messages.step import Admission
from tokenmill.scheduler.cache import KVCacheManager
from tokenmill.scheduler.media import EncoderCache
from tokenmill.scheduler.slots import AdapterSlots
from tokenmill.scheduler.state import Hit, QueueKey, RequestState, Run
from tokenmill.scheduler.transfers import Transfers
from tokenmill.scheduler.waiting import WaitingQueue


class RunningBatch:
    def __init__(
        self,
        config: SchedulerConfig,
        queue: WaitingQueue,
        cache: KVCacheManager,
        transfers: Transfers | None,
        totals: Counter[str],
    ) -> None:
        self._config, self._queue, self._totals = config, queue, totals
        self.cache, self._transfers = cache, transfers
        self.slots = AdapterSlots(config.num_adapter_slots)
        self.media = config.media and EncoderCache(config.media, totals)
        self.states: list[RequestState] = []
        """Sorted by queue key."""
        self.runs: dict[RequestId, Run] = {}
        self.releases: list[RequestId] = []
        """Requests that the workers still hold and must drop in the next plan."""

    def room_beside(self, state: RequestState, hit: Hit) -> int | None:
        """The blocks that a waiting request may take besides its hits. None if it needs more."""
        pool, held = self.cache.pool, hit.blocks
        if self.cache.states and not self.cache.states.has_room_beside(hit.snapshot):
            return None
        # A spare block for each table avoids preemption for a block's worth of steps.
        # A request alone needs no margin, and fits once the loads under way have ended.
        margin = (len(self.states) + 1) * len(hit.tables) if self.states else 0
        room = pool.num_free - pool.count_free(held) - margin
        return room if self._config.most_blocks(len(state.tokens)) - len(held) <= room else None

    def start(self, state: RequestState, hit: Hit) -> Admission:
        """Admit a request that has left the waiting queue. There must be room."""
        request = state.request
        run = self.runs[request.id] = self.cache.start(state, hit)
        state.queue_key = self._queue.key_of(state)
        bisect.insort(self.states, state, key=_queue_key)
        self._queue.count_start(state)
        if state.scheduled_at is None:
            state.scheduled_at, state.num_cached_tokens = time.monotonic(), run.cursor
            if self._config.enable_prefix_caching:
                self._totals.update(queries=len(state.tokens), hits=run.cursor)
        slot = self.slots.hold(request.adapter)
        if slot is not None:
            request = dataclasses.replace(request, adapter=None)
        if request.media:
            bare = (PlacedMedia(start, media.without_data()) for start, media in request.media)
            request = dataclasses.replace(request, media=tuple(bare))
        reply = tuple(state.tokens[len(request.prompt) :])
        return Admission(request, reply, slot, state.uses_long_rope)

    def release(self, state: RequestState) -> None:
        """Take a request out of the batch. Its results in flight will be ignored."""
        self._unlist(state)
        run = self.runs.pop(state.request.id)
        if states := self.cache.states:
            filled = self.cache.publish(state, run)  # Its last snapshot needs all blocks before it.
            snapshots = states.release(state, run)
            if self._transfers:
                self._transfers.save(state, filled, hold=True)
                self._transfers.save_snapshots(state, snapshots)
        self.cache.release(run.tables)
        self.slots.release(state.request.adapter)
        self.releases.append(state.request.id)
        self._queue.count_stop(state)

    def preempt(self, state: RequestState) -> None:
        self.release(state)
        self._queue.push(state)
        self._totals["preemptions"] += 1

    def promote(self, state: RequestState) -> None:
        self._unlist(state)
        state.is_overdue, state.queue_key = True, state.queue_key._replace(priority=-math.inf)
        bisect.insort(self.states, state, key=_queue_key)

    def find_surplus(self, waiter: RequestState) -> RequestState | None:
        """The last sequence of a group that is no more urgent, and holds far more than its share.

        That group stays the larger after the swap, so the two cannot take turns at preempting.
        """
        priority = self._queue.key_of(waiter).priority
        fair = max(self._queue.quantum, 2 * waiter.group.num_running + 1)
        for state in reversed(self.states):
            if state.group.num_running > fair and state.queue_key.priority >= priority:
                return None if state.is_overdue else state
        return None

    def begun_media(self) -> Iterator[PlacedMedia]:
        """Those that a running prompt has computed a part of."""
        for state in self.states:
            cursor = self.runs[state.request.id].cursor
            yield from overlapping(state.request.media, cursor, cursor)

    def _unlist(self, state: RequestState) -> None:
        del self.states[bisect.bisect_left(self.states, state.queue_key, key=_queue_key)]


def _queue_key(state: RequestState) -> QueueKey:
    return state.queue_key
