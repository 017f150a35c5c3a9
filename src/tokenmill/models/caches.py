"""Lays out the caches that a model's mixers declare over one pool of blocks.

A mixer takes one place for its keys and values, or as many as hold the bytes of its rows. Places
with one window are sorted into groups, each with its own block table. The j-th places of all groups
share cache j, so a block is the same size whichever group takes it.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.ops import CachePlace, CacheSpec
from tokenmill.models.parts import PagedCache

Needs = Sequence[PagedCache | None]
"""What each mixer of a model declares."""

_MOST_GROUPS = 8
"""Smaller groups would waste less, but the scheduler keeps a table for each."""
_SLACK = 1.1
"""The memory, over the least possible, that fewer groups may cost."""


@dataclass(frozen=True)
class CacheLayout:
    """The same for every shard, since they all follow one scheduler's block tables."""

    windows: tuple[int | None, ...]
    """Of each group."""
    places: Sequence[Sequence[CachePlace]]
    """Of each mixer."""

    @classmethod
    def of(cls, needs: Needs, context_length: int, *, is_scratch: bool) -> "CacheLayout":
        """`is_scratch`: no later step reads the cache, so each layer overwrites the one before."""
        names = [need.name if need else None for need in needs]
        owners = [names.index(name) if name else index for index, name in enumerate(names)]
        counts = [_count_places(n, needs) if owners[i] == i else 0 for i, n in enumerate(needs)]
        windows = [
            need.window for need, n in zip(needs, counts, strict=True) for _ in range(n) if need
        ]
        groups: tuple[int | None, ...] = (None,)
        places = [CachePlace(0)] * len(windows)
        if windows and not is_scratch:
            groups, places = lay_out(windows, context_length)
        starts = list(itertools.accumulate(counts, initial=0))
        return cls(groups, [places[starts[owner] : starts[owner + 1]] for owner in owners])

    def for_shard(
        self, needs: Needs, mixers: range
    ) -> tuple[list[CacheSpec], list[list[CachePlace]]]:
        """The caches of the stage that holds `mixers`, and their places in those.

        `needs` are one rank's, for the whole model.
        """
        numbers: dict[tuple[int, CacheSpec], int] = {}
        places: list[list[CachePlace]] = []
        for index in mixers:
            places.append([])
            for place in self.places[index]:
                key = place.cache, _spec(needs[index], needs)
                places[-1].append(CachePlace(numbers.setdefault(key, len(numbers)), place.group))
        return [spec for _, spec in numbers], places


def _spec(need: PagedCache | None, needs: Needs) -> CacheSpec:
    """Rows go into caches that are shaped like the first attention layer's, so that all share."""
    layouts = [each.layout for each in (need, *needs) if each]
    specs = (layout for layout in layouts if isinstance(layout, CacheSpec))
    widest = max((layout for layout in layouts if isinstance(layout, int)), default=0)
    return next(specs, CacheSpec(1, -(-widest // 2)))


def _count_places(need: PagedCache | None, needs: Needs) -> int:
    if need is None:
        return 0
    return 1 if isinstance(need.layout, CacheSpec) else -(-need.layout // _spec(need, needs).width)


def lay_out(
    windows: Sequence[int | None], context_length: int
) -> tuple[tuple[int | None, ...], list[CachePlace]]:
    """From each place's window to each group's window, and the places."""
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
