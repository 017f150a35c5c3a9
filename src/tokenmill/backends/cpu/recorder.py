"""`Ops` that pack weights when a layer is made, and record instructions when it is called."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import ForwardBatch, Ints
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.packing import Packer, Product
from tokenmill.backends.cpu.program import Buffers, Instruction, Program, Value
from tokenmill.backends.specs import (
    Activation,
    AttentionSpec,
    CachePlace,
    NormSpec,
    Projection,
    RotarySpec,
)
from tokenmill.checkpoints.checkpoint import StoredTensor

_ARRAY = Value(width=0)
BATCH = ForwardBatch(*[_ARRAY] * 9)
"""What a model is recorded with. The tape hands the real arrays to the kernels that read them."""


class Recorder:
    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self.program = Program()
        self.caches: list[NDArray[np.uint16]] = []
        """One per attention layer, added before the program is emitted."""

    def embedding(self, table: StoredTensor, scale: float = 1.0) -> Callable[[Value], Value]:
        assert scale == 1
        matrix = self._packer.table(table)

        def layer(token_ids: Value) -> Value:
            out = Value(matrix.inputs)
            self._record([], [out], lambda tape, at: tape.embed(matrix, at[out]))
            return out

        return layer

    def rotary(self, spec: RotarySpec) -> Callable[[ForwardBatch[Value]], Value]:
        (frequencies,), magnitude = spec.frequencies, spec.magnitude

        def layer(batch: ForwardBatch[Value]) -> Value:
            out = Value(2 * len(frequencies))
            self._record([], [out], lambda tape, at: tape.rotary(frequencies, magnitude, at[out]))
            return out

        return layer

    def norm(self, spec: NormSpec) -> Callable[[Value], Value]:
        assert not spec.bias and not spec.centered
        gain, eps = spec.weight.read_float32(), spec.eps

        def layer(x: Value) -> Value:
            out = Value(x.width, x.per_token)
            self._record([x], [out], lambda tape, at: tape.norm(gain, eps, at[x], at[out]))
            return out

        return layer

    def add_norm(
        self, spec: NormSpec, scale: float = 1.0
    ) -> Callable[[Value, Value], tuple[Value, Value]]:
        assert not spec.bias and not spec.centered
        gain, eps = spec.weight.read_float32(), spec.eps

        def layer(x: Value, residual: Value) -> tuple[Value, Value]:
            out, total = Value(x.width, x.per_token), Value(x.width, x.per_token)
            self._record(
                [x, residual],
                [out, total],
                lambda tape, at: tape.add_norm(gain, eps, at[x], at[residual], at[out], at[total]),
            )
            return out, total

        return layer

    def linear(
        self, *parts: Projection, activation: Activation | None = None
    ) -> Callable[[Value, Value], Value]:
        assert activation is None and not any(part.bias for part in parts)
        return self._products(self._packer.side_by_side([part.weight for part in parts]))

    def gated_linear(
        self, gate: Projection, up: Projection, activation: Activation
    ) -> Callable[[Value, Value], Value]:
        assert activation == "silu" and not gate.bias
        return self._products([self._packer.gated(gate.weight, up.weight)])

    def head(
        self, projection: Projection, scale: float = 1.0, soft_cap: float | None = None
    ) -> Callable[[Value, Value], Value]:
        assert scale == 1 and soft_cap is None
        return self._products([Product(self._packer.table(projection.weight))])

    def all_reduce(self, x: Value) -> Value:
        return x

    def attention(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[Value, Value, ForwardBatch[Value]], Value]:
        assert not (spec.window or spec.soft_cap or spec.query_norm) and spec.causal
        index, caches = place.cache, self.caches
        shape = spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.scale

        def layer(qkv: Value, angles: Value, batch: ForwardBatch[Value]) -> Value:
            out = Value(spec.num_heads * spec.head_dim)
            self._record(
                [qkv, angles],
                [out],
                lambda tape, at: tape.attend(*shape, caches[index], at[qkv], at[angles], at[out]),
            )
            return out

        return layer

    def gather_rows(self, x: Value, rows: Value) -> Value:
        out = Value(x.width, per_token=False)
        self._record([x], [out], lambda tape, at: tape.gather_rows(at[x], at[out]))
        return out

    def _products(self, products: Sequence[Product]) -> Callable[[Value, Value], Value]:
        def layer(x: Value, slots: Value) -> Value:
            out = Value(sum(matrix.outputs for matrix, _ in products), x.per_token)
            inputs = [x if order is None else self._reorder(x, order) for _, order in products]

            def emit(tape: _native.Tape, at: Buffers) -> None:
                column = 0
                for (matrix, _), source in zip(products, inputs, strict=True):
                    tape.matmul(matrix, column, at[source], at[out])
                    column += matrix.outputs

            self._record(inputs, [out], emit)
            return out

        return layer

    def _reorder(self, x: Value, order: Ints) -> Value:
        out = Value(x.width, x.per_token)
        self._record([x], [out], lambda tape, at: tape.gather_columns(order, at[x], at[out]))
        return out

    def _record(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        emit: Callable[[_native.Tape, Buffers], None],
    ) -> None:
        self.program.instructions.append(Instruction(inputs, outputs, emit))
