"""Records the ops that multiply by a packed matrix: projections, heads and experts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.backends.batch import (
    Floats,
)
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import ProjectionSlots
from tokenmill.backends.cpu.recorder.base import (
    RecorderBase,
    native_activation,
)
from tokenmill.backends.cpu.recorder.experts import reserve_experts
from tokenmill.backends.cpu.trace import Buffers, Value
from tokenmill.backends.ops import (
    Activation,
    ExpertsSpec,
    MixtureSpec,
    Projection,
)

Linear = Callable[[Value, Value | None], Value]


class _Matmul(NamedTuple):
    matrix: _native.Matrix
    bias: Floats | None = None
    deltas: Sequence[_native.DeltaSlots] = ()


class MatmulOps(RecorderBase):
    def linear(self, *parts: Projection, activation: Activation | None = None) -> Linear:
        matrices = self._packer.side_by_side(parts)
        return self._linear([self._matmul(m, *parts[held]) for m, held in matrices], activation)

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        matmul = self._matmul(self._packer.gated(gate, up), gate, up, gated=True)
        return self._linear([matmul], activation)

    def head(
        self, projection: Projection, scale: float = 1.0, soft_cap: float | None = None
    ) -> Linear:
        matmul = self._matmul(self._packer.table(projection.weight), projection)
        return self._linear([matmul], None, scale, soft_cap)

    def experts(self, spec: ExpertsSpec) -> Callable[[Value], Value]:
        layer = self.mixture(spec.as_mixture())
        return lambda x: layer(x, x)

    def mixture(self, spec: MixtureSpec) -> Callable[[Value, Value], Value]:
        bias = self._packer.floats(spec.router.bias) if spec.router.bias else None
        router = self._linear([_Matmul(self._packer.matrix(spec.router.weight, "exact"), bias)])
        emit = reserve_experts(self._packer, spec, native_activation(spec.experts[0].activation))

        def layer(x: Value, router_input: Value) -> Value:
            logits, out = router(router_input, None), x.like()
            self.trace.record(
                [logits, x], [out], lambda tape, at: emit(tape, at[logits], at[x], at[out])
            )
            return out

        return layer

    def _per_head(self, heads: Sequence[Projection]) -> Callable[[Value, Value], Value]:
        matmuls = [
            self._matmul(self._packer.matrix(head.weight, head.role), head) for head in heads
        ]
        matrices = [matmul.matrix for matmul in matmuls]
        deltas = [slots for matmul in matmuls for slots in matmul.deltas]

        def layer(x: Value, lora_slots: Value) -> Value:
            out, slots = x.like(len(heads) * matrices[0].outputs), lora_slots.as_input()
            self.trace.record(
                [x],
                [out],
                lambda tape, at: tape.matmul_heads(matrices, deltas, slots, at[x], at[out]),
            )
            return out

        return layer

    def _matmul(self, matrix: _native.Matrix, *parts: Projection, gated: bool = False) -> _Matmul:
        """`matrix` holds the parts one after another or, if `gated`, in pairs of outputs."""
        bias = np.zeros(sum(part.weight.shape[0] for part in parts), np.float32)
        start, deltas = 0, []
        for part in parts:
            if part.bias:
                self._packer.floats(part.bias, bias[start : start + part.weight.shape[0]])
            if self._adapters.num_slots and part.origin:
                place = (0, start > 0) if gated else (start, False)
                self.slots.append(slots := ProjectionSlots(part, self._adapters, *place))
                deltas.append(slots.native)
            start += part.weight.shape[0]
        return _Matmul(matrix, bias if any(part.bias for part in parts) else None, deltas)

    def _linear(
        self,
        matmuls: Sequence[_Matmul],
        activation: Activation | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
    ) -> Linear:
        finish = native_activation(activation), scale, soft_cap or 0.0

        def layer(x: Value, lora_slots: Value | None) -> Value:
            out = x.like(sum(matmul.matrix.outputs for matmul in matmuls))
            slots = lora_slots.as_input() if lora_slots else None

            def emit(tape: _native.Tape, at: Buffers) -> None:
                column = 0
                for matrix, bias, deltas in matmuls:
                    tape.matmul(matrix, deltas, slots, at[x], at[out], column, bias, *finish)
                    column += matrix.outputs

            self.trace.record([x], [out], emit)
            return out

        return layer
