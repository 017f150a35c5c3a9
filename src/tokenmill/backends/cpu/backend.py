"""Chooses the kernels, and turns a recorded model into a runner."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Drawn, Draws, Floats, ForwardBatch, Ints
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.memory import reserve
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.recorder import BATCH, Recorder
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.backends.specs import CacheSpec
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BLOCK_SIZE, BackendConfig, StepLimits
from tokenmill.errors import ConfigError, EngineStoppedError

assert _native.BLOCK_SIZE == BLOCK_SIZE


def choose_instruction_set() -> str:
    available = _native.instruction_sets()
    name = os.environ.get("TOKENMILL_CPU_ISA", "").strip().lower() or available[0]
    if name not in available:
        raise ConfigError(
            f"TOKENMILL_CPU_ISA is {name!r}, but this CPU runs only {', '.join(available)}"
        )
    return name


class CpuBackend:
    overlaps = False

    def __init__(self, config: BackendConfig, build: ModelBuilder, group: Group) -> None:
        self._instruction_set = choose_instruction_set()
        try:
            self.device = _native.Device(self._instruction_set, config.num_threads)
        except RuntimeError as error:
            raise ConfigError(f"cannot start {config.num_threads} threads: {error}") from None
        self._packer = Packer(self.device, config, self._instruction_set)
        self.ops = Recorder(self._packer)
        self._model = build(self.ops)

    @property
    def arithmetic(self) -> str:
        encodings = dict.fromkeys(str(e) for e, _ in self._packer.weights_by_encoding.most_common())
        size = self._packer.arena.used / 2**20
        return (
            f"{self._instruction_set} kernels, {' and '.join(encodings)} weights ({size:,.0f} MiB)"
        )

    @property
    def block_bytes(self) -> int:
        return sum(2 * spec.num_kv_heads * _block_numbers(spec) for spec in self._model.caches)

    def spare_memory(self, limits: StepLimits) -> int:
        return Machine().available_memory()

    def start(self, limits: StepLimits, num_blocks: int) -> "CpuRunner":
        self.ops.caches += [reserve_cache(spec, num_blocks) for spec in self._model.caches]
        logits = self._model.forward(BATCH, None)
        program, tape = self.ops.program, _native.Tape(self.device)
        buffers = program.emit(tape, program.plan(limits))
        return CpuRunner(tape, buffers[logits], self.ops.caches)


class CpuRunner:
    """The tape keeps the weights, the cache, the buffers and the threads alive."""

    def __init__(
        self, tape: _native.Tape, logits: _native.Buffer, caches: Sequence[NDArray[np.uint16]]
    ) -> None:
        self._caches = caches
        self._loaded: tuple[_native.Tape, _native.Buffer] | None = tape, logits

    def run(
        self, batch: ForwardBatch[Ints], draws: Draws, hidden: Floats | None = None
    ) -> Callable[[], Drawn]:
        if self._loaded is None:
            raise EngineStoppedError("the engine is closed")
        tape, logits = self._loaded
        drawn = Drawn.blank(draws)
        tape.run(replace(batch, block_tables=batch.block_tables[0]), logits, draws, drawn)
        return lambda: drawn

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[:, target] = cache[:, source]

    def close(self) -> None:
        self._loaded, self._caches = None, ()


def reserve_cache(spec: CacheSpec, num_blocks: int) -> NDArray[np.uint16]:
    memory = reserve(2 * spec.num_kv_heads * num_blocks * _block_numbers(spec))
    return memory.view(np.uint16).reshape(spec.num_kv_heads, num_blocks, -1)


def _block_numbers(spec: CacheSpec) -> int:
    """The keys and values of one head in one block."""
    return 2 * BLOCK_SIZE * (spec.head_dim + -spec.head_dim % _native.ROW_ALIGNMENT)
