"""Tracks which LoRA adapter is in each of the workers' adapter slots."""

from collections import Counter, OrderedDict

from tokenmill.messages.adapter import Adapter


class AdapterSlots:
    """A new adapter evicts the least recently used one that no running request needs."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slot_of: dict[bytes, int] = {}
        self._users: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, None] = OrderedDict()
        self._loads: list[tuple[int, Adapter]] = []

    def has_room_for(self, adapter: Adapter | None) -> bool:
        return (
            adapter is None or adapter.digest in self._users or len(self._users) < self._num_slots
        )

    def hold(self, adapter: Adapter | None) -> int | None:
        if adapter is None:
            return None
        digest = adapter.digest
        if digest not in self._slot_of:
            slot = len(self._slot_of)
            if slot == self._num_slots:
                slot = self._slot_of.pop(self._idle.popitem(last=False)[0])
            self._slot_of[digest] = slot
            self._loads.append((slot, adapter))
        self._idle.pop(digest, None)
        self._users[digest] += 1
        return self._slot_of[digest]

    def release(self, adapter: Adapter | None) -> None:
        if adapter is None:
            return
        self._users[adapter.digest] -= 1
        if not self._users[adapter.digest]:
            del self._users[adapter.digest]
            self._idle[adapter.digest] = None

    def take_loads(self) -> tuple[tuple[int, Adapter], ...]:
        loads = tuple(self._loads)
        self._loads.clear()
        return loads
