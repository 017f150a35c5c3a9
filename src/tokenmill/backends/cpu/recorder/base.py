"""What the recorder's groups of ops share: its state, and the plainest ways to record."""

from collections.abc import Callable

from tokenmill.backends.batch import (
    ForwardBatch,
    Input,
)
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import EmbeddingSlots, ProjectionSlots
from tokenmill.backends.cpu.cache import Cache, States
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.trace import Buffer, Trace, Value
from tokenmill.backends.group import Group
from tokenmill.backends.ops import (
    Activation,
    NormSpec,
)
from tokenmill.config.sections import AdapterLimits

Batch = ForwardBatch[Value]


class RecorderBase:
    def __init__(
        self,
        packer: Packer,
        adapters: AdapterLimits,
        group: Group,
        cache_format: _native.CacheFormat,
    ) -> None:
        self._packer = packer
        self._adapters = adapters
        self._group = group
        self._cache_format = cache_format
        self.trace = Trace()
        self.slots: list[ProjectionSlots | EmbeddingSlots] = []
        self.embedding_deltas: dict[Value, EmbeddingSlots] = {}
        """Values that their slots must write before each step."""
        self.caches: list[Cache] = []
        """One for each of `Model.caches`, added before any layer is called."""
        self.states = States()

    def _map(self, emit: Callable[[_native.Tape, Buffer, Buffer], None], x: Value) -> Value:
        """Records an instruction from `x` to an output of its shape."""
        out = x.like()
        self.trace.record([x], [out], lambda tape, at: emit(tape, at[x], at[out]))
        return out

    def _map_pair(
        self, emit: Callable[[_native.Tape, Buffer, Buffer, Buffer], None], x: Value, y: Value
    ) -> Value:
        """The same with a second input."""
        out = x.like()
        self.trace.record([x, y], [out], lambda tape, at: emit(tape, at[x], at[y], at[out]))
        return out

    def _norm(self, spec: NormSpec) -> _native.Norm:
        bias = self._packer.floats(spec.bias) if spec.bias else None
        return _native.Norm(self._packer.floats(spec.weight), bias, spec.eps, spec.centered)


def native_input(given: Input) -> _native.Input:
    return Value(0, given.axis, given.name).as_input()


def native_activation(name: Activation | None) -> _native.Activation:
    return _native.Activation[(name or "none").upper()]
