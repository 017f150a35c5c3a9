"""The threads in which the engine's process rebuilds constraints."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tokenmill.frontend.runtime.threads import LANE_THREADS, Lane
from tokenmill.messages.request import RequestId


class GrammarLanes:
    """As in preparation, work waits only for other work in its own lane.

    The sequences of one client request take turns in one thread. So the first compiles their
    grammar for all of them, and they leave the lane's other threads to other requests.
    """

    def __init__(self) -> None:
        self._pools = {
            lane: ThreadPoolExecutor(count, "tokenmill-grammars")
            for lane, count in LANE_THREADS.items()
        }
        self._queues: dict[tuple[Lane, RequestId], deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()

    def submit(self, lane: Lane, group: RequestId, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        key = lane, group
        with self._lock:
            if key not in self._queues:
                self._queues[key] = deque()
                self._pools[lane].submit(self._drain, key)
            self._queues[key].append(work)

    def _drain(self, key: tuple[Lane, RequestId]) -> None:
        while True:
            with self._lock:
                if not (queue := self._queues[key]):
                    del self._queues[key]
                    return
                work = queue.popleft()
            work()
