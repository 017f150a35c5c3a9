"""Each request's block tables: prefix hits, growth, sliding windows and release."""

from collections.abc import Sequence

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.step import BlockCopy
from tokenmill.messages.transfer import BlockHash, BlockId
from tokenmill.scheduler.blocks import BlockPool, in_group
from tokenmill.scheduler.state import RequestState, Run, Table

_UNSEEN = BlockId(0)
"""Fills the table before a window. No query reads it."""


class PagedCache:
    """A request has one table for each group of layers, and all tables draw on one pool.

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
        """The blocks that the plan in the making fills, each with its parent and its tokens."""

    def reusable(self, state: RequestState) -> int:
        """How many positions may come from the cache: those before the first with needed logits."""
        if not self._caches_prefixes:
            return 0
        return state.unscored.start if state.unscored else len(state.tokens) - 1

    def find_hits(self, state: RequestState) -> list[Table]:
        """Tables for the longest prefix that every group can go on from. Nothing is held yet."""
        size, pool = self._size, self.pool
        count = self.reusable(state) // size
        whole: dict[int, list[BlockId]] = {}
        for group, window in enumerate(self._windows):
            if window is None:
                hashes = (in_group(hash_, group) for hash_ in state.block_hashes(0, count, size))
                whole[group] = pool.find_prefix(hashes)
                count = len(whole[group])
        tables: list[Table] = []
        while len(tables) < len(self._windows):
            group = len(tables)
            if group in whole:
                tables.append(Table(whole[group][:count]))
                continue
            first = self._first_seen(group, count * size)
            hashes = (in_group(hash_, group) for hash_ in state.block_hashes(first, count, size))
            found = pool.find_prefix(hashes)
            tables.append(Table([_UNSEEN] * first + found, first))
            if first + len(found) < count:  # No prefix that ends after this miss can do without it.
                count, tables = first + len(found), []
        return tables

    def start(self, state: RequestState, hits: list[Table]) -> Run:
        """Hold the hits, and begin the block after them. There must be room."""
        size, count = self._size, len(hits[0].blocks)
        self.pool.hold(held_blocks(hits))
        run = Run(hits, count * size, len(state.tokens), count, state.unscored)
        targets = [self.pool.allocate() for _ in hits]
        for table, target in zip(hits, targets, strict=True):
            table.blocks.append(target)

        # Where the common prefix ends within a block, that is copied since it cannot be shared.
        parent = state.parent_hash(count, size)
        tokens = state.tokens[run.cursor : min(run.cursor + size, self.reusable(state))]
        found = (self.pool.find_partial_hit(in_group(parent, g), tokens) for g in range(len(hits)))
        partial_hits = [hit for hit in found if hit]
        if len(partial_hits) == len(hits):
            self._copies += map(BlockCopy, (source for source, _ in partial_hits), targets)
            run.cursor += min(length for _, length in partial_hits)
        return run

    def slide(self, run: Run) -> None:
        """Give back the blocks that no position from the cursor on can see."""
        for group, table in enumerate(run.tables):
            first = self._first_seen(group, run.cursor)
            if first > table.first:
                self.pool.release(table.blocks[table.first : first])
                table.first = first

    def count_lacking(self, state: RequestState, run: Run, end: int) -> int:
        return sum(self._lacking(state, run, end))

    def grow(self, state: RequestState, run: Run, end: int) -> tuple[tuple[BlockId, ...], ...]:
        """Cover the positions before `end`. Return what the workers must add to each table."""
        news = []
        for table, lacking in zip(run.tables, self._lacking(state, run, end), strict=True):
            table.blocks += (self.pool.allocate() for _ in range(lacking))
            news.append(tuple(table.blocks[table.num_sent :]))
            table.num_sent = len(table.blocks)
        run.room = min(table.num_sent for table in run.tables) * self._size
        return tuple(news)

    def publish(self, state: RequestState, run: Run) -> list[tuple[BlockId, BlockHash]]:
        """Offer the blocks that are full of verified tokens once the latest span has run."""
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

    def release(self, tables: Sequence[Table]) -> None:
        for table in tables:
            self.pool.release(table.blocks[table.first :])

    def end_plan(self) -> tuple[BlockCopy, ...]:
        """The plan's copies. They run before its spans, so only later plans may copy from those."""
        for filled in self._filled:
            self.pool.mark_computed(*filled)
        self._filled.clear()
        copies = tuple(self._copies)
        self._copies.clear()
        return copies

    def _first_seen(self, group: int, position: int) -> int:
        window = self._windows[group]
        return 0 if window is None else max(0, position + 1 - window) // self._size

    def _lacking(self, state: RequestState, run: Run, end: int) -> list[int]:
        whole = max(end, len(state.tokens))
        return [
            max(0, -(-(end if window else whole) // self._size) - len(table.blocks))
            for window, table in zip(self._windows, run.tables, strict=True)
        ]


def held_blocks(tables: Sequence[Table]) -> list[BlockId]:
    return [block for table in tables for block in table.blocks[table.first :]]
