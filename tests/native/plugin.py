"""A pytest plugin that runs the kernel tests on another build of the native module.

Under AddressSanitizer it also fences the memory that kernels work on. The engine cuts that memory
from large mappings, within which the sanitizer would see no overrun.
"""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import sys
import weakref

import numpy as np
import pytest

from tokenmill.backends import cpu

process = ctypes.CDLL(None)


def pytest_addoption(parser):
    parser.addoption("--native", required=True, help="the folder that holds the built module")


def pytest_load_initial_conftests(early_config):
    folder, name = early_config.known_args_namespace.native, "tokenmill.backends.cpu._native"
    spec = importlib.machinery.PathFinder.find_spec(name, [folder])
    if spec is None:
        raise pytest.UsageError(f"{folder} holds no native module for this Python")
    cpu._native = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cpu._native)
    if is_sanitized():
        allocate_exactly()
        fence_buffers(cpu._native)


def pytest_report_header():
    sets = ", ".join(cpu._native.instruction_sets())
    return f"kernels: {sets}" + " (AddressSanitizer)" * is_sanitized()


def is_sanitized():
    return hasattr(process, "__asan_init")


def allocate_exactly():
    """Makes each matrix, cache and buffer a heap block of its own, of exactly its size."""
    from tokenmill.backends.cpu import memory

    def reserve(size, *, huge_pages=False):
        address = ctypes.c_void_p()
        if process.posix_memalign(ctypes.byref(address), 64, ctypes.c_size_t(size)):
            raise MemoryError(size)
        block = (ctypes.c_uint8 * size).from_address(address.value)
        weakref.finalize(block, process.free, address)
        ctypes.memset(block, 0, size)
        return np.frombuffer(block, np.uint8)

    # The modules that import `reserve` by name have not been imported yet.
    assert "tokenmill.backends.cpu.trace" not in sys.modules
    memory.reserve = reserve
    memory.Arena.allocate = lambda self, size: reserve(size)


def fence_buffers(native):
    """During a step, forbids the rows past the batch, and what lies past a row's padded width."""
    buffers = weakref.WeakSet()

    def mark(function, array):
        function(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))

    @contextlib.contextmanager
    def fenced(counts):
        fenced_buffers = list(buffers)
        for buffer in fenced_buffers:
            rows = counts[buffer.native_axis.value]
            mark(process["__asan_poison_memory_region"], buffer.memory)
            for row in buffer.memory[:rows, : buffer.padded_width]:
                mark(process["__asan_unpoison_memory_region"], row)
        try:
            yield
        finally:
            for buffer in fenced_buffers:
                mark(process["__asan_unpoison_memory_region"], buffer.memory)

    class Buffer(native.Buffer):
        def __init__(self, memory, width, axis):
            super().__init__(memory, width, axis)
            self.memory, self.native_axis = memory, axis
            self.padded_width = width + -width % native.ROW_ALIGNMENT
            buffers.add(self)

    class Tape(native.Tape):
        def forward(self, batch, counts):
            with fenced(counts):
                super().forward(batch, counts)

        def forward_and_sample(self, batch, counts, *arguments):
            with fenced(counts):
                super().forward_and_sample(batch, counts, *arguments)

    native.Buffer, native.Tape = Buffer, Tape
