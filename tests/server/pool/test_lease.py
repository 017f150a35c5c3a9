"""The rules for memory and cores, without engines."""

import asyncio
import random

import pytest

from tokenmill import EngineArgs
from tokenmill.server.pool.lease import Lease, MemoryBudget, share_cores
from tokenmill.server.pool.sizing import Needs


async def granted(budget, size, **fields):
    lease = Lease(**fields)
    with lease.held():
        assert await budget.grant(lease, lambda room: ("plan", size)) == "plan"
    return lease


@pytest.mark.parametrize(
    ("loaded", "size", "victims"),
    [
        ("3 3 3", 1, []),
        ("3 3 3", 4, [0]),
        ("3 3 3", 5, [0, 1]),
        ("3busy 3 3", 4, [1]),
        ("3pinned 3 3", 4, [1]),
        ("1 8", 5, [1]),  # The oldest is too small to help.
        ("4busy 4busy 2", 5, [0, 2]),
    ],
)
def test_the_least_recently_used_idle_models_make_room(loaded, size, victims):
    async def run():
        budget, leases = MemoryBudget(10), []
        for word in loaded.split():
            leases.append(await granted(budget, int(word[0]), pinned="pinned" in word))
            leases[-1].holds = int("busy" in word)
        asking = asyncio.create_task(granted(budget, size))
        await asyncio.sleep(0)
        assert [i for i, lease in enumerate(leases) if lease.is_retired] == victims
        for lease in (leases[i] for i in victims):
            assert not asking.done()
            assert lease.ended.is_set() == (not lease.holds)
            budget.release(lease)
            await asyncio.sleep(0)
        assert asking.done()

    asyncio.run(run())


async def busy_and_awaited(budget, sizes, asked):
    """Busy leases, and a load that waits for the first of them."""
    leases = [await granted(budget, size) for size in sizes]
    for lease in leases:
        lease.holds = 1
    asking = asyncio.create_task(granted(budget, asked))
    await asyncio.sleep(0)
    assert [lease.is_retired for lease in leases] == [True, *[False] * len(sizes[1:])]
    return leases, asking


def test_a_long_reply_holds_up_no_load_that_an_idle_model_can_make_room_for(monkeypatch):
    monkeypatch.setattr("tokenmill.server.pool.lease._PATIENCE_SECONDS", 0.001)

    async def run():
        budget = MemoryBudget(10)
        (long, short), asking = await busy_and_awaited(budget, [4, 4], 4)
        long.used_at = short.used_at + 1
        await asyncio.sleep(0.01)
        assert not short.is_retired  # One busy model is enough.
        short.holds = 0
        await short.ended.wait()
        budget.release(short)
        await asking
        assert not long.ended.is_set()

    asyncio.run(asyncio.wait_for(run(), 10))


def test_a_load_goes_ahead_only_into_memory_that_earlier_ones_do_not_need():
    async def run():
        budget = MemoryBudget(10)
        (busy,), first = await busy_and_awaited(budget, [5], 8)
        await granted(budget, 2)
        last = asyncio.create_task(granted(budget, 1))
        await asyncio.sleep(0.01)
        assert not last.done()
        budget.release(busy)
        await first
        assert not last.done()

    asyncio.run(asyncio.wait_for(run(), 10))


def test_a_load_whose_requests_have_left_gives_up_its_turn(monkeypatch):
    monkeypatch.setattr("tokenmill.server.pool.lease._PATIENCE_SECONDS", 0.001)

    async def run():
        budget, lease = MemoryBudget(10), Lease(holds=1)
        (await granted(budget, 5)).holds = 1
        first = asyncio.create_task(budget.grant(lease, lambda room: ("plan", 8)))
        second = asyncio.create_task(granted(budget, 5))
        await asyncio.sleep(0.01)
        assert not second.done()
        lease.holds = 0
        assert await first is None
        await second

    asyncio.run(asyncio.wait_for(run(), 10))


def test_random_traffic_keeps_to_the_budget_and_starves_nobody():
    rng, budget = random.Random(0), MemoryBudget(10)
    current, resident, lives, counts = {}, set(), [], {"loads": 0, "retired while busy": 0}

    async def pause():
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)

    async def live(lease, size, loaded):
        assert await budget.grant(lease, lambda room: (True, size))
        resident.add(lease)
        assert sum(each.size for each in resident) <= 10
        counts["loads"] += 1
        await pause()
        loaded.set()
        await lease.ended.wait()
        assert not lease.holds
        await pause()
        resident.remove(lease)
        budget.release(lease)

    async def client():
        for size in rng.choices([2, 3, 4, 5, 9], k=50):
            if size not in current or current[size][0].is_retired:
                current[size] = lease, loaded = Lease(), asyncio.Event()
                lives.append(asyncio.create_task(live(lease, size, loaded)))
            lease, loaded = current[size]
            with lease.held():
                await loaded.wait()
                await pause()
                assert lease in resident
                counts["retired while busy"] += lease.is_retired

    async def run():
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(6))), 60)
        for lease, _ in current.values():
            lease.retire()
        await asyncio.gather(*lives)

    asyncio.run(run())
    assert min(counts.values()) > 20


def test_a_load_that_nobody_waits_for_any_more_unloads_nothing():
    async def run():
        budget = MemoryBudget(10)
        first = await granted(budget, 8)
        assert await budget.grant(Lease(), lambda room: ("plan", 8)) is None
        assert not first.is_retired

    asyncio.run(run())


@pytest.mark.parametrize(
    ("cores", "wanted", "shares"),
    [(8, [8, 8], [4, 4]), (8, [8, 2], [6, 2]), (8, [8, 8, 8], [2, 3, 3]), (2, [2] * 3, [1] * 3)],
)
def test_busy_models_divide_the_cores(cores, wanted, shares):
    assert share_cores(cores, wanted) == shares


@pytest.mark.parametrize(
    ("options", "asked", "room", "cache"),
    [
        ({}, 0, 1000, 80),
        ({}, 0, 200, 50),
        ({"max_model_len": 9}, 70, 200, 70),
        ({"max_model_len": 9}, 300, 1000, 300),
        ({"max_model_len": 9}, 300, 200, 100),
        ({"kv_cache_memory_bytes": 45, "data_parallel_size": 2}, 0, 200, 90),
    ],
)
def test_a_cache_is_sized_to_the_room(options, asked, room, cache):
    needs = Needs(EngineArgs("m", **options), fixed=100, cache=80, asked_cache=asked)
    args, size = needs.within(room)
    assert (args.kv_cache_memory_bytes * args.data_parallel_size, size) == (cache, 100 + cache)
