"""A priority queue whose items can be moved and removed."""

import heapq
from typing import Generic, TypeAlias, TypeVar

_Item = TypeVar("_Item")

Key: TypeAlias = tuple[float, ...]


class Heap(Generic[_Item]):
    """No two items may have equal keys. Every operation is O(log n) amortized."""

    __slots__ = ("_heap", "_item_at", "_key_of")

    def __init__(self) -> None:
        self._key_of: dict[_Item, Key] = {}
        self._item_at: dict[Key, _Item] = {}
        self._heap: list[Key] = []
        """The items' keys, and removed ones that have not reached the top yet."""

    def __len__(self) -> int:
        return len(self._key_of)

    def __contains__(self, item: _Item) -> bool:
        return item in self._key_of

    def first(self) -> _Item:
        return self._item_at[self._heap[0]]

    def put(self, item: _Item, key: Key) -> None:
        if self._key_of.get(item) != key:
            self.discard(item)
            self._key_of[item], self._item_at[key] = key, item
            heapq.heappush(self._heap, key)

    def discard(self, item: _Item) -> None:
        if item not in self._key_of:
            return
        del self._item_at[self._key_of.pop(item)]
        if len(self._heap) > 2 * len(self._item_at):
            self._heap = list(self._item_at)
            heapq.heapify(self._heap)
        while self._heap and self._heap[0] not in self._item_at:
            heapq.heappop(self._heap)
