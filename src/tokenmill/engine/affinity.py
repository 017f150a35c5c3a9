"""Which replica gets a request: the one that holds its prefix, unless that one is overloaded."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import takewhile

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.request import EngineRequest

_TOKENS_PER_REQUEST = 64
"""A replica may have one more request than the idlest for each this many tokens that it saves."""
_MAX_LEAD = 8
_MAX_BLOCKS = 2**16
"""Remembered for each replica."""


class Affinity:
    """Remembers which prompts went where. A wrong guess costs time, and never changes a token."""

    def __init__(self, config: SchedulerConfig, num_replicas: int) -> None:
        self._config = config
        self._capacity = min(config.num_blocks, _MAX_BLOCKS) if config.caches_prefixes else 0
        self._held: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
        self._turns = list(range(num_replicas))
        """The replica that was chosen longest ago comes first, and wins ties."""

    def choose(self, request: EngineRequest, loads: Mapping[int, int]) -> int:
        """`loads` has the unfinished requests of each replica that is alive."""
        blocks = self._hash_blocks(request)
        hits = {replica: self._count_hits(replica, blocks) for replica in self._turns}
        alive = [replica for replica in self._turns if replica in loads]
        idlest = min(alive, key=lambda replica: (loads[replica], -hits[replica]))

        def has_room(replica: int) -> bool:
            lead = min((hits[replica] - hits[idlest]) // _TOKENS_PER_REQUEST, _MAX_LEAD)
            return loads[replica] <= min(loads[idlest] + lead, self._config.limits.max_num_seqs - 1)

        willing = [idlest, *filter(has_room, alive)]
        chosen = min(willing, key=lambda replica: (-hits[replica], loads[replica]))
        self._remember(chosen, blocks)
        return chosen

    def _hash_blocks(self, request: EngineRequest) -> list[int]:
        size, prompt = self._config.block_size, request.prompt
        parent = hash((request.cache_salt, request.adapter and request.adapter.digest))
        blocks = []
        for start in range(0, min(len(prompt) // size, self._capacity) * size, size):
            parent = hash((parent, prompt[start : start + size]))
            blocks.append(parent)
        return blocks

    def _count_hits(self, replica: int, blocks: Sequence[int]) -> int:
        held = takewhile(self._held[replica].__contains__, blocks)
        return len(list(held)) * self._config.block_size

    def _remember(self, replica: int, blocks: Sequence[int]) -> None:
        self._turns.sort(key=lambda other: other == replica)
        held = self._held[replica]
        for block in reversed(blocks):  # A prefix is forgotten from its end.
            held[block] = None
            held.move_to_end(block)
        while len(held) > self._capacity:
            held.popitem(last=False)
