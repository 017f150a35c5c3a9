"""Everything that needs a real GPU, apart from the kernels. Tests replace it."""

import functools
import statistics
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from triton.runtime import driver

from tokenmill.backends.torch.compilation.graphs import CAPTURING, CudaGraphPool, GraphPool
from tokenmill.errors import ConfigError


class Memory(NamedTuple):
    free: int
    total: int


class Specs(NamedTuple):
    """What kernels and their tiles are chosen by."""

    capability: int
    """Such as 80 for an A100, and 90 for an H100."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program can have."""


def read_specs(place: torch.device) -> Specs:
    found = torch.cuda.get_device_properties(place)
    shared = driver.active.utils.get_device_properties(place.index)["max_shared_mem"]
    return Specs(10 * found.major + found.minor, found.multi_processor_count, shared)


class Gpu(Protocol):
    """All work goes to one stream, and so runs in order."""

    @property
    def place(self) -> torch.device: ...

    @property
    def name(self) -> str: ...

    @property
    def specs(self) -> Specs: ...

    def current(self) -> AbstractContextManager[object]:
        """Within it, this thread's kernels go to this device."""

    def pinned(self, count: int) -> Tensor:
        """Host memory for int32 words, that the device can reach by itself."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy to or from pinned memory."""

    def mark(self) -> Callable[[], None]:
        """The result waits for all that has been queued so far."""

    def graph_pool(self) -> GraphPool: ...

    def memory(self) -> Memory:
        """After giving back what PyTorch holds but does not use."""

    def peak(self, work: Callable[[], object]) -> int:
        """The most bytes that PyTorch holds during `work`, above what it held before."""

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on `work`, as a graph and with a cold L2 cache.

        `work` must have run before, to load its kernels.
        """


@functools.cache
def _hash_triton_ahead() -> None:
    """Before it looks up its first kernel, Triton hashes its own library of hundreds of megabytes.
    That can happen while the weights load."""

    def hash_triton() -> None:
        from triton.runtime.cache import triton_key

        triton_key()

    threading.Thread(target=hash_triton, name="tokenmill-triton").start()


class CudaGpu:
    def __init__(self, index: int) -> None:
        self.place = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        major, minor = torch.cuda.get_device_capability(index)
        if major < 8:
            raise ConfigError(
                f"{self.name} has compute capability {major}.{minor}, but the CUDA backend needs "
                "8.0 or later; set device='cpu'"
            )
        self.specs = read_specs(self.place)
        _hash_triton_ahead()

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.place)

    def pinned(self, count: int) -> Tensor:
        # PyTorch recycles this memory, but not while a copy that uses it is queued.
        return torch.empty(count, dtype=torch.int32, device="cpu", pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Callable[[], None]:
        event = torch.Event(self.place)
        event.record()
        return event.synchronize

    def graph_pool(self) -> GraphPool:
        return CudaGraphPool()

    def memory(self) -> Memory:
        with CAPTURING:
            torch.cuda.synchronize(self.place)
            torch.cuda.empty_cache()
        return Memory(*torch.cuda.mem_get_info(self.place))

    def peak(self, work: Callable[[], object]) -> int:
        self.memory()
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_reserved(self.place)
        work()
        return torch.cuda.max_memory_reserved(self.place) - before

    def time(self, work: Callable[[], object]) -> float:
        replay, _ = self.graph_pool().capture(work)
        # Reading this evicts the cache and, unlike writing, leaves nothing to write back. It also
        # keeps the device busy while the host queues the replay.
        filler = torch.zeros(128 << 20, device=self.place)
        laps = [[torch.Event(self.place, enable_timing=True) for _ in range(2)] for _ in range(15)]
        for start, end in laps:
            filler.sum()
            start.record()
            replay()
            end.record()
        torch.cuda.synchronize(self.place)
        return statistics.median(start.elapsed_time(end) for start, end in laps) / 1000
