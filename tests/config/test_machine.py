import os

import pytest

from tokenmill.config.machine import Machine

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)

    def make(cgroups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files["proc/self/cgroup"] = cgroups
        files["proc/meminfo"] = f"MemTotal: 99 kB\nMemAvailable:   {100 * 2**20} kB\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return Machine(tmp_path)

    return make


V1 = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc"


@pytest.mark.parametrize(
    ("cgroups", "files", "threads"),
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "350000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_threads_follow_the_quota(machine, cgroups, files, threads):
    assert machine(cgroups, files).num_threads() == threads


@pytest.mark.parametrize(
    ("cgroups", "files", "gibibytes"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 100),
        ("0::/pod/app", {"pod/memory.max": 8 * GIB, "pod/memory.current": 3 * GIB}, 5),
        (
            "0::/",
            {"memory.max": 8 * GIB, "memory.current": 7 * GIB}
            | {"memory.stat": f"anon 5\ninactive_file {4 * GIB}\nactive_file {GIB}"},
            6,
        ),
        (V1, {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB}, 3),
    ],
)
def test_memory_follows_the_limit_and_ignores_the_page_cache(machine, cgroups, files, gibibytes):
    assert machine(cgroups, files).available_memory() == gibibytes * GIB


def test_cores_are_grouped_by_numa_node_with_siblings_together(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(7)), raising=False)
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 4 // 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert Machine(tmp_path).cores() == ((0, 4, 1, 5), (2, 6, 3))
    assert Machine(tmp_path / "no sysfs").cores() == (tuple(range(7)),)
