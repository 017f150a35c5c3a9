"""Chooses the kernels, and turns a recorded model into a runner."""

import os

from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.cache import block_bytes, reserve_cache
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.program import Value
from tokenmill.backends.cpu.recorder import BATCH, Recorder
from tokenmill.backends.cpu.runner import CpuRunner, Recording
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BackendConfig, StepLimits
from tokenmill.errors import ConfigError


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
            self._device = _native.Device(self._instruction_set, config.num_threads)
        except RuntimeError as error:
            raise ConfigError(f"cannot start {config.num_threads} threads: {error}") from None
        self._packer = Packer(self._device, config, self._instruction_set)
        self._ops = Recorder(self._packer, config.adapters, group)
        self._model = build(self._ops)

    @property
    def arithmetic(self) -> str:
        encodings = dict.fromkeys(str(e) for e, _ in self._packer.weights_by_encoding.most_common())
        size = self._packer.arena.used / 2**20
        return (
            f"{self._instruction_set} kernels, {' and '.join(encodings)} weights ({size:,.0f} MiB)"
        )

    @property
    def block_bytes(self) -> int:
        return block_bytes(self._model.caches)

    def spare_memory(self, limits: StepLimits) -> int:
        return Machine().available_memory()

    def start(self, limits: StepLimits, num_blocks: int) -> CpuRunner:
        model, ops = self._model, self._ops
        ops.caches += [reserve_cache(spec, num_blocks) for spec in model.caches]
        hidden = Value(model.input_width) if model.input_width else None
        ops.program.record([], [hidden] if hidden else [])
        output = model.forward(BATCH, hidden)
        ops.program.record([output], [])  # so that no later value takes its memory
        tape = _native.Tape(self._device)
        at = ops.program.emit(tape, limits)
        return CpuRunner(
            Recording(tape, at[hidden] if hidden else None, at[output], ops.caches, ops.slots)
        )
