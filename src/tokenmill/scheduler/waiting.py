"""The line of requests that hold no blocks."""

import heapq

from tokenmill.scheduler.state import Rank, RequestState


class WaitingQueue:
    """Requests by rank. Every operation, removal from the middle too, is O(log n) amortized."""

    def __init__(self) -> None:
        self._states: dict[Rank, RequestState] = {}
        self._heap: list[Rank] = []
        """The ranks in `_states`, and stale ones below the top."""

    def __len__(self) -> int:
        return len(self._states)

    def __contains__(self, state: RequestState) -> bool:
        return state.rank in self._states

    def first(self) -> RequestState:
        return self._states[self._heap[0]]

    def push(self, state: RequestState) -> None:
        self._states[state.rank] = state
        heapq.heappush(self._heap, state.rank)

    def remove(self, state: RequestState) -> None:
        del self._states[state.rank]
        if len(self._heap) > 2 * len(self._states):
            self._heap = list(self._states)
            heapq.heapify(self._heap)
        while self._heap and self._heap[0] not in self._states:
            heapq.heappop(self._heap)
