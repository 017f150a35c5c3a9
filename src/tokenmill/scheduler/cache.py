"""Each request's block tables: prefix hits, growth, sliding windows and release."""

from collections.abc import Sequence

from tokenmill.config.sections import SchedulerConfig
from tokenmill.messages.step import BlockCopy, StateSlot
from tokenmill.messages.transfer import BlockHash, BlockId
from tokenmill.scheduler.blocks import BlockPool, in_group
from tokenmill.scheduler.snapshots import StateCache
from tokenmill.scheduler.state import BlockTable, Hit, RequestState, Run

_NULL_BLOCK = BlockId(0)
"""Fills a block table's entries before the sliding window. No query reads it."""
_BLOCKS_BETWEEN_KEPT = 16
"""When memory is short, a hit in a table with a short window is rounded down by fewer blocks."""


class KVCacheManager:
    """A request has a block table for each KV cache group, and all tables share one pool.

    A table without a window takes blocks for the whole prompt at admission. One with a window takes
    them span by span, and gives back those that no later position can see.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.pool = BlockPool(config.num_blocks)
        self.states = StateCache(config) if config.rules.is_recurrent else None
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

    def find_hit(self, state: RequestState) -> Hit:
        """The longest prefix that is cached in every group, and ends in any state's snapshot."""
        size, pool = self._size, self.pool
        count = self.reusable(state) // size
        whole: dict[int, list[BlockId]] = {}
        for group, window in enumerate(self._windows):
            if window is None:
                hashes = (in_group(hash_, group) for hash_ in state.block_hashes(0, count, size))
                whole[group] = pool.find_prefix(hashes)
                count = len(whole[group])
        longest, visible = count, dict[int, list[BlockId]]()
        count, snapshot = self._with_snapshot(state, count)
        while len(whole) + len(visible) < len(self._windows):
            group = next(g for g in range(len(self._windows)) if g not in whole | visible)
            first = self._first_visible_block(group, count * size)
            hashes = (in_group(hash_, group) for hash_ in state.block_hashes(first, count, size))
            visible[group] = found = pool.find_prefix(hashes)
            if first + len(found) < count:  # A miss: start again with the prefix before it.
                (count, snapshot), visible = self._with_snapshot(state, first + len(found)), {}
        tables = {group: BlockTable(blocks[:count]) for group, blocks in whole.items()}
        prompt_end = len(state.request.prompt) // size
        points = count, longest, prompt_end - 1, prompt_end
        for group, found in visible.items():
            first = count - len(found)
            tables[group] = BlockTable([_NULL_BLOCK] * first + found, first, branch_points=points)
        return Hit([tables[group] for group in range(len(tables))], snapshot, longest)

    def start(self, state: RequestState, hit: Hit) -> Run:
        """Hold the cached blocks, and allocate the next block of each table. There must be room."""
        size, count, hits = self._size, hit.num_blocks, hit.tables
        self.pool.hold(hit.blocks)
        run = Run(hits, count * size, len(state.tokens), count, state.unscored)
        targets = [self.pool.allocate() for _ in hits]
        for table, target in zip(hits, targets, strict=True):
            table.blocks.append(target)
        if self.states:
            run.slots = self.states.start(state, hit.snapshot, run.cursor, hit.num_matched)
            return run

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
                self._release_until(first, group, table)

    def count_missing_blocks(self, state: RequestState, run: Run, end: int) -> int:
        return sum(self._missing_blocks(state, run, end))

    def grow(self, state: RequestState, run: Run, end: int) -> tuple[tuple[BlockId, ...], ...]:
        """Allocate blocks up to position `end`. Return what the workers must add to each table."""
        new_blocks = []
        for table, missing in zip(run.tables, self._missing_blocks(state, run, end), strict=True):
            for _ in range(missing):
                table.blocks.append(self.pool.allocate())
            new_blocks.append(tuple(table.blocks[table.num_sent :]))
            table.num_sent = len(table.blocks)
        run.capacity = min([table.num_sent for table in run.tables]) * self._size
        return tuple(new_blocks)

    def add_block(self, run: Run) -> tuple[tuple[BlockId, ...], ...] | None:
        """A quick `grow` for a decode at the run's capacity. None unless there is one table, with
        no window, and a free block."""
        if self._windows != (None,) or not self.pool.num_free:
            return None
        (table,), block = run.tables, self.pool.allocate()
        table.blocks.append(block)
        table.num_sent += 1
        run.capacity += self._size
        return ((block,),)

    def publish(self, state: RequestState, run: Run) -> list[tuple[BlockId, BlockHash]]:
        """Add to the prefix cache the blocks that the latest span fills with verified tokens.

        They are returned even after a reset has kept them out, since a connector's store stays.
        """
        size, first = self._size, run.num_published
        run.num_published = stop = min(run.cursor, len(state.tokens)) // size
        if not self._caches_prefixes:
            return []
        published = []
        parent = state.parent_hash(first, size)
        for index, block_hash in enumerate(state.block_hashes(first, stop, size), first):
            tokens = state.tokens[index * size : (index + 1) * size]
            for group, table in enumerate(run.tables):
                if index < table.first:
                    continue
                block, name, parent_name = table.blocks[index], block_hash, parent
                if group:
                    name, parent_name = in_group(name, group), in_group(parent, group)
                published.append((block, name))
                if run.publishes:
                    self.pool.publish(block, name)
                    if not self.states:  # A state has no partial hits.
                        self._filled.append((block, parent_name, tokens))
            parent = block_hash
        return published

    def release(self, tables: Sequence[BlockTable]) -> None:
        for group, table in enumerate(tables):
            # The next turn of a conversation needs the last full block, and the one after it.
            table.branch_points += (len(table.blocks) - 2, len(table.blocks) - 1)
            self._release_until(len(table.blocks), group, table)

    def end_plan(self) -> tuple[BlockCopy, ...]:
        """Return the plan's block copies.

        Copies run before spans, so a block that this plan fills can be a source only in later ones.
        """
        if self.states:
            self.states.end_plan()
        for filled in self._filled:
            self.pool.mark_computed(*filled)
        self._filled.clear()
        copies = tuple(self._copies)
        self._copies.clear()
        return copies

    def forget_all(self) -> None:
        self.pool.forget_all()
        if self.states:
            self.states.pool.forget_all()

    def _with_snapshot(self, state: RequestState, count: int) -> tuple[int, StateSlot | None]:
        return self.states.find(state, count) if self.states else (count, None)

    def _release_until(self, stop: int, group: int, table: BlockTable) -> None:
        """A hit needs only one block of a window that fits in a block, such as a convolution's.

        So most such blocks are never hit, and must not push whole prefixes out of the cache.
        """
        window, blocks = self._windows[group], table.blocks[table.first : stop]
        if window is not None and window <= self._size:
            # A hit ends with the block before a branch point, and a partial hit copies the next.
            kept = {index for point in table.branch_points for index in (point - 1, point)}
            likely: list[BlockId] = []
            unlikely: list[BlockId] = []
            for index, block in enumerate(blocks, table.first):
                is_likely = index in kept or (index + 1) % _BLOCKS_BETWEEN_KEPT == 0
                (likely if is_likely else unlikely).append(block)
            self.pool.release(unlikely, evict_first=True)
            blocks = likely
        self.pool.release(blocks)
        table.first = stop

    def _first_visible_block(self, group: int, position: int) -> int:
        window = self._windows[group]
        return 0 if window is None else max(0, position + 1 - window) // self._size

    def _missing_blocks(self, state: RequestState, run: Run, end: int) -> list[int]:
        whole = max(end, len(state.tokens))
        return [
            max(0, -(-(end if window else whole) // self._size) - len(table.blocks))
            for window, table in zip(self._windows, run.tables, strict=True)
        ]
