"""Prefix-aware routing: a request goes to the replica with its prefix, unless that is too busy."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import takewhile

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.media import cache_keys
from tokenmill.messages.request import EngineRequest

_TOKENS_PER_REQUEST = 64
"""For each this many tokens of extra cache hits, a replica may exceed the lowest load by one."""
_MAX_EXTRA_LOAD = 8
_MAX_BLOCKS = 2**16
"""The most block hashes that are remembered for each replica."""


class Affinity:
    """Remembers which prompts went where. A stale entry costs time, and never changes a token."""

    def __init__(self, config: SchedulerConfig, num_replicas: int) -> None:
        self._config = config
        self._capacity = min(config.num_blocks, _MAX_BLOCKS) if config.caches_prefixes else 0
        self._cached: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
        self._tie_order = list(range(num_replicas))
        """The replica that was chosen longest ago comes first, and wins ties."""

    def choose(self, request: EngineRequest, loads: Mapping[int, int]) -> int:
        """`loads` counts the unfinished requests of each replica that is alive."""
        blocks = self._hash_blocks(request)
        hits = {replica: self._count_hits(replica, blocks) for replica in self._tie_order}
        alive = [replica for replica in self._tie_order if replica in loads]
        least_loaded = min(alive, key=lambda replica: (loads[replica], -hits[replica]))

        def has_room(replica: int) -> bool:
            extra = min(
                (hits[replica] - hits[least_loaded]) // _TOKENS_PER_REQUEST, _MAX_EXTRA_LOAD
            )
            return loads[replica] <= min(
                loads[least_loaded] + extra, self._config.limits.max_num_seqs - 1
            )

        candidates = [least_loaded, *filter(has_room, alive)]
        chosen = min(candidates, key=lambda replica: (-hits[replica], loads[replica]))
        self._remember(chosen, blocks)
        return chosen

    def forget(self, replica: int) -> None:
        self._cached[replica].clear()

    def _hash_blocks(self, request: EngineRequest) -> list[int]:
        size, prompt = self._config.block_size, cache_keys(request.prompt, request.media)
        parent = hash((request.cache_salt, request.adapter and request.adapter.digest))
        blocks = []
        for start in range(0, min(len(prompt) // size, self._capacity) * size, size):
            parent = hash((parent, *prompt[start : start + size]))
            blocks.append(parent)
        return blocks

    def _count_hits(self, replica: int, blocks: Sequence[int]) -> int:
        cached = takewhile(self._cached[replica].__contains__, blocks)
        return len(list(cached)) * self._config.block_size

    def _remember(self, replica: int, blocks: Sequence[int]) -> None:
        self._tie_order.sort(key=lambda other: other == replica)
        cached = self._cached[replica]
        for block in reversed(blocks):  # A prefix is forgotten from its end.
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > self._capacity:
            cached.popitem(last=False)
