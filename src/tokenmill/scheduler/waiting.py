"""The queue of requests that wait to be admitted. They hold no blocks."""

import heapq

from tokenmill.scheduler.state import QueueKey, RequestState


class WaitingQueue:
    """Requests by queue key. Every operation, even removal, is O(log n) amortized."""

    def __init__(self) -> None:
        self._states: dict[QueueKey, RequestState] = {}
        self._heap: list[QueueKey] = []
        """The keys in `_states`, and removed ones that have not reached the top yet."""

    def __len__(self) -> int:
        return len(self._states)

    def __contains__(self, state: RequestState) -> bool:
        return state.queue_key in self._states

    def first(self) -> RequestState:
        return self._states[self._heap[0]]

    def push(self, state: RequestState) -> None:
        self._states[state.queue_key] = state
        heapq.heappush(self._heap, state.queue_key)

    def remove(self, state: RequestState) -> None:
        del self._states[state.queue_key]
        if len(self._heap) > 2 * len(self._states):
            self._heap = list(self._states)
            heapq.heapify(self._heap)
        while self._heap and self._heap[0] not in self._states:
            heapq.heappop(self._heap)
