"""Each request's block tables: prefix hits, growth, sliding windows and release."""

from collections.abc import Sequence

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.step import BlockCopy
from tokenmill.messages.transfer import BlockHash, BlockId
from tokenmill.scheduler.blocks import BlockPool, in_group
from tokenmill.scheduler.state import BlockTable, RequestState, Run

_NULL_BLOCK = BlockId(0)
"""Fills a block table's entries before the sliding window. No query reads it."""


class KVCacheManager:
    """A request has a block table for each KV cache group, and all tables share one pool.

    A table without a window takes blocks for the whole prompt at admission. One with a window takes
    them span by span, and gives back those that no later position can see.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.pool = BlockPool(config.num_blocks)
        self._size = config.block_size
        self._windows = config.rules.windows
        self._caches_prefixes = config.caches_prefixes
        self._copies: list[BlockCopy] = []
        self._filled: list[tuple[BlockId, BlockHash, list[int]]] = []
        """The blocks that the current plan fills, each with its parent's hash and its tokens."""

    def reusable(self, state: RequestState) -> int:
        """How many positions may come from the cache: up to the first whose logits are needed."""
        if not self._caches_prefixes:
            return 0
        return state.unscored.start if state.unscored else len(state.tokens) - 1

    def find_hits(self, state: RequestState) -> list[BlockTable]:
        """Block tables for the longest prefix that is cached in every group. It holds no block."""
        size, pool = self._size, self.pool
        count = self.reusable(state) // size
        whole: dict[int, list[BlockId]] = {}
        for group, window in enumerate(self._windows):
            if window is None:
                hashes = (in_group(hash_, group) for hash_ in state.block_hashes(0, count, size))
                whole[group] = pool.find_prefix(hashes)
                count = len(whole[group])
        tables: list[BlockTable] = []
        while len(tables) < len(self._windows):
            group = len(tables)
            if group in whole:
                tables.append(BlockTable(whole[group][:count]))
                continue
            first = self._first_visible_block(group, count * size)
            hashes = (in_group(hash_, group) for hash_ in state.block_hashes(first, count, size))
            found = pool.find_prefix(hashes)
            tables.append(BlockTable([_NULL_BLOCK] * first + found, first))
            if first + len(found) < count:  # A miss: start again with the prefix before it.
                count, tables = first + len(found), []
        return tables

    def start(self, state: RequestState, hits: list[BlockTable]) -> Run:
        """Hold the cached blocks, and allocate the next block of each table. There must be room."""
        size, count = self._size, len(hits[0].blocks)
        self.pool.hold(held_blocks(hits))
        run = Run(hits, count * size, len(state.tokens), count, state.unscored)
        targets = [self.pool.allocate() for _ in hits]
        for table, target in zip(hits, targets, strict=True):
            table.blocks.append(target)

        # A partial hit: the common prefix ends within a block, which must be copied, not shared.
        parent = state.parent_hash(count, size)
        tokens = state.tokens[run.cursor : min(run.cursor + size, self.reusable(state))]
        found = (self.pool.find_partial_hit(in_group(parent, g), tokens) for g in range(len(hits)))
        partial_hits = [hit for hit in found if hit]
        if len(partial_hits) == len(hits):
            self._copies += map(BlockCopy, (source for source, _ in partial_hits), targets)
            run.cursor += min(length for _, length in partial_hits)
        return run

    def slide(self, run: Run) -> None:
        """Release the blocks that have left the sliding window at the cursor."""
        for group, table in enumerate(run.tables):
            first = self._first_visible_block(group, run.cursor)
            if first > table.first:
                self.pool.release(table.blocks[table.first : first])
                table.first = first

    def count_missing_blocks(self, state: RequestState, run: Run, end: int) -> int:
        return sum(self._missing_blocks(state, run, end))

    def grow(self, state: RequestState, run: Run, end: int) -> tuple[tuple[BlockId, ...], ...]:
        """Allocate blocks up to position `end`. Return what the workers must add to each table."""
        new_blocks = []
        for table, missing in zip(run.tables, self._missing_blocks(state, run, end), strict=True):
            table.blocks += (self.pool.allocate() for _ in range(missing))
            new_blocks.append(tuple(table.blocks[table.num_sent :]))
            table.num_sent = len(table.blocks)
        run.capacity = min(table.num_sent for table in run.tables) * self._size
        return tuple(new_blocks)

    def publish(self, state: RequestState, run: Run) -> list[tuple[BlockId, BlockHash]]:
        """Add to the prefix cache the blocks that the latest span fills with verified tokens."""
        size, first = self._size, run.num_published
        run.num_published = stop = min(run.cursor, len(state.tokens)) // size
        if not (self._caches_prefixes and run.publishes):
            return []
        published = []
        parent = state.parent_hash(first, size)
        for index, block_hash in enumerate(state.block_hashes(first, stop, size), first):
            tokens = state.tokens[index * size : (index + 1) * size]
            for group, table in enumerate(run.tables):
                if index >= table.first:
                    block, name = table.blocks[index], in_group(block_hash, group)
                    self.pool.publish(block, name)
                    self._filled.append((block, in_group(parent, group), tokens))
                    published.append((block, name))
            parent = block_hash
        return published

    def release(self, tables: Sequence[BlockTable]) -> None:
        for table in tables:
            self.pool.release(table.blocks[table.first :])

    def end_plan(self) -> tuple[BlockCopy, ...]:
        """Return the plan's block copies.

        Copies run before spans, so a block that this plan fills can be a source only in later ones.
        """
        for filled in self._filled:
            self.pool.mark_computed(*filled)
        self._filled.clear()
        copies = tuple(self._copies)
        self._copies.clear()
        return copies

    def _first_visible_block(self, group: int, position: int) -> int:
        window = self._windows[group]
        return 0 if window is None else max(0, position + 1 - window) // self._size

    def _missing_blocks(self, state: RequestState, run: Run, end: int) -> list[int]:
        whole = max(end, len(state.tokens))
        return [
            max(0, -(-(end if window else whole) // self._size) - len(table.blocks))
            for window, table in zip(self._windows, run.tables, strict=True)
        ]


def held_blocks(tables: Sequence[BlockTable]) -> list[BlockId]:
    return [block for table in tables for block in table.blocks[table.first :]]
