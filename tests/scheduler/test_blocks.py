from tokenmill.scheduler.blocks import BlockPool, child_hash, root_hash

ROOT = root_hash("")
HEAD = child_hash(ROOT, [1, 2])
TAIL = child_hash(HEAD, [3, 4])
OTHER = child_hash(ROOT, [3, 4])


def fill(pool: BlockPool, *hashes: bytes) -> list[int]:
    table = [pool.allocate() for _ in hashes]
    for block, block_hash in zip(table, hashes, strict=True):
        pool.publish(block, block_hash)
    return table


def test_a_hash_covers_parent_tokens_and_salt() -> None:
    salted = [child_hash(root_hash(salt), [1, 2]) for salt in ("a", "b", "\ud800")]
    assert len({HEAD, TAIL, OTHER, child_hash(ROOT, [2, 1]), *salted}) == 7


def test_blank_blocks_go_first_then_untouched_then_least_recently_used() -> None:
    pool = BlockPool(6)
    older, newer, blank = fill(pool, HEAD, TAIL), fill(pool, OTHER), [pool.allocate()]
    for table in (older, blank, newer):
        pool.release(table)
    assert [pool.allocate() for _ in range(4)] == [3, 4, 5, 1]
    assert pool.find_prefix([HEAD, TAIL]) == [0]
    assert [pool.allocate() for _ in range(2)] == [0, 2]
    assert pool.find_prefix([HEAD]) == []


def test_a_hit_renews_a_block() -> None:
    pool = BlockPool(2)
    pool.release(fill(pool, HEAD))
    pool.release(fill(pool, OTHER))
    pool.hold([0])
    pool.release([0])
    assert pool.allocate() == 1


def test_a_shared_block_is_free_after_its_last_holder() -> None:
    pool = BlockPool(3)
    table = fill(pool, HEAD)
    pool.hold(table)
    pool.release(table)
    assert pool.num_free == 2
    pool.release(table)
    assert pool.num_free == 3


def test_a_duplicate_takes_the_hash_and_the_older_copy_is_reused_first() -> None:
    pool = BlockPool(4)
    pool.release(fill(pool, HEAD))
    pool.release(fill(pool, HEAD))
    assert pool.allocate() == 0
    assert pool.find_prefix([HEAD]) == [1]


def test_untouched_blocks_cost_nothing() -> None:
    pool = BlockPool(10**15)
    assert (pool.allocate(), pool.num_free) == (0, 10**15 - 1)
