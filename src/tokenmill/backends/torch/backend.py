"""Runs a model on any PyTorch device, and waits for each step. Public, for device plug-ins."""

import contextlib
import functools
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
    SamplingBatch,
)
from tokenmill.backends.group import Group
from tokenmill.backends.ops import Model, ModelBuilder
from tokenmill.backends.programs import (
    ProgramRunner,
    check_inputs,
    draft_rows,
    mode_for,
    programs_of,
)
from tokenmill.backends.torch.cache import block_bytes
from tokenmill.backends.torch.compilation.model import CompiledProgram
from tokenmill.backends.torch.kernels import Kernels
from tokenmill.backends.torch.ops import TorchOps
from tokenmill.backends.torch.sampler import sample
from tokenmill.backends.torch.weights.sleep import Sleeper
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.choices import LogprobsMode, MemoryPart
from tokenmill.config.compilation import plan_compilation
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.messages.adapter import Adapter

DTYPES: Mapping[str, torch.dtype] = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


_Scope = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class Device:
    """What differs between the devices that this backend runs on."""

    place: torch.device
    auto_dtype: torch.dtype
    kernels: Kernels
    free_memory: Callable[[], int]
    current: _Scope = contextlib.nullcontext
    """Makes it the calling thread's device."""


def load_on_cpu(config: BackendConfig, build: ModelBuilder, group: Group) -> "TorchBackend":
    """`dtype="auto"` is float32, since this is the reference."""
    device = Device(torch.device("cpu"), torch.float32, Kernels(), Machine().available_memory)
    return TorchBackend(device, config, build, group)


class TorchBackend:
    overlaps = False

    def __init__(
        self, device: Device, config: BackendConfig, build: ModelBuilder, group: Group
    ) -> None:
        if config.deterministic:
            raise ConfigError(
                "deterministic=True needs the native CPU kernels or a CUDA device; "
                "PyTorch's own kernels are not batch-invariant"
            )
        self._device = device
        self._config = config
        self._working = functools.partial(_working_on, device, config.num_threads)
        self.ops = TorchOps(
            DTYPES.get(config.dtype, device.auto_dtype),
            device.place,
            quantization=config.quantization,
            adapters=config.adapters,
            group=group,
            kernels=device.kernels,
        )
        with self._working():
            self.model: Model[Tensor] = build(self.ops)
        self.weights = self.ops.weights.table
        self.logprobs_mode = config.logprobs_mode

    @property
    def arithmetic(self) -> str:
        dtype = str(self.ops.dtype).removeprefix("torch.")
        formats = " and ".join(sorted(self.ops.weights.quantized))
        name = f"torch {torch.__version__} on {self.ops.device.type}, {dtype}"
        return f"{name}, {formats} weights" if formats else name

    @property
    def block_bytes(self) -> int:
        return block_bytes(self.model.caches, self.ops.dtype)

    @property
    def state_bytes(self) -> int:
        return 4 * self.ops.states.width

    def spare_memory(self, limits: StepLimits) -> int:
        """Less an estimate, since PyTorch allocates as it goes."""
        weights = self.ops.weights
        vocabulary = max((len(table.values) for table in weights.token_tables.values()), default=0)
        activations = 8 * limits.max_rows * weights.widest
        logits = 2 * limits.max_logit_rows * vocabulary
        return max(0, self._device.free_memory() - 4 * (activations + logits))

    def start(self, limits: StepLimits, num_blocks: int) -> "TorchRunner":
        config = self._config
        plan = plan_compilation(
            config.compilation,
            enforce_eager=config.enforce_eager,
            max_tokens=limits.max_rows,
            max_seqs=limits.max_num_seqs,
            has_graphs=False,
        )
        self.ops.allocate_caches(self.model.caches, num_blocks)
        self.ops.states.allocate(limits.num_state_slots)
        with self._working():
            programs = programs_of(self.model).items()
            compiled = {name: CompiledProgram(each, plan, self.ops) for name, each in programs}
        return TorchRunner(compiled, self.ops, self._working, self.logprobs_mode)


class TorchRunner(ProgramRunner):
    def __init__(
        self,
        programs: Mapping[str, CompiledProgram],
        ops: TorchOps,
        working: _Scope,
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        self._loaded: tuple[Mapping[str, CompiledProgram], TorchOps] | None = programs, ops
        self._working = working
        self._logprobs_mode = logprobs_mode
        self._sleeper = Sleeper(moves_weights=ops.device.type != "cpu")
        self._draft_states: dict[str, Tensor] = {}
        """The latest of each program."""

    def launch(
        self, program: str, batch: ForwardBatch[Array], sampling: SamplingBatch | None = None
    ) -> Callable[[], Outputs]:
        programs, ops = self._open()
        batch, _ = check_inputs(batch, programs[program].inputs)
        with self._working(), torch.inference_mode():
            tensors = dict(as_tensors(batch, ops.device, ops.dtype).arrays)
            if tensors.pop(DRAFT_ROWS, None) is not None:
                source, rows = draft_rows(batch)
                tensors[DRAFT_STATES] = self._draft_states[source][rows.tolist()]
            results = dict(programs[program].forward(ForwardBatch(**tensors)))
            if DRAFT_STATES in results:
                self._draft_states[program] = results.pop(DRAFT_STATES)
            on_host = [(name, tensor.cpu().float()) for name, tensor in results.items()]
            mode = mode_for(program, self._logprobs_mode)
            sampled = None if sampling is None else sample(on_host.pop(0)[1], sampling, mode)
            outputs = Outputs({name: tensor.numpy().copy() for name, tensor in on_host}, sampled)
        return lambda: outputs

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        self._open()[1].load_adapter(slot, adapter)

    def copy_block(self, source: int, target: int) -> None:
        self._open()[1].cache.copy_block(source, target)

    def read_blocks(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._open()[1].cache.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._open()[1].cache.write_blocks(blocks, data)

    def read_state(self, slot: int, start: int, stop: int) -> NDArray[np.uint8]:
        return self._open()[1].states.read(slot, start, stop)

    def write_state(self, slot: int, start: int, data: NDArray[np.uint8]) -> None:
        self._open()[1].states.write(slot, start, data)

    def update_weights(
        self, tensors: Mapping[str, StoredTensor], are_borrowed: bool, has_files: bool = True
    ) -> None:
        with self._working(), torch.inference_mode():
            self._open()[1].weights.table.update(tensors, are_borrowed, has_files)

    def release(self, part: MemoryPart, keeps_weights: bool) -> None:
        ops = self._open()[1]
        with self._working(), torch.inference_mode():
            self._sleeper.release(ops, part, keeps_weights)
            if ops.device.type != "cpu":
                torch.accelerator.empty_cache()

    def restore(self, part: MemoryPart) -> None:
        with self._working(), torch.inference_mode():
            self._sleeper.restore(part)

    def close(self) -> None:
        self._sleeper = Sleeper(moves_weights=False)
        if self._loaded is not None:
            self._loaded[1].cache.pools.clear()
            self._loaded[1].states.allocate(0)
        self._loaded = None
        self._draft_states.clear()

    def _open(self) -> tuple[Mapping[str, CompiledProgram], TorchOps]:
        if self._loaded is None:
            raise EngineStoppedError("the engine is closed")
        return self._loaded


def as_tensors(
    batch: ForwardBatch[Array],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> ForwardBatch[Tensor]:
    def convert(array: Array) -> Tensor:
        if array.dtype.kind == "f":  # Copied, since a layer may overwrite its input.
            return torch.tensor(array).to(device, dtype)
        return torch.from_numpy(array).to(device).contiguous()

    return ForwardBatch(**{name: convert(array) for name, array in batch.arrays.items()})


@contextlib.contextmanager
def _working_on(device: Device, num_threads: int) -> Iterator[None]:
    """The thread count belongs to the whole process, so it is only borrowed."""
    outside = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        with device.current():
            yield
    finally:
        torch.set_num_threads(outside)
