"""The worker's side, over both real stores and over one that misbehaves on demand."""

import threading

import pytest

from tests.support.connectors import BLOCK_BYTES, Cache, contents, transfer_config
from tests.support.server import wait_until
from tokenmill.config.transfer import KVTransferConfig
from tokenmill.connectors.connector import StoreConnector
from tokenmill.connectors.store import StoreSettings
from tokenmill.messages.transfer import KVConnectorOutput

NOTHING = KVConnectorOutput()


class GatedStore:
    name = "gated"

    def __init__(self):
        self.entries, self.gate, self.error = {}, threading.Event(), None
        self.num_read = self.num_calls = 0
        self.gate.set()

    def cache(self, **settings):
        settings = StoreSettings(**{"timeout": 120} | settings)
        return Cache(StoreConnector(KVTransferConfig(kv_connector="x"), settings, lambda _: self))

    def get(self, keys):
        self.num_calls += 1
        self.check()
        for key in keys:
            if key not in self.entries:
                return
            self.num_read += 1
            yield self.entries[key]

    def put(self, entries):
        self.num_calls += 1
        self.check()
        self.entries.update(entries)

    def check(self):
        self.gate.wait()
        if self.error:
            raise self.error

    def close(self):
        self.gate.set()


@pytest.fixture
def gated():
    return GatedStore()


def test_blocks_outlive_their_worker_and_load_up_to_the_first_miss(store):
    with Cache(transfer_config(**store)) as cache:
        assert cache.load(range(5)) == 0
        cache.start("save", range(40))  # closing waits for it
    with Cache(transfer_config(**store)) as cache:
        assert cache.load(range(40)) == 40
        assert cache.load([0, 1, 99, 3]) == 2
    with Cache(transfer_config(**store), namespace=b"another model") as cache:
        assert cache.load(range(40)) == 0


@pytest.mark.parametrize("direction", ["load", "save"])
def test_the_worker_does_not_wait_for_the_store(gated, direction):
    with gated.cache() as cache:
        cache.save([0])
        gated.gate.clear()
        id_ = cache.start(direction, [0])
        assert cache.side.poll(0) == cache.side.poll(0.01) == NOTHING
        gated.gate.set()
        assert cache.side.poll(200).finished == (id_,)
        assert cache.side.poll(0) == NOTHING


def test_saves_beyond_the_buffer_are_dropped_from_the_tail(gated, caplog):
    with gated.cache(buffer_bytes=5 * BLOCK_BYTES) as cache:
        gated.gate.clear()
        ids = [cache.start("save", range(first, first + 3)) for first in (0, 3, 6)]
        assert cache.side.poll(0) == KVConnectorOutput(failed=((ids[2], 0),))
        gated.gate.set()
        reports = [cache.side.poll(200)]
        if not reports[0].failed:
            reports.append(cache.side.poll(200))
        assert (reports[0].finished, reports[-1].failed) == ((ids[0],), ((ids[1], 2),))
        assert cache.load(range(9)) == 5
        assert cache.save(range(5, 10)) == 5
    assert caplog.text.count("buffer_bytes") == 1


def test_a_load_larger_than_the_buffer_waits_for_the_worker(gated):
    with gated.cache() as cache:
        cache.save(range(50))
    with gated.cache(buffer_bytes=4 * BLOCK_BYTES) as cache:
        id_ = cache.start("load", range(50))
        wait_until(lambda: gated.num_read >= 5)
        threading.Event().wait(0.05)
        assert gated.num_read == 5
        assert not cache.memory.any(), "only the worker's calls write to its cache"
        assert cache.side.poll(200).finished == (id_,)
        assert (cache.memory[:50] == contents(range(50))).all()


def test_nothing_is_written_or_reported_after_a_reset(gated):
    with gated.cache() as cache:
        cache.save(range(8))
        cache.start("load", range(4))
        wait_until(lambda: gated.num_read == 4)
        gated.gate.clear()
        cache.start("load", range(8))
        cache.start("save", [20])
        cache.side.reset()
        gated.gate.set()
        assert cache.save([21]) == 1
        assert cache.load([99]) == 0
        assert cache.load([20, 21]) == 2


@pytest.mark.parametrize("direction", ["load", "save"])
def test_a_hanging_store_costs_one_timeout_and_is_used_when_it_returns(gated, direction, caplog):
    with gated.cache() as cache:
        cache.save([0])
    with gated.cache(timeout=0.3) as cache:
        gated.gate.clear()
        assert cache.move(direction, [0]) == 0
        for _ in range(20):
            id_ = cache.start(direction, [0])
            assert cache.side.poll(0).failed == ((id_, 0),)
        gated.gate.set()
        wait_until(lambda: cache.move(direction, [0]) == 1)
    assert caplog.text.count("no answer for 0.3 s") == 1


def test_closing_gives_up_on_a_hanging_store(gated):
    gated.gate.clear()
    before = set(threading.enumerate())
    with gated.cache(timeout=0.05) as cache:
        cache.start("save", [0])
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert not gated.entries


def test_no_transfer_tries_a_failed_store_until_a_check_passes(gated, caplog):
    caplog.set_level("INFO")
    gated.error = ZeroDivisionError("anything at all")
    with gated.cache() as cache:
        assert [cache.save([0]) for _ in range(20)] == [0] * 20
        assert gated.num_calls == 1
        gated.error = None
        wait_until(lambda: cache.save([0]) == 1)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert "anything at all" in caplog.text
