"""CUDA graphs: the one memory pool, and the graphs around compiled pieces."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")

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
        # Graphs captured on one stream share a cuBLAS workspace, which PyTorch frees with the first
        # of them to go. On its default stream for captures, that could be another engine's.
        new_stream: Callable[[], torch.cuda.Stream] = torch.cuda.Stream
        self._stream = new_stream()

    def capture(self, run: Callable[[], _T]) -> tuple[Callable[[], None], _T]:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        capturing = torch.cuda.graph(graph, self._handle, self._stream, "thread_local")
        with _no_collection(), capturing:
            result = run()
        return graph.replay, result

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
