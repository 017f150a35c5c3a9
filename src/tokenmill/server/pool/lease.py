"""Who has the memory and the cores. There is no engine here, so the rules can be tested alone."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TypeVar

_Plan = TypeVar("_Plan")

_PATIENCE_SECONDS = 2
"""How long a load waits for a busy model before it looks for one that has become idle. Looking at
once would often unload both, and this is about what a needless load costs."""


@dataclass(eq=False)
class Lease:
    """One stay of a model in memory, from the request that asks for it until it is freed."""

    pinned: bool = False
    idle_timeout: float = math.inf
    size: int = 0
    """Its part of the budget, once it has one."""
    holds: int = 0
    """The requests that use it, or wait for it to load."""
    used_at: float = field(default_factory=time.monotonic)
    is_retired: bool = False
    """It gets no new request, and ends with its last."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when its model is to be freed."""

    @property
    def seconds_left(self) -> float:
        return self.idle_timeout - (0 if self.holds else time.monotonic() - self.used_at)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1
            self.used_at = time.monotonic()
            self.review()

    def review(self) -> None:
        """Retire it if it has been idle for long enough, and end it if it is retired and idle."""
        if not self.holds and (self.is_retired or self.seconds_left <= 0):
            self.end()

    def retire(self) -> None:
        self.is_retired = True
        self.review()

    def end(self) -> None:
        self.is_retired = True
        self.ended.set()


class MemoryBudget:
    """Leases get their memory in the order of asking, so none starves.

    One goes ahead of its turn only into free memory that those before it will not need.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._leases: list[Lease] = []
        self._waiting: dict[Lease, int] = {}
        """With the size that each asks for, in the order of asking."""
        self._changed = asyncio.Event()

    async def grant(self, lease: Lease, fit: Callable[[int], tuple[_Plan, int]]) -> _Plan | None:
        """Retire others to make room, and wait until they are freed. Pair it with `release`.

        `fit` is told the most that the lease could ever get, and gives a plan and its size or
        raises. None means that the requests for the lease left while it waited.
        """
        self._waiting[lease] = 0
        try:
            while lease.holds or lease.pinned:
                ahead = list(takewhile(lambda each: each is not lease, self._waiting))
                pinned = _sum([each for each in self._leases if each.pinned])
                pinned += sum(self._waiting[each] for each in ahead if each.pinned)
                plan, size = fit(self.total - pinned)
                self._waiting[lease] = size
                if not ahead:
                    self._make_room(size)
                promised = _sum([each for each in self._leases if not each.is_retired])
                promised += sum(self._waiting[each] for each in ahead)
                if max(_sum(self._leases), promised) + size <= self.total:
                    lease.size = size
                    self._leases.append(lease)
                    return plan
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self._changed.wait()
            return None
        finally:
            del self._waiting[lease]
            self._wake_waiting()

    def release(self, lease: Lease) -> None:
        if lease in self._leases:
            self._leases.remove(lease)
            self._wake_waiting()

    def _make_room(self, size: int) -> None:
        in_use = [each for each in self._leases if not each.ended.is_set()]
        for victim in _victims(in_use, _sum(in_use) + size - self.total):
            victim.retire()

    def _wake_waiting(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _victims(leases: Sequence[Lease], shortfall: int) -> list[Lease]:
    """The least recently used idle ones. If those are too few, busy ones too, retired first."""
    candidates = [each for each in leases if not each.pinned]
    victims = sorted(candidates, key=lambda c: (c.holds > 0, not c.is_retired, c.used_at))
    for lease in victims[::-1]:  # From the last choice back, spare each that is not needed.
        if _sum(victims) - lease.size >= shortfall:
            victims.remove(lease)
    return victims


def _sum(leases: Sequence[Lease]) -> int:
    return sum(lease.size for lease in leases)


def share_cores(cores: int, wanted: Sequence[int]) -> list[int]:
    """Equal parts, except that what one does not want goes to the others. Each gets at least 1."""
    shares = list(wanted)
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = max(1, min(wanted[index], cores // (len(wanted) - done)))
        cores -= shares[index]
    return shares
