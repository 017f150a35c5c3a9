"""Queues a step on the device and returns."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.batch import (
    DRAFT_ROWS,
    DRAFT_STATES,
    Array,
    ForwardBatch,
    Outputs,
    Penalties,
    SamplingBatch,
    Shape,
)
from tokenmill.backends.programs import ProgramRunner, Sample, check_inputs, draft_rows, mode_for
from tokenmill.backends.torch.compilation.model import CompiledProgram
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.graphs import StepGraphs
from tokenmill.backends.torch.cuda.kernels.draws import resolve_ids
from tokenmill.backends.torch.cuda.kernels.penalties import TokenCounts
from tokenmill.backends.torch.cuda.offload import HostExperts
from tokenmill.backends.torch.cuda.padding import Packing
from tokenmill.backends.torch.cuda.sampler import arrays_to_upload, as_sampler_output, sample
from tokenmill.backends.torch.cuda.staging import Staging
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.weights.sleep import Sleeper
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.choices import LogprobsMode, MemoryPart
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.messages.adapter import Adapter


@dataclass(frozen=True)
class CapturedProgram:
    program: CompiledProgram
    """For the steps that no graph holds."""
    packing: Packing
    graphs: StepGraphs | None


class CudaRunner(ProgramRunner):
    def __init__(
        self,
        gpu: Gpu,
        ops: TorchOps,
        capture: Callable[[], Mapping[str, CapturedProgram]],
        logprobs_mode: LogprobsMode = "raw_logprobs",
        host: HostExperts | None = None,
        max_num_seqs: int = 0,
    ) -> None:
        self._gpu = gpu
        self._ops: TorchOps | None = ops
        self._capture, self._programs = capture, capture()
        self._logprobs_mode, self._host = logprobs_mode, host
        self._sleeper = Sleeper(moves_weights=True)
        self._staging = Staging(gpu)
        self._counts = TokenCounts(max_num_seqs)
        self._last_results = torch.zeros(1, 3, dtype=torch.int32, device=gpu.place)
        self._draft_states: dict[str, Tensor] = {}
        """The latest of each program. They last while another runs, as each has its own pool."""

    def launch(
        self, program: str, batch: ForwardBatch[Array], sampling: SamplingBatch | None = None
    ) -> Callable[[], Outputs]:
        mode = mode_for(program, self._logprobs_mode)
        extras = [] if sampling is None else arrays_to_upload(sampling, mode)
        with self._open() as ops:
            outputs, uploaded = self._forward(program, batch, extras, ops.dtype)
            return self._finish(outputs, sampling, uploaded, mode)

    def launch_forward(self, program: str, batch: ForwardBatch[Array]) -> Sample:
        mode = mode_for(program, self._logprobs_mode)
        with self._open() as ops:
            outputs, _ = self._forward(program, batch, [], ops.dtype)

        def sample_later(
            sampling: SamplingBatch, penalties: Penalties | None = None
        ) -> Callable[[], Outputs]:
            arrays = arrays_to_upload(sampling, mode)
            with self._open():
                uploaded = self._staging.upload([*arrays, *(penalties or ())])
                return self._finish(outputs, sampling, uploaded, mode, uploaded[len(arrays) :])

        return sample_later

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        with self._open() as ops:
            ops.load_adapter(slot, adapter)

    def copy_block(self, source: int, target: int) -> None:
        with self._open() as ops:
            ops.cache.copy_block(source, target)

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        with self._open() as ops:
            data: NDArray[np.uint8] = ops.cache.read_blocks(blocks)
        return data

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        with self._open() as ops:
            ops.cache.write_blocks(blocks, data)

    def read_state(self, slot: int, start: int, stop: int) -> NDArray[np.uint8]:
        with self._open() as ops:
            return ops.states.read(slot, start, stop)

    def write_state(self, slot: int, start: int, data: NDArray[np.uint8]) -> None:
        with self._open() as ops:
            ops.states.write(slot, start, data)

    def update_weights(
        self, tensors: Mapping[str, StoredTensor], are_borrowed: bool, has_files: bool = True
    ) -> None:
        with self._open() as ops:
            ops.weights.table.update(tensors, are_borrowed, has_files)
        if self._host and self._host.runner:
            self._host.runner.update_weights(tensors, are_borrowed, has_files)

    def release(self, part: MemoryPart, keeps_weights: bool) -> None:
        with self._open() as ops:
            self._programs, self._draft_states = {}, {}
            self._counts.release()
            self._sleeper.release(ops, part, keeps_weights)
            gc.collect()
            self._gpu.memory()
        if self._host and self._host.runner:
            self._host.runner.release(part, keeps_weights)

    def restore(self, part: MemoryPart) -> None:
        with self._open():
            try:
                self._sleeper.restore(part)
                if self._sleeper.is_awake and not self._programs:
                    self._programs = self._capture()
            except torch.OutOfMemoryError as error:
                raise ConfigError(
                    f"{self._gpu.name} has too little free memory to wake up; free what other "
                    "programs hold, and try again"
                ) from error

    def close(self) -> None:
        if self._ops is None:
            return
        with self._gpu.current():
            self._counts.release()
            self._ops.cache.pools.clear()
            self._ops.states.allocate(0)
            self._ops, self._programs, self._draft_states = None, {}, {}
            self._capture, self._host, self._sleeper = dict, None, Sleeper(moves_weights=True)
            gc.collect()  # compiled pieces hold the weights and their graphs in cycles
            with contextlib.suppress(RuntimeError):  # after a fault, every call repeats it
                self._gpu.memory()

    def _forward(
        self,
        program: str,
        batch: ForwardBatch[Array],
        extras: Sequence[NDArray[np.generic]],
        dtype: torch.dtype,
    ) -> tuple[list[tuple[str, Tensor]], list[Tensor]]:
        """The outputs that go to the host or are sampled, and `extras` on the device."""
        captured = self._programs[program]
        batch, step = check_inputs(batch, captured.program.inputs)
        padded, uploaded = self._start(captured, batch, step, extras, dtype)
        axes = captured.program.outputs
        if DRAFT_STATES in padded:
            self._draft_states[program] = padded[DRAFT_STATES]
        names = (name for name in padded if name != DRAFT_STATES)
        return [(name, padded[name][: step.along(axes[name])]) for name in names], uploaded

    def _finish(
        self,
        outputs: list[tuple[str, Tensor]],
        sampling: SamplingBatch | None,
        uploaded: Sequence[Tensor],
        mode: LogprobsMode,
        penalties: Sequence[Tensor] = (),
    ) -> Callable[[], Outputs]:
        def penalize(work: Tensor) -> None:
            if penalties:
                self._counts.penalize(work, penalties, self._last_results)

        read_sampled = None
        if sampling is not None:
            _, logits = outputs.pop(0)
            if len(logits):
                self._last_results = sample(logits, sampling, uploaded, mode, penalize)
            # Even without rows there is a wait, or the host would run ahead without bound.
            read_sampled = self._staging.download(self._last_results[: len(logits)])
        reads = {n: self._staging.download(t.float().view(torch.int32)) for n, t in outputs}
        outputs.clear()  # Their memory is free for the next step.
        return lambda: Outputs(
            {name: read().view(np.float32) for name, read in reads.items()},
            as_sampler_output(read_sampled()) if read_sampled else None,
        )

    def _start(
        self,
        captured: CapturedProgram,
        batch: ForwardBatch[Array],
        step: Shape,
        extras: Sequence[NDArray[np.generic]],
        dtype: torch.dtype,
    ) -> tuple[Mapping[str, Tensor], list[Tensor]]:
        """The program's outputs, which may end in padding, and `extras` on the device."""
        graphs, packing = captured.graphs, captured.packing
        padded = None if graphs is None else graphs.fit(step)
        states = None
        if DRAFT_ROWS in batch.arrays:  # The rows go up in the place of the states.
            source, rows = draft_rows(batch)
            states = self._draft_states[source]
            batch = ForwardBatch(**batch.arrays, **{DRAFT_STATES: rows})
        arrays = packing.pack(batch, padded or step)
        uploaded = self._staging.upload([*arrays, *extras])
        ints, tables, *floats = (t.view(a.shape) for a, t in zip(arrays, uploaded, strict=False))
        if states is not None:
            floats = [states.index_select(0, floats[0])]
        tensors = [ints, tables, *(tensor.to(dtype) for tensor in floats)]
        if batch.token_ids.min(initial=0) < 0:
            resolve_ids(ints[0], self._last_results)
        if graphs is not None and padded is not None:
            outputs = graphs.replay(padded, tensors)
        else:
            outputs = captured.program.forward(packing.view(tensors, step))
        return outputs, uploaded[len(arrays) :]

    @contextlib.contextmanager
    def _open(self) -> Iterator[TorchOps]:
        if self._ops is None:
            raise EngineStoppedError("the engine is closed")
        with self._gpu.current(), torch.inference_mode():
            yield self._ops
