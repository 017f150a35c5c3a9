"""Who goes next. Requests that wait here hold no blocks.

The queue is shared between groups, each the sequences of one client request. A group is served a
quantum of sequences at a time: up to that many, it is first come, first served. Beyond that it goes
to the back after each quantum, and behind every group that has fewer quanta running.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable

from tokenmill.messages.request import EngineRequest, RequestId
from tokenmill.scheduler.heap import Heap
from tokenmill.scheduler.state import Group, QueueKey, RequestState

_ADMISSIONS_PER_EPOCH = 128
"""A group that gets nothing while this many other sequences start is starving."""
_ESTIMATES_PER_STEP = 16
"""Each one looks a prompt up in the prefix cache."""


class WaitingQueue:
    def __init__(self, quantum: int) -> None:
        self.quantum = quantum
        self.epoch = 0
        self._num_admissions = 0
        self._num_waiting = 0
        self._clock = itertools.count()
        self._groups: dict[tuple[RequestId, int], Group] = {}
        """All with an unfinished sequence, oldest first."""
        # These hold only groups with a sequence that waits, and go by the first such sequence.
        self._in_turn = Heap[Group]()
        self._by_work = Heap[Group]()
        self._unestimated: OrderedDict[Group, None] = OrderedDict()
        self.unserved: set[Group] = set()
        """The groups that wait, and have nothing running."""

    def __len__(self) -> int:
        return self._num_waiting

    def __contains__(self, state: RequestState) -> bool:
        return state in state.group.waiting

    def join(self, request: EngineRequest, priority: int) -> tuple[Group, int]:
        """A new sequence's group and its number in order of arrival. Pair it with `leave`."""
        name = request.id if request.group is None else request.group, priority
        arrival = next(self._clock)
        if name not in self._groups:
            self._groups[name] = Group(name, priority, arrival, self.epoch)
        self._groups[name].num_unfinished += 1
        return self._groups[name], arrival

    def leave(self, state: RequestState) -> None:
        state.group.num_unfinished -= 1
        if not state.group.num_unfinished:
            del self._groups[state.group.name]

    def push(self, state: RequestState) -> None:
        self._num_waiting += 1
        self._place(state)

    def remove(self, state: RequestState) -> None:
        self._num_waiting -= 1
        state.group.waiting.discard(state)
        self.update(state.group)

    def key_of(self, state: RequestState) -> QueueKey:
        group = state.group
        return QueueKey(
            -math.inf if state.is_overdue else group.priority,
            group.num_running // self.quantum,
            group.turn if state.turn is None else state.turn,
            state.arrival,
        )

    def first(self) -> RequestState | None:
        return self._in_turn.first().waiting.first() if self._in_turn else None

    def set_aside(self, group: Group) -> None:
        """Hide a group from `first` until its next `update`."""
        self._in_turn.discard(group)

    def shortest(self) -> tuple[RequestState, float] | None:
        """Of the groups with the fewest quanta running, the next sequence with the least work."""
        if not self._by_work:
            return None
        group = self._by_work.first()
        assert group.estimate
        return group.estimate

    def estimate(self, work_of: Callable[[RequestState], float | None]) -> None:
        """Let `shortest` know some more sequences, newest first. None means to ask again later."""
        for group in list(itertools.islice(reversed(self._unestimated), _ESTIMATES_PER_STEP)):
            state = group.waiting.first()
            if (work := work_of(state)) is None:
                self._unestimated.move_to_end(group, last=False)
            else:
                del self._unestimated[group]
                group.estimate = state, work
                self.update(group)

    def forget_estimate(self, state: RequestState) -> None:
        state.group.estimate = None
        self.update(state.group)

    def count_start(self, state: RequestState) -> None:
        group = state.group
        group.num_running += 1
        self._num_admissions += 1
        if state.turn is None:
            state.turn = group.turn
            group.num_started += 1
            if group.num_started % self.quantum == 0:
                group.turn = next(self._clock)
        self.update(group)

    def count_stop(self, state: RequestState) -> None:
        state.group.num_running -= 1
        self.update(state.group)

    def find_starving(self) -> Group | None:
        """At the end of each epoch, the oldest group that had no span in it."""
        if self._num_admissions < _ADMISSIONS_PER_EPOCH:
            return None
        self._num_admissions, self.epoch = 0, self.epoch + 1
        idle = (group for group in self._groups.values() if group.last_epoch < self.epoch - 1)
        return next((group for group in idle if group.num_running or group.waiting), None)

    def promote(self, state: RequestState) -> None:
        state.is_overdue = True
        self._place(state)

    def _place(self, state: RequestState) -> None:
        state.group.waiting.put(state, (not state.is_overdue, state.arrival))
        self.update(state.group)

    def update(self, group: Group) -> None:
        """Put a group in its place, after any change to it."""
        if group.waiting and not group.num_running:
            self.unserved.add(group)
        else:
            self.unserved.discard(group)
        if not group.waiting:
            group.estimate = None
            self._in_turn.discard(group)
            self._by_work.discard(group)
            self._unestimated.pop(group, None)
            return
        state = group.waiting.first()
        key = self.key_of(state)
        self._in_turn.put(group, key)
        if group.estimate and group.estimate[0] is state:
            self._by_work.put(group, (key.tier, group.estimate[1], key.arrival))
        else:
            group.estimate = None
            self._by_work.discard(group)
            self._unestimated.setdefault(group)
