"""The slots of recurrent state: each running request's, and the snapshots that hits start from.

A span starts from one slot, and may write the state after any of its tokens to another. So neither
a snapshot, nor a hit, nor a rejected draft copies anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.step import Span, StateMoves, StateSlot
from tokenmill.messages.transfer import BlockHash
from tokenmill.scheduler.blocks import Pool
from tokenmill.scheduler.state import RequestState, Run, RunSlots

_REWRITTEN_TOKENS = 8
"""A template may rewrite this many of a prompt's last tokens in the next turn, such as the
`<think>` that it puts before a reply."""


class Snapshot(NamedTuple):
    slot: StateSlot
    block_hash: BlockHash
    """Of the last block that the state has seen."""


class StateCache:
    """A snapshot is taken at the end of a prompt, at the end of a reply, and where prompts part.

    Nobody knows where a reply will end, so a request keeps its state at the latest full block, and
    publishes that when it leaves the batch. A snapshot is skipped if there is no slot for it.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.pool = Pool(config.limits.num_state_slots, StateSlot)
        self._size = config.block_size
        self._reserve = config.num_snapshot_slots
        self._caches_prefixes = self._reserve > 0
        self._read: list[StateSlot] = []
        """The sources of the current plan, held so that none of its other spans writes there."""
        self._written: list[Snapshot] = []

    @property
    def num_spare(self) -> int:
        """The slots that drafts and replies' snapshots may take."""
        return max(0, self.pool.num_free - self._reserve)

    def find(self, state: RequestState, count: int) -> tuple[int, StateSlot | None]:
        """The latest snapshot within `count` blocks, with its number of blocks."""
        while count and self._caches_prefixes:
            if found := self.pool.find_prefix([state.parent_hash(count, self._size)]):
                return count, found[0]
            count -= 1
        return 0, None

    def has_room_beside(self, snapshot: StateSlot | None) -> bool:
        return self.pool.num_free > self.pool.count_free(_listed(snapshot))

    def start(
        self, state: RequestState, snapshot: StateSlot | None, position: int, num_matched: int
    ) -> RunSlots:
        """`num_matched` blocks of the prompt were cached, so there it parts from an earlier one."""
        self.pool.hold(_listed(snapshot))
        length, size = len(state.request.prompt), self._size
        points = {num_matched, (length - 1) // size, (length - _REWRITTEN_TOKENS) // size}
        if media := state.request.media:  # Another question about the same images parts here.
            points.add(media[-1].end // size)
        return RunSlots(
            self.pool.allocate(), snapshot, position, {count * size for count in points}
        )

    def reserve_drafts(self, slots: RunSlots, count: int) -> None:
        """There must be that many spare slots."""
        slots.drafted += (self.pool.allocate() for _ in range(count))

    def plan(self, state: RequestState, run: Run, span: Span) -> tuple[StateMoves, list[Snapshot]]:
        """Once the plan has all its spans: where this one's states go, and its new snapshots."""
        slots, end = run.slots, span.end - len(span.drafts)
        assert slots is not None
        source = slots.source
        self._read += _listed(source)
        targets: dict[int, StateSlot] = {}
        taken = []
        if self._caches_prefixes and run.publishes and end // self._size > span.start // self._size:
            for point in sorted(point for point in slots.points if span.start < point <= end):
                name = state.parent_hash(point // self._size, self._size)
                if self.pool.num_free and not self.pool.find_prefix([name]):
                    targets[point] = self.pool.allocate()
                    taken.append(Snapshot(targets[point], name))
            self._keep_latest(slots, end - end % self._size, targets)
        self._written += taken
        slots.source, slots.position = targets.setdefault(end, slots.own), end
        self.pool.hold([slots.source])
        targets.update(enumerate(slots.drafted if span.drafts else (), end + 1))
        return StateMoves(source, tuple(targets.items())), taken

    def end_plan(self) -> None:
        """The plan's snapshots can be hit from the next plan on."""
        for slot, name in self._written:
            self.pool.publish(slot, name)
        self.pool.release([*(slot for slot, _ in self._written), *self._read])
        self._written.clear()
        self._read.clear()

    def accept(self, slots: RunSlots, count: int) -> None:
        """Go on from the state after this many of the latest span's drafts."""
        accepted, rejected = slots.drafted[:count], slots.drafted[count:]
        slots.drafted = []
        self.pool.release(rejected)
        if not accepted:
            return
        self.pool.release(_listed(slots.source))
        slots.source, slots.position = accepted[-1], slots.position + count
        self.pool.hold([slots.source])
        if (beyond := slots.position % self._size) < count and self._caches_prefixes:
            self.pool.release(_listed(slots.latest))
            slots.latest = accepted.pop(-1 - beyond)
            slots.latest_position = slots.position - beyond
        if slots.source != slots.latest:
            accepted[-1], slots.own = slots.own, accepted[-1]
        self.pool.release(accepted)

    def release(self, state: RequestState, run: Run) -> list[Snapshot]:
        """Returns the snapshot at the request's last full block, if that has been published."""
        slots, published = run.slots, []
        assert slots is not None
        count = slots.latest_position // self._size
        if slots.latest is not None and run.publishes and count <= run.num_published:
            published.append(Snapshot(slots.latest, state.parent_hash(count, self._size)))
            self.pool.publish(*published[0])
        self.pool.release([slots.own, *_listed(slots.source, slots.latest), *slots.drafted])
        return published

    def _keep_latest(self, slots: RunSlots, position: int, targets: dict[int, StateSlot]) -> None:
        is_crowded = self.pool.num_free < self._reserve
        if position in targets or is_crowded:
            self.pool.release(_listed(slots.latest))
            slots.latest = None
        elif slots.latest is None and self.num_spare:
            slots.latest = self.pool.allocate()
        if slots.latest is not None:
            targets[position], slots.latest_position = slots.latest, position


def _listed(*slots: StateSlot | None) -> Sequence[StateSlot]:
    return [slot for slot in slots if slot is not None]
