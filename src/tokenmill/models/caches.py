"""Lays layers with different windows out over one pool of blocks.

Layers of one window are sorted into groups, each with its own block table. The j-th layers of all
groups share cache j, so a block is the same size whichever group takes it.
"""

from collections import Counter
from collections.abc import Sequence

from tokenmill.backends.specs import CachePlace

_MOST_GROUPS = 8
"""Smaller groups would waste less, but the scheduler keeps a table for each."""
_SLACK = 1.1
"""The memory, over the least possible, that fewer groups may cost."""


def lay_out(
    windows: Sequence[int | None], context_length: int
) -> tuple[tuple[int | None, ...], list[CachePlace]]:
    """From each layer's window to each group's window, and each layer's place."""
    kept = [window if window and window < context_length else None for window in windows]
    counts = Counter(sorted(kept, key=lambda window: -(window or context_length)))

    def groups(size: int) -> tuple[int | None, ...]:
        return tuple(window for window, count in counts.items() for _ in range(0, count, size))

    def longest_request(size: int) -> int:
        return size * sum(window or context_length for window in groups(size))

    most = max(_MOST_GROUPS, len(counts))
    sizes = [size for size in range(len(kept), 0, -1) if len(groups(size)) <= most]
    enough = _SLACK * min(map(longest_request, sizes))
    chosen = groups(next(size for size in sizes if longest_request(size) <= enough))
    # Dealt in turn, neighbouring layers share caches, so a pipeline stage needs few.
    places = []
    for index, window in enumerate(kept):
        cache, turn = divmod(kept[:index].count(window), chosen.count(window))
        places.append(CachePlace(cache, chosen.index(window) + turn))
    return chosen, places
