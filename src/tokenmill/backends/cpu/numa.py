"""Spreads memory over NUMA nodes, through the system calls that libnuma wraps.

Any thread may read any weight. Were they all on the node that loaded them, one node's memory
controllers would serve every core.
"""

import ctypes
import logging
import os
import platform
import sys
from collections.abc import Collection
from ctypes import c_long, c_ulong, c_void_p

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.machine import Machine

logger = logging.getLogger(__name__)

_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_SYSCALLS = {
    "x86_64": {"mbind": 237, "get_mempolicy": 239},
    "aarch64": {"mbind": 235, "get_mempolicy": 236},
}
_WORD_BITS = 64


def nodes_to_interleave(machine: Machine) -> tuple[int, ...]:
    """Those of the CPUs that this process may use. None if it has one, or a policy of its own."""
    nodes, mode = machine.numa_nodes(), ctypes.c_int()
    if len(nodes) < 2:
        return ()
    try:
        _syscall("get_mempolicy", ctypes.byref(mode), None, c_ulong(0), None, c_ulong(0))
    except OSError as error:
        _warn(error)
        return ()
    return nodes if mode.value == _MPOL_DEFAULT else ()


def interleave(memory: NDArray[np.uint8], nodes: Collection[int]) -> bool:
    """For the pages that are not touched yet. `memory` starts at a page.

    Linux leaves out the nodes that have no memory, or that the cpuset forbids.
    """
    words = max(nodes) // _WORD_BITS + 1
    mask = (c_ulong * words)()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    place = c_void_p(memory.ctypes.data), c_ulong(memory.nbytes)
    num_bits = c_ulong(words * _WORD_BITS + 1)  # Linux reads one bit fewer than it is told.
    try:
        _syscall("mbind", *place, c_long(_MPOL_INTERLEAVE), mask, num_bits, c_ulong(0))
    except OSError as error:
        _warn(error)
        return False
    return True


def _syscall(name: str, *arguments: object) -> None:
    numbers = _SYSCALLS.get(platform.machine())
    if numbers is None or sys.platform != "linux" or ctypes.sizeof(c_ulong) * 8 != _WORD_BITS:
        raise OSError(f"{name} is known only for 64-bit Linux on x86 and Arm")
    if ctypes.CDLL(None, use_errno=True).syscall(c_long(numbers[name]), *arguments):
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def _warn(error: OSError) -> None:
    logger.warning(
        "The weights are not interleaved over the NUMA nodes, which may slow decoding (%s). "
        "A container needs the capability SYS_NICE for that",
        error,
    )
