"""Chooses the kernels, and records each of a model's programs on a tape."""

import math
import os
from collections import Counter

from tokenmill.backends.batch import ROW_INPUTS, ForwardBatch, Shape
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.cache import block_bytes, reserve_cache, scale_bytes
from tokenmill.backends.cpu.formats import choose_cache_format
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.recorder import Recorder
from tokenmill.backends.cpu.runner import CpuRunner, Recording, TapedProgram
from tokenmill.backends.cpu.trace import Value
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder, Program
from tokenmill.backends.programs import programs_of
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
            self.device = _native.Device(self._instruction_set, config.num_threads)
        except RuntimeError as error:
            raise ConfigError(f"cannot start {config.num_threads} threads: {error}") from None
        self.thread_pool = self.device
        self._packer = Packer(self.device, config, self._instruction_set)
        self._cache_format = choose_cache_format(config, self._instruction_set)
        self._ops = Recorder(self._packer, config.adapters, group, self._cache_format)
        self._model = build(self._ops)
        self.weights = self._packer.weights
        self.logprobs_mode = config.logprobs_mode
        self.mapped_bytes = self._fill(config)

    def _fill(self, config: BackendConfig) -> int:
        if config.weight_cache is None:
            self.weights.fill()
            return 0
        from tokenmill.backends.cpu.weight_cache import WeightCache

        memory = self.weights, self._packer.arena
        return WeightCache(config.weight_cache, config, self._instruction_set, *memory).fill()

    @property
    def arithmetic(self) -> str:
        counts = Counter[str]()
        for weight in self.weights:
            if weight.role != "exact":
                counts[weight.encoding] += sum(math.prod(source.shape) for source in weight.sources)
        encodings = (encoding for encoding, _ in counts.most_common())
        size = self._packer.arena.used / 2**20
        name = (
            f"{self._instruction_set} kernels, {' and '.join(encodings)} weights ({size:,.0f} MiB)"
        )
        if self._cache_format == _native.CacheFormat.FLOAT16:
            return name  # The keys of stored float16 entries do not name it.
        return f"{name}, {self._cache_format.name.lower()} keys and values"

    @property
    def block_bytes(self) -> int:
        return block_bytes(self._model.caches, self._cache_format)

    @property
    def scale_bytes(self) -> int:
        return scale_bytes(self._model.caches, self._cache_format)

    @property
    def state_bytes(self) -> int:
        return 4 * self._ops.states.width

    def spare_memory(self, limits: StepLimits) -> int:
        return Machine().available_memory()

    def start(self, limits: StepLimits, num_blocks: int) -> CpuRunner:
        model, ops = self._model, self._ops
        ops.caches += [reserve_cache(spec, self._cache_format, num_blocks) for spec in model.caches]
        ops.states.allocate(limits.num_state_slots)
        largest = Shape.largest(limits)
        taped = {name: self._tape(p, largest) for name, p in programs_of(model).items()}
        memory = ops.states.slots, self.weights, self._packer.arena
        return CpuRunner(Recording(taped, ops.caches, ops.slots, *memory), self.logprobs_mode)

    def _tape(self, program: Program[Value], largest: Shape) -> TapedProgram:
        trace, tape = self._ops.trace, _native.Tape(self.device)
        inputs = {i.name: Value(i.width, i.axis, i.name) for i in (*ROW_INPUTS, *program.inputs)}
        floats = {name: value for name, value in inputs.items() if value.width}
        for value in floats.values():
            trace.given(value)
        layout = Value(0, "span")  # No op takes these two as operands; the tape reads them itself.
        outputs = program.forward(ForwardBatch(span_offsets=layout, block_tables=layout, **inputs))
        trace.record(list(outputs.values()), [])  # so that no later value takes their memory
        at = trace.emit(tape, largest)
        return TapedProgram(
            tape,
            program.inputs,
            {name: at[value] for name, value in floats.items()},
            [(name, at[value]) for name, value in outputs.items()],
            [(at[v], slots) for v, slots in self._ops.embedding_deltas.items() if v in at],
            [buffer.memory for buffer in at.values()],
        )
