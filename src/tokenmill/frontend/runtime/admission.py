"""Bounds the sequences that an `AsyncLLM` holds, from before tokenizing to the last output."""

import threading
from dataclasses import dataclass
from typing import Self

from tokenmill.errors import InvalidRequestError, OverloadedError
from tokenmill.frontend.runtime.observation import Arrival


class Capacity:
    """Safe to use from several threads."""

    def __init__(self, limit: int) -> None:
        self.held = 0
        self._limit = limit
        self._lock = threading.RLock()  # The garbage collector may give places back at any point.

    def acquire(self, count: int) -> None:
        if count > self._limit:
            raise InvalidRequestError(
                f"this request has {count} sequences (its inputs times n), but "
                f"max_num_queued_reqs allows {self._limit} at once; split it"
            )
        with self._lock:
            if self.held + count > self._limit:
                raise OverloadedError(
                    f"the queue is full: {self.held} sequences are unfinished, this request has "
                    f"{count}, and max_num_queued_reqs is {self._limit}; try again later"
                )
            self.held += count

    def release(self, count: int) -> None:
        with self._lock:
            self.held -= count


class Places:
    """Room for some sequences, until it is released or dropped. Public as a context manager."""

    __slots__ = ("_capacity", "_count", "_shares")

    def __init__(self, capacity: Capacity, count: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._shares: list[Places] = []
        capacity.acquire(count)
        self._count = count

    def share(self, count: int) -> "Places":
        """Hand over `count` places. Any that are lacking are taken as by a new request."""
        moved = min(count, self._count)
        share = Places(self._capacity, count - moved)
        share._count = count
        self._count -= moved
        self._shares.append(share)
        return share

    def release(self) -> None:
        count, self._count = self._count, 0
        self._capacity.release(count)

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
