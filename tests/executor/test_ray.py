"""Real Ray clusters on this host's loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.parallel import FEATURES
from tests.support.processes import (
    assert_all_end,
    assert_only_loopback,
    descendants,
    is_running,
    spawned,
    wait_until,
)
from tokenmill import LLM
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.executor.ray_cluster import local_settings, start_processes

RAY = {"distributed_executor_backend": "ray"}


@pytest.fixture(autouse=True)
def ray_folder(monkeypatch):
    """Hides any cluster of this host. Its path is short enough for Ray's Unix sockets."""
    folder = tempfile.mkdtemp(prefix="ray")
    monkeypatch.setenv("RAY_TMPDIR", folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def two_nodes(monkeypatch, pytestconfig):
    for name, value in {**local_settings(), "RAY_USAGE_STATS_ENABLED": "0"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "tests.support.ray_nodes"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = pytestconfig.rootpath
    with subprocess.Popen(command, cwd=root, process_group=0, **pipes) as cluster:
        try:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            monkeypatch.setenv("RAY_ADDRESS", address)
            yield [p for p in descendants(cluster.pid) if p.name() == "raylet"]
        finally:
            processes = descendants(cluster.pid)
            os.killpg(cluster.pid, signal.SIGKILL)
            assert_all_end(processes, seconds=30)


def actors_under(pid=None):
    return [p for p in descendants(pid) if is_running(p) and "WorkerActor" in "".join(p.cmdline())]


def test_two_nodes_serve_a_stage_each_until_one_dies(two_nodes, traffic, expected):
    options = {name: value for name, value in FEATURES.items() if name != "num_threads"}
    with LLM(traffic.model, pipeline_parallel_size=2, **RAY, **options) as llm:
        (first,), (second,) = (actors_under(raylet.pid) for raylet in two_nodes)
        assert traffic.bits(llm) == expected
        two_nodes[1].kill()
        assert_all_end([first, second])
        with pytest.raises(EngineStoppedError, match=r"stage \d .* has died, or its node has"):
            llm.generate("a")
    assert not any("ray_driver" in "".join(p.cmdline()) for p in psutil.Process().children())
    assert is_running(two_nodes[0])


def test_a_local_cluster_is_private_and_ends_with_its_engine(traffic, expected, caplog):
    handler, environment = signal.getsignal(signal.SIGTERM), dict(os.environ)
    with spawned() as processes:
        llm = LLM(traffic.model, data_parallel_size=2, **RAY, **FEATURES)
    with llm:
        assert traffic.bits(llm) == expected
        assert_only_loopback(processes)
        (raylet,) = (process for process in processes if process.name() == "raylet")
        assert raylet.environ()["RAY_AUTH_MODE"] == "token"
        assert {actor.nice() for actor in actors_under()} == {psutil.Process().nice()}
        commands = [" ".join(p.cmdline()) for p in processes if is_running(p)]
        assert not any("dashboard.py" in command for command in commands)

        victim, _ = actors_under()
        victim.kill()
        wait_until(lambda: "Out of service" in caplog.text)
        assert traffic.bits(llm) == expected
        wait_until(lambda: llm.stats().num_replica_restarts == 1)
        actors = actors_under()
        assert len(actors) == 2
        assert_only_loopback(actors)
        assert traffic.bits(llm) == expected
    assert_all_end([*processes, *actors])
    assert (signal.getsignal(signal.SIGTERM), dict(os.environ)) == (handler, environment)


@pytest.mark.parametrize("change", ["renamed", "no longer called", "restructured"])
def test_a_ray_whose_api_server_cannot_be_left_out_is_refused(change):
    from tokenmill.executor.ray_driver import disable_api_server

    class Node:
        def start_api_server(self):
            raise AssertionError

        def start_head_processes(self):
            self.start_api_server()

    if change == "renamed":
        del Node.start_api_server
    elif change == "no longer called":
        Node.start_head_processes = lambda node: node.start_dashboard()
    else:
        del Node.start_head_processes
    with pytest.raises(ConfigError, match=r"cannot start a private cluster with Ray 2\."):
        disable_api_server(Node)


@pytest.mark.slow
def test_a_cluster_that_ray_start_left_but_that_is_gone_is_named(tiny_model, monkeypatch):
    for name, value in {**local_settings(), "TOKENMILL_RAY_PLACEMENT_SECONDS": "1"}.items():
        monkeypatch.setenv(name, value)
    note = Path(os.environ["RAY_TMPDIR"], "ray/ray_current_cluster")
    note.parent.mkdir()
    with socket.socket() as deaf, spawned() as left:
        deaf.bind(("127.0.0.1", 0))
        note.write_text(address := f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ConfigError, match=f"at {address} has not answered.*RAY_ADDRESS=local"):
            LLM(tiny_model, **RAY)
    assert left == []


@pytest.mark.slow
def test_a_killed_driver_leaves_nothing_of_its_cluster(tiny_model):
    with spawned() as processes:
        llm = LLM(tiny_model, **RAY)
    with llm:
        (driver,) = (p for p in processes if is_running(p) and p.ppid() == os.getpid())
        driver.kill()
        assert_all_end(processes, seconds=20)
        with pytest.raises(EngineStoppedError, match="has died"):
            llm.generate("a")


@pytest.mark.slow
def test_a_cluster_that_is_too_small_says_so_and_gets_its_cores_back(
    two_nodes, tiny_model, monkeypatch
):
    monkeypatch.setenv("TOKENMILL_RAY_PLACEMENT_SECONDS", "2")
    with pytest.raises(ConfigError, match=r"3 workers need 1 CPU each.* has 2 CPU free"):
        LLM(tiny_model, data_parallel_size=3, **RAY)
    monkeypatch.delenv("TOKENMILL_RAY_PLACEMENT_SECONDS")
    for sizes in ({"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}):
        with LLM(tiny_model, **sizes, **RAY) as llm:
            assert llm.generate("a")[0].finished


@pytest.mark.slow
def test_each_actor_is_given_a_device(two_nodes):
    platform = SimpleNamespace(visible_devices="CUDA_VISIBLE_DEVICES", ray_resource="GPU")
    processes = list(start_processes(2, platform, b"key", None))
    actors = [actor for raylet in two_nodes for actor in actors_under(raylet.pid)]
    for process in processes:
        process.stop()
    assert [process.endpoint.device for process in processes] == ["0", "0"]  # Each node's first.
    assert_all_end(actors, seconds=30)


@pytest.mark.slow
def test_the_cluster_of_a_program_that_already_uses_ray_is_joined(two_nodes, tiny_model):
    script = (
        "import os, ray, tokenmill\n"
        "ray.init(os.environ.pop('RAY_ADDRESS'))\n"
        f"llm = tokenmill.LLM({tiny_model!r}, **{RAY})\n"
        "print(llm.generate('a')[0].finished, flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        try:
            assert parent.stdout.readline() == "True\n"
            processes = [actor for raylet in two_nodes for actor in actors_under(raylet.pid)]
            assert len(processes) == 1
            processes += descendants(parent.pid)
        finally:
            parent.kill()
    assert_all_end(processes, seconds=30)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["raylet", "WorkerActor"])
def test_a_local_cluster_does_not_outlive_a_killed_parent(tiny_model, moment):
    script = f"import tokenmill; llm = tokenmill.LLM({tiny_model!r}, **{RAY}); input()"

    def has_come():
        try:
            return any(moment in p.cmdline()[0] for p in descendants(parent.pid) if p.cmdline())
        except psutil.NoSuchProcess:
            return False

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        try:
            wait_until(has_come, seconds=120)
            processes = descendants(parent.pid)
        finally:
            parent.kill()
    assert_all_end(processes, seconds=30)
