"""The pool of KV cache blocks, which is also the prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from tokenmill.messages.transfer import BlockHash, BlockId


def root_hash(salt: str, adapter: bytes = b"", uses_long_rope: bool = False) -> BlockHash:
    """The parent of a sequence's first block. `person` keeps a salt from posing as a block."""
    data = bytes([uses_long_rope, len(adapter)]) + adapter + salt.encode(errors="surrogatepass")
    return BlockHash(blake2b(data, digest_size=32, person=b"salt").digest())


def child_hash(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    return BlockHash(blake2b(parent + array("I", tokens).tobytes(), digest_size=32).digest())


def in_group(block_hash: BlockHash, group: int) -> BlockHash:
    """Groups of layers hold different contents for the same tokens."""
    if not group:
        return block_hash
    data = block_hash + group.to_bytes(4, "little")
    return BlockHash(blake2b(data, digest_size=32, person=b"group").digest())


class BlockPool:
    """Counts the holders of each block. A free block keeps its hash until it is reused.

    Cache pages are touched when first written, so blocks are handed out in the order that keeps
    memory small without losing hits: free ones that hold nothing, then untouched ones, then the
    least recently used cached ones. Nothing here takes time or space per untouched block.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A block that has been touched is in exactly one of the next three.
        self._holders: dict[BlockId, int] = {}
        self._blank: list[BlockId] = []
        self._evictable: OrderedDict[BlockId, None] = OrderedDict()
        self._num_touched = 0
        # Inverses of each other.
        self._block_of: dict[BlockHash, BlockId] = {}
        self._hash_of: dict[BlockId, BlockHash] = {}
        # The latest computed block after each prefix, with its tokens; and the inverse.
        self._child_of: dict[BlockHash, tuple[BlockId, Sequence[int]]] = {}
        self._parent_of: dict[BlockId, BlockHash] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def count_free(self, blocks: Iterable[BlockId]) -> int:
        return sum(block not in self._holders for block in blocks)

    def find_prefix(self, hashes: Iterable[BlockHash]) -> list[BlockId]:
        """The cached blocks for `hashes`, up to the first miss. They are not held yet."""
        found = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            found.append(block)
        return found

    def find_partial_hit(
        self, parent: BlockHash, tokens: Sequence[int]
    ) -> tuple[BlockId, int] | None:
        """A computed block after `parent`, and how many of `tokens` it begins with, if any."""
        if parent not in self._child_of:
            return None
        block, held = self._child_of[parent]
        count = 0
        while count < min(len(held), len(tokens)) and held[count] == tokens[count]:
            count += 1
        return (block, count) if count else None

    def hold(self, cached: Iterable[BlockId]) -> None:
        for block in cached:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> BlockId:
        """Hold a block to write into. One must be free."""
        if self._blank:
            block = self._blank.pop()
        elif self._num_touched < self.num_blocks:
            block = BlockId(self._num_touched)
            self._num_touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            self._forget(block)
        self._holders[block] = 1
        return block

    def publish(self, block: BlockId, block_hash: BlockHash) -> None:
        """Make a held block findable. It replaces an older copy, which is nearer to eviction."""
        older = self._block_of.get(block_hash)
        if older is not None:
            self._forget(older)
            if older in self._evictable:
                del self._evictable[older]
                self._blank.append(older)
        self._block_of[block_hash] = block
        self._hash_of[block] = block_hash

    def mark_computed(self, block: BlockId, parent: BlockHash, tokens: Sequence[int]) -> None:
        """Offer a published block to `find_partial_hit`, once the step that fills it has run."""
        if block not in self._hash_of:
            return
        if parent in self._child_of:
            del self._parent_of[self._child_of[parent][0]]
        self._child_of[parent] = block, tokens
        self._parent_of[block] = parent

    def release(self, table: Sequence[BlockId]) -> None:
        """Let go of a sequence's blocks. Its tail is evicted first: it is useless with no head."""
        for block in reversed(table):
            holders = self._holders.pop(block) - 1
            if holders:
                self._holders[block] = holders
            elif block in self._hash_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def forget_all(self) -> None:
        """Make no block findable. Those that are held stay with their holders."""
        self._blank += self._evictable
        for index in (
            self._evictable,
            self._block_of,
            self._hash_of,
            self._child_of,
            self._parent_of,
        ):
            index.clear()

    def _forget(self, block: BlockId) -> None:
        del self._block_of[self._hash_of.pop(block)]
        if block in self._parent_of:
            del self._child_of[self._parent_of.pop(block)]
