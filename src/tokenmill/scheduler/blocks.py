"""The pool of KV cache blocks, which is also the prefix cache."""

import marshal
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Generic, TypeVar

from tokenmill.messages.transfer import BlockHash, BlockId

_Id = TypeVar("_Id", bound=int)


def root_hash(salt: str, adapter: bytes = b"", uses_long_rope: bool = False) -> BlockHash:
    """The parent hash of a sequence's first block. With `person`, no salt can equal a block."""
    data = bytes([uses_long_rope, len(adapter)]) + adapter + salt.encode(errors="surrogatepass")
    return BlockHash(blake2b(data, digest_size=32, person=b"salt").digest())


def child_hash(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    try:
        data, person = array("I", tokens).tobytes(), b""
    except OverflowError:  # Some are the `cache_keys` of media.
        data, person = repr(list(tokens)).encode(), b"media"
    return BlockHash(blake2b(parent + data, digest_size=32, person=person).digest())


def in_group(block_hash: BlockHash, group: int) -> BlockHash:
    """The hash within one KV cache group: each group stores other values for the same tokens."""
    if not group:
        return block_hash
    data = block_hash + group.to_bytes(4, "little")
    return BlockHash(blake2b(data, digest_size=32, person=b"group").digest())


def state_hashes(block_hash: BlockHash, count: int) -> list[BlockHash]:
    """Name the `count` parts in which a connector moves the recurrent state after a block."""
    parts = (block_hash + array("I", (index, count)).tobytes() for index in range(count))
    return [BlockHash(blake2b(part, digest_size=32, person=b"state").digest()) for part in parts]


class Pool(Generic[_Id]):
    """Keeps a reference count for each block or state slot. A free one keeps its hash until reused.

    A page of the cache takes memory once it is written, so blocks are allocated in the order that
    keeps memory small without losing hits: free ones that cache nothing, then untouched ones, then
    the least recently used cached ones. An untouched block costs no time or space here.
    """

    def __init__(self, num_blocks: int, make_id: Callable[[int], _Id]) -> None:
        self.num_blocks, self._make_id = num_blocks, make_id
        # A block that has been touched is in exactly one of these three containers.
        self._ref_counts: dict[_Id, int] = {}
        self._uncached: list[_Id] = []
        self._evictable: OrderedDict[_Id, None] = OrderedDict()
        self._num_touched = 0
        # Inverses of each other.
        self._block_of: dict[BlockHash, _Id] = {}
        self._hash_of: dict[_Id, BlockHash] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._ref_counts)

    def count_free(self, blocks: Iterable[_Id]) -> int:
        return sum(block not in self._ref_counts for block in blocks)

    def find_prefix(self, hashes: Iterable[BlockHash]) -> list[_Id]:
        """The cached blocks for `hashes`, up to the first miss. They are not held yet."""
        found = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            found.append(block)
        return found

    def hold(self, cached: Iterable[_Id]) -> None:
        for block in cached:
            self._evictable.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self) -> _Id:
        """Take a block to write into, with a reference count of 1. One must be free."""
        if self._uncached:
            block = self._uncached.pop()
        elif self._num_touched < self.num_blocks:
            block = self._make_id(self._num_touched)
            self._num_touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            self._forget(block)
        self._ref_counts[block] = 1
        return block

    def publish(self, block: _Id, block_hash: BlockHash) -> None:
        """Put a held block in the prefix cache, in place of any older one with the same hash."""
        older = self._block_of.get(block_hash)
        if older is not None:
            self._forget(older)
            if older in self._evictable:
                del self._evictable[older]
                self._uncached.append(older)
        self._block_of[block_hash] = block
        self._hash_of[block] = block_hash

    def release(self, table: Sequence[_Id], *, evict_first: bool = False) -> None:
        """Release a sequence's blocks. The last is evicted first, as a hit on it needs the rest.

        With `evict_first` they go before all blocks that were released without it.
        """
        for block in reversed(table):
            ref_count = self._ref_counts.pop(block) - 1
            if ref_count:
                self._ref_counts[block] = ref_count
            elif block in self._hash_of:
                self._evictable[block] = None
                if evict_first:
                    self._evictable.move_to_end(block, last=False)
            else:
                self._uncached.append(block)

    def forget_all(self) -> None:
        """Empty the prefix cache. Requests keep the blocks that they hold."""
        self._uncached += self._evictable
        for index in (self._evictable, self._block_of, self._hash_of):
            index.clear()

    def _forget(self, block: _Id) -> None:
        del self._block_of[self._hash_of.pop(block)]


class BlockPool(Pool[BlockId]):
    """It also finds the cached block in which a common prefix ends."""

    def __init__(self, num_blocks: int) -> None:
        super().__init__(num_blocks, BlockId)
        # The latest computed block after each prefix, and the inverse.
        self._child_of: dict[BlockHash, BlockId] = {}
        self._parent_of: dict[BlockId, BlockHash] = {}
        self._tokens_after: dict[BlockHash, bytes] = {}
        """That block's. Marshalled, they take less room, and the garbage collector skips them."""

    def find_partial_hit(
        self, parent: BlockHash, tokens: Sequence[int]
    ) -> tuple[BlockId, int] | None:
        """The block that follows `parent`, and how many leading `tokens` it shares, if any."""
        if parent not in self._child_of:
            return None
        block, held = self._child_of[parent], marshal.loads(self._tokens_after[parent])
        count = 0
        while count < min(len(held), len(tokens)) and held[count] == tokens[count]:
            count += 1
        return (block, count) if count else None

    def mark_computed(self, block: BlockId, parent: BlockHash, tokens: list[int]) -> None:
        """Let `find_partial_hit` find a published block, in plans after the one that fills it."""
        if block not in self._hash_of:
            return
        if parent in self._child_of:
            del self._parent_of[self._child_of[parent]]
        self._child_of[parent], self._tokens_after[parent] = block, marshal.dumps(tokens, 2)
        self._parent_of[block] = parent

    def forget_all(self) -> None:
        super().forget_all()
        for index in (self._child_of, self._parent_of, self._tokens_after):
            index.clear()

    def _forget(self, block: BlockId) -> None:
        super()._forget(block)
        if parent := self._parent_of.pop(block, None):
            del self._child_of[parent], self._tokens_after[parent]
