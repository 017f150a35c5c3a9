"""Queues a step on the device and returns."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.batch import Drawn, Draws, Floats, ForwardBatch, Ints
from tokenmill.backends.torch.compilation.model import Forward
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.graphs import StepGraphs
from tokenmill.backends.torch.cuda.kernels.draws import resolve_ids
from tokenmill.backends.torch.cuda.padding import Shape, pad, view_batch
from tokenmill.backends.torch.cuda.sampler import arrays_to_upload, as_drawn, sample
from tokenmill.backends.torch.cuda.staging import Staging
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.errors import EngineStoppedError
from tokenmill.messages.adapter import Adapter


@dataclass(frozen=True)
class Program:
    """A model that is ready to run."""

    ops: TorchOps
    forward: Forward
    """For the steps that no graph holds."""
    graphs: StepGraphs | None
    gives_tokens: bool
    """Whether the output has a row for each token, rather than for each logit row."""


class CudaRunner:
    def __init__(self, gpu: Gpu, program: Program) -> None:
        self._gpu = gpu
        self._program: Program | None = program
        self._staging = Staging(gpu)
        self._last_results = torch.zeros(1, 3, dtype=torch.int32, device=gpu.place)

    def run(
        self, batch: ForwardBatch[Ints], draws: Draws, hidden: Floats | None = None
    ) -> Callable[[], Drawn]:
        rows = len(batch.logit_rows)
        with self._open() as program:
            logits, uploaded = self._start(program, batch, hidden, arrays_to_upload(draws))
            if rows:
                self._last_results = sample(logits[:rows], draws, uploaded)
            # Even without rows there is a wait, or the host would run ahead without bound.
            read = self._staging.download(self._last_results[:rows])
        return lambda: as_drawn(read())

    def forward(self, batch: ForwardBatch[Ints], hidden: Floats | None = None) -> Floats:
        with self._open() as program:
            output, _ = self._start(program, batch, hidden, [])
            rows = len(batch.token_ids if program.gives_tokens else batch.logit_rows)
            words = output[:rows].float().view(torch.int32)
            return self._staging.download(words)().view(np.float32)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        with self._open() as program:
            program.ops.load_adapter(slot, adapter)

    def copy_block(self, source: int, target: int) -> None:
        with self._open() as program:
            program.ops.cache.copy_block(source, target)

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        with self._open() as program:
            data: NDArray[np.uint8] = program.ops.cache.read_blocks(blocks)
        return data

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        with self._open() as program:
            program.ops.cache.write_blocks(blocks, data)

    def close(self) -> None:
        if self._program is None:
            return
        with self._gpu.current():
            self._program.ops.cache.pools.clear()
            self._program = None
            gc.collect()  # compiled pieces hold the weights and their graphs in cycles
            with contextlib.suppress(RuntimeError):  # after a fault, every call repeats it
                self._gpu.memory()

    def _start(
        self,
        program: Program,
        batch: ForwardBatch[Ints],
        hidden: Floats | None,
        extras: Sequence[NDArray[np.generic]],
    ) -> tuple[Tensor, list[Tensor]]:
        """The model's output, which may end in padding, and `extras` on the device."""
        graphs, step = program.graphs, Shape.of(batch)
        captured = None if graphs is None else graphs.fit(step)
        arrays: list[NDArray[np.generic]] = [*pad(batch, captured or step)]
        if hidden is not None:
            arrays.append(hidden)
        uploaded = self._staging.upload([*arrays, *extras])
        fields, tables, *rest = (t.view(a.shape) for a, t in zip(arrays, uploaded, strict=False))
        given = rest[0].to(program.ops.dtype) if rest else None
        if batch.token_ids.min() < 0:
            resolve_ids(fields[0], self._last_results)
        if graphs is not None and captured is not None:
            output = graphs.replay(captured, fields, tables, given)
        else:
            output = program.forward(view_batch(fields, tables, step), given)
        return output, uploaded[len(arrays) :]

    @contextlib.contextmanager
    def _open(self) -> Iterator[Program]:
        if self._program is None:
            raise EngineStoppedError("the engine is closed")
        with self._gpu.current(), torch.inference_mode():
            yield self._program
