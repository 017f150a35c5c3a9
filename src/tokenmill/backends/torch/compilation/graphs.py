"""CUDA graphs: the one memory pool, and the graphs around compiled pieces."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")

CAPTURING = threading.RLock()
"""Hold it to wait for the whole device or to free its memory, which would void the capture of an
engine in another thread."""
_NUM_STREAMS = 32
"""PyTorch does not make streams, but hands out this many in turn."""
_pools: "weakref.WeakSet[CudaGraphPool]" = weakref.WeakSet()

Value = Tensor | int
"""What passes between the pieces of a graph: tensors, and counts."""


class Compiled(Protocol):
    def __call__(self, *args: Value) -> Sequence[Value]: ...


class GraphPool(Protocol):
    """Graphs that share their memory, and so must never run at the same time."""

    def capture(self, run: Callable[[], _T]) -> tuple[Callable[[], None], _T]:
        """Record the device work of `run`, and return its replay and what it returned.

        Nothing is computed until the replay. `run` must have run before, to load its kernels.
        """

    def borrow(self, tensor: Tensor) -> Tensor:
        """A captured output that does not hold its memory, which later captures may then reuse."""


class CudaGraphPool:
    def __init__(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        self._is_empty = True
        # Graphs captured on one stream share a cuBLAS workspace, which PyTorch frees with the first
        # of them to go. So no other engine's graphs may have this stream.
        new_stream: Callable[[], torch.cuda.Stream] = torch.cuda.Stream
        with CAPTURING:
            taken = [pool._stream for pool in _pools]
            for _ in range(_NUM_STREAMS):
                self._stream: torch.cuda.Stream = new_stream()
                if self._stream not in taken:
                    break
            _pools.add(self)

    def capture(self, run: Callable[[], _T]) -> tuple[Callable[[], None], _T]:
        """Unlike `torch.cuda.graph`, it does not empty PyTorch's caches for every graph, and it
        restores the stream after a failure."""
        graph = torch.cuda.CUDAGraph()
        with CAPTURING, _no_collection(), torch.cuda.stream(self._stream):
            torch.cuda.synchronize()
            if self._is_empty:  # During a capture, the pool cannot take over cached memory.
                torch.cuda.empty_cache()
                self._is_empty = False
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            graph.capture_begin(self._handle, "thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()
        return functools.partial(self._replay, graph), result

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """Being a method, it keeps the stream taken for as long as the graph lives."""
        graph.replay()

    @staticmethod
    def borrow(tensor: Tensor) -> Tensor:
        owner = tensor.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(
            owner.data_ptr(), tensor.device, owner.nbytes()
        )
        offset = tensor.storage_offset()
        return tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The collector could destroy a dropped engine's graph, which would void a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Captured(NamedTuple):
    replay: Callable[[], None]
    addresses: list[int]
    outputs: Sequence[Value]


class PieceGraphs:
    """A graph for each piece and size. The pieces of one size replay in the order of capture."""

    def __init__(self, pool: GraphPool) -> None:
        self._pool = pool
        self.size: int | None = None
        """The padded token count of the running step, or None to run it without graphs."""

    def wrap(self, piece: Compiled, per_token: Sequence[int]) -> Compiled:
        """`per_token` indexes the arguments that are not weights. They must not move."""
        graphs: dict[int, _Captured] = {}

        def run(*args: Value) -> Sequence[Value]:
            if self.size is None:
                return piece(*args)
            inputs = (args[index] for index in per_token)
            addresses = [value.data_ptr() for value in inputs if isinstance(value, Tensor)]
            if (graph := graphs.get(self.size)) is None:
                replay, outputs = self._pool.capture(lambda: piece(*args))
                # Within this step the outputs are held for as long as they are read, so the pool
                # reuses their memory just where an eager step would.
                kept = [self._pool.borrow(v) if isinstance(v, Tensor) else v for v in outputs]
                graphs[self.size] = _Captured(replay, addresses, kept)
                replay()
                return outputs
            if addresses != graph.addresses:
                raise RuntimeError(
                    "an input of a captured piece has moved; an op that splits the graph must "
                    "write its rows into a tensor that its caller allocated"
                )
            graph.replay()
            return graph.outputs

        return run
