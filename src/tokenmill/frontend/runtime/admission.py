"""Bounds the requests that an `AsyncLLM` holds, from before tokenizing to the last output."""

import threading
from dataclasses import dataclass
from typing import Self

from tokenmill.errors import InvalidRequestError, OverloadedError
from tokenmill.frontend.runtime.group import SequenceGroup
from tokenmill.frontend.runtime.observation import Arrival


class Capacity:
    """A request is refused once the others hold `limit` sequences, counting no more of each than
    it has itself. So `limit` requests of one sequence fit, whatever larger ones there are.

    The k-th largest request then has under `limit / (k - 1)` sequences, so that all together have
    at most `limit * (2 + ln limit)`. Safe to use from several threads.
    """

    def __init__(self, limit: int) -> None:
        self.held = 0
        """Sequences."""
        self._limit = limit
        self._sizes: dict[SequenceGroup, int] = {}
        self._lock = threading.RLock()  # The garbage collector may give places back at any point.

    def acquire(self, group: SequenceGroup, count: int) -> None:
        if not count:
            return
        with self._lock:
            size = self._sizes.get(group, 0) + count
            if size > self._limit:
                raise InvalidRequestError(
                    f"this request has {size} sequences (its inputs times n), but "
                    f"max_num_queued_reqs allows {self._limit} at once; split it"
                )
            if self.held >= self._limit and self._is_full_for(group, size):
                raise OverloadedError(
                    f"the queue is full: {len(self._sizes)} requests with {self.held} sequences "
                    f"are unfinished, this one has {size}, and max_num_queued_reqs is "
                    f"{self._limit}; try again later"
                )
            self._sizes[group] = self._sizes.get(group, 0) + count
            self.held += count

    def release(self, group: SequenceGroup, count: int) -> None:
        if not count:
            return
        with self._lock:
            self.held -= count
            self._sizes[group] -= count
            if not self._sizes[group]:
                del self._sizes[group]

    def _is_full_for(self, group: SequenceGroup, size: int) -> bool:
        if len(self._sizes) - (group in self._sizes) >= self._limit:
            return True  # The usual overload, which must be quick to refuse.
        others = self._sizes.copy()
        others.pop(group, None)
        return sum([min(other, size) for other in others.values()]) >= self._limit


class Places:
    """Room for some sequences, until it is released or dropped. Public as a context manager."""

    __slots__ = ("_capacity", "_count", "_shares", "group")

    def __init__(self, capacity: Capacity, group: SequenceGroup, count: int) -> None:
        self._capacity = capacity
        self.group = group
        self._count = 0
        self._shares: list[Places] = []
        capacity.acquire(group, count)
        self._count = count

    def share(self, count: int) -> "Places":
        """Hand over `count` places. Any that are lacking are added to the request, if they fit."""
        moved = min(count, self._count)
        share = Places(self._capacity, self.group, count - moved)
        share._count = count
        self._count -= moved
        self._shares.append(share)
        return share

    def release(self) -> None:
        count, self._count = self._count, 0
        self._capacity.release(self.group, count)

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Shares outlive the block, unless it fails: a traceback would keep them alive."""
        shares, self._shares = self._shares, []
        for places in (self, *shares) if failure else (self,):
            places.release()


@dataclass
class Ticket:
    """Lets a prepared request run once. Dropping it frees its places."""

    places: Places
    arrival: Arrival
    is_used: bool = False
