"""Interleaving, with a fake sysfs and the real system calls. One real node is enough for that."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.numa import fake_machine, policy_at, real_node
from tokenmill import LLM
from tokenmill.backends.cpu import numa
from tokenmill.backends.cpu.memory import Arena, reserve


@pytest.mark.parametrize(
    ("allowed", "nodes"), [({0, 1, 2, 3}, (0, 2, 70)), ({1, 3}, (0, 70)), ({0, 1}, ()), ({2}, ())]
)
def test_the_nodes_are_those_of_the_allowed_cpus(tmp_path, monkeypatch, allowed, nodes):
    real_node()
    machine = fake_machine(tmp_path, monkeypatch, [0, 0, 2, 70])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed)
    assert numa.nodes_to_interleave(machine) == nodes


@pytest.mark.parametrize("mode", [1, 2, 3], ids=["preferred", "membind", "interleave"])
def test_a_policy_from_numactl_is_left_alone(tmp_path, monkeypatch, mode):
    mask, machine = ctypes.c_ulong(1 << real_node()), fake_machine(tmp_path, monkeypatch, [0, 1])
    set_mempolicy = {"x86_64": 238, "aarch64": 237}[os.uname().machine]

    def under_the_policy():
        arguments = ctypes.c_long(mode), ctypes.byref(mask), ctypes.c_ulong(65)
        assert ctypes.CDLL(None).syscall(ctypes.c_long(set_mempolicy), *arguments) == 0
        return numa.nodes_to_interleave(machine)

    with ThreadPoolExecutor(1) as pool:  # A policy belongs to its thread.
        assert pool.submit(under_the_policy).result() == ()
    assert numa.nodes_to_interleave(machine) == (0, 1)


def test_an_arena_stays_interleaved_when_it_grows():
    arena, expected = Arena([node := real_node(), 63]), f"interleave:{node}"
    pieces = [arena.allocate(size) for size in (100, 300 << 20)]
    assert [policy_at(piece) for piece in pieces] == [expected] * 2
    assert policy_at(reserve(100)) == "default"


def test_a_refusal_is_one_warning(caplog):
    real_node()
    assert not Path("/sys/devices/system/node/node63").exists()
    arena = Arena([63])
    assert [policy_at(arena.allocate(300 << 20)) for _ in range(2)] == ["default"] * 2
    (message,) = caplog.messages
    assert "not interleaved" in message
    assert "mbind: Invalid argument" in message


def test_a_model_is_interleaved_only_over_several_nodes(tiny_model, tmp_path, monkeypatch):
    node, arenas, make = real_node(), [], Arena.__init__
    monkeypatch.setattr(Arena, "__init__", lambda *args: (arenas.append(args[0]), make(*args))[1])
    for index, nodes in enumerate([[node, node], [node, 63]]):
        machine = fake_machine(tmp_path / str(index), monkeypatch, nodes)
        monkeypatch.setattr("tokenmill.backends.cpu.packing.Machine", lambda m=machine: m)
        LLM(tiny_model, num_threads=1, device="cpu", skip_tokenizer_init=True).close()
    alone, spread = (arena.segments[0] for arena in arenas)
    assert (policy_at(alone), policy_at(spread)) == ("default", f"interleave:{node}")
    assert np.array_equal(alone, spread)
