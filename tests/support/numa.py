"""A machine with made-up NUMA nodes, and what Linux says of the real ones."""

import ctypes
import os
from pathlib import Path

import pytest

from tokenmill.backends.cpu import numa
from tokenmill.config.machine import Machine


def fake_machine(root, monkeypatch, node_of_each_cpu):
    for cpu, node in enumerate(node_of_each_cpu):
        (root / f"sys/devices/system/cpu/cpu{cpu}/node{node}").mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(len(node_of_each_cpu))))
    return Machine(root)


def real_node():
    """Skips the test where this process cannot choose a policy, or has been given one."""
    mode, zero = ctypes.c_int(), ctypes.c_ulong(0)
    try:
        numa._syscall("get_mempolicy", ctypes.byref(mode), None, zero, None, zero)
    except OSError as error:
        pytest.skip(str(error))
    if mode.value:
        pytest.skip("the tests run under a NUMA policy")
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("Mems_allowed_list:") + 1].split(",")[0].split("-")[0])


def policy_at(memory):
    lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    return [policy for start, policy, *_ in lines if int(start, 16) <= memory.ctypes.data][-1]
