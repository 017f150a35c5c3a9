from types import SimpleNamespace

import pytest

from tokenmill.errors import ConfigError
from tokenmill.executor import mp
from tokenmill.executor.links import Address
from tokenmill.executor.placement import Endpoint, assign_resources, order_by_host
from tokenmill.executor.protocol import Hello


def worker(nodes=((0, 1, 2, 3),), host="a", quota=None, **endpoint):
    hello = Hello("", 1, host, host, nodes, quota or sum(map(len, nodes)))
    return Endpoint(Address(host, 1), **endpoint), hello


TWO_NODES = ((0, 1, 2, 3), (4, 5, 6, 7))


@pytest.mark.parametrize(
    ("nodes", "count", "asked", "threads", "cores"),
    [
        (((0, 1),), 2, None, 1, [(0,), (1,)]),
        (((0, 1),), 3, None, 1, [(), (), ()]),
        (((0, 1),), 2, 2, 2, [(), ()]),
        (((0, 1),), 1, None, 2, [()]),
        (TWO_NODES, 2, None, 4, list(TWO_NODES)),
        (TWO_NODES, 2, 1, 1, list(TWO_NODES)),
        (TWO_NODES, 3, None, 2, [(0, 1), (2, 3), (4, 5, 6, 7)]),
        (((0,), (1,), (2,), (3,)), 2, None, 2, [(0, 1), (2, 3)]),
        (((0,), (1, 2, 3, 4, 5)), 2, None, 2, [(1, 2), (3, 4, 5)]),
        (((0,), (1, 2, 3, 4, 5)), 2, 3, 3, [(0, 1, 2), (3, 4, 5)]),
    ],
)
def test_workers_get_disjoint_cores_within_numa_nodes(nodes, count, asked, threads, cores):
    shares = assign_resources([worker(nodes)] * count, asked, None)
    assert [share.cores for share in shares] == cores
    assert {(share.num_threads, share.num_sharers) for share in shares} == {(threads, count)}


def test_threads_keep_to_each_hosts_quota_and_to_what_ray_set_aside():
    workers = [
        worker(TWO_NODES, "a", quota=4),
        worker(TWO_NODES, "b", max_threads=3),
        worker(TWO_NODES, "a", quota=4),
        worker((), "cannot pin", quota=6),
    ]
    shares = assign_resources(workers, None, None)
    assert [(s.num_threads, s.num_sharers) for s in shares] == [(2, 2), (3, 1), (2, 2), (6, 1)]


def test_accelerator_workers_see_their_hosts_devices_and_own_one():
    workers = [worker(device="10"), worker(device="3"), worker(host="b", device="1")]
    shares = assign_resources(workers, None, "DEVICES")
    assert [(s.environment["DEVICES"], s.device_index) for s in shares] == [
        ("3,10", 1),
        ("3,10", 0),
        ("1", 0),
    ]
    assert {(share.cores, share.num_sharers) for share in shares} == {((), 1)}


def test_local_workers_take_the_devices_that_the_user_listed(monkeypatch):
    platform = SimpleNamespace(visible_devices="SOME_DEVICES", count_devices=lambda: 3)
    assert mp._choose_devices(2, platform) == ["0", "1"]
    monkeypatch.setenv("SOME_DEVICES", "5, 2,7")
    assert mp._choose_devices(2, platform) == ["5", "2"]
    with pytest.raises(ConfigError, match="4 devices, but this host has 3"):
        mp._choose_devices(4, platform)


def test_the_ranks_of_a_stage_share_a_host_where_they_can():
    hosts = "ababab"
    assert "".join(hosts[index] for index in order_by_host(hosts, 2)) == "aabbab"
    assert "".join(hosts[index] for index in order_by_host(hosts, 3)) == "aaabbb"
