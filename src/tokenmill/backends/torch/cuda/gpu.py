"""Everything that needs a real GPU, apart from the kernels. Tests replace it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tokenmill.backends.torch.compilation.graphs import CudaGraphPool, GraphPool
from tokenmill.errors import ConfigError


class Memory(NamedTuple):
    free: int
    total: int


class Gpu(Protocol):
    """All work goes to one stream, and so runs in order."""

    @property
    def place(self) -> torch.device: ...

    @property
    def name(self) -> str: ...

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

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.place)

    def pinned(self, count: int) -> Tensor:
        # PyTorch recycles this memory, but not while a copy that uses it is queued.
        return torch.empty(count, dtype=torch.int32, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Callable[[], None]:
        event = torch.Event(self.place)
        event.record()
        return event.synchronize

    def graph_pool(self) -> GraphPool:
        return CudaGraphPool()

    def memory(self) -> Memory:
        torch.cuda.synchronize(self.place)
        torch.cuda.empty_cache()
        return Memory(*torch.cuda.mem_get_info(self.place))

    def peak(self, work: Callable[[], object]) -> int:
        self.memory()
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_reserved(self.place)
        work()
        return torch.cuda.max_memory_reserved(self.place) - before
