"""`Ops` that pack weights when a layer is made, and record instructions when it is called."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Floats, ForwardBatch, Ints
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.packing import Packer, Product
from tokenmill.backends.cpu.program import Buffers, Instruction, Program, Value
from tokenmill.backends.ops import AttentionSpec
from tokenmill.checkpoints.checkpoint import StoredTensor

_ARRAY = Value(width=0)
BATCH = ForwardBatch(_ARRAY, _ARRAY, _ARRAY, _ARRAY, _ARRAY, _ARRAY)
"""What a model is recorded with. The tape hands the real arrays to the kernels that read them."""


class Recorder:
    def __init__(self, packer: Packer) -> None:
        self._packer = packer
        self._num_attention_layers = 0
        self.program = Program()
        self.caches: list[NDArray[np.uint16]] = []
        """One per attention layer, added before the program is emitted."""

    def embedding(self, table: StoredTensor) -> Callable[[Value], Value]:
        matrix = self._packer.table(table)

        def layer(token_ids: Value) -> Value:
            out = Value(matrix.inputs)
            self._record([], [out], lambda tape, at: tape.embed(matrix, at[out]))
            return out

        return layer

    def rotary(self, frequencies: Floats, magnitude: float) -> Callable[[Value], Value]:
        def layer(positions: Value) -> Value:
            out = Value(2 * len(frequencies))
            self._record([], [out], lambda tape, at: tape.rotary(frequencies, magnitude, at[out]))
            return out

        return layer

    def norm(self, weight: StoredTensor, eps: float) -> Callable[[Value], Value]:
        gain = weight.read_float32()

        def layer(x: Value) -> Value:
            out = Value(x.width, x.per_token)
            self._record([x], [out], lambda tape, at: tape.norm(gain, eps, at[x], at[out]))
            return out

        return layer

    def add_norm(
        self, weight: StoredTensor, eps: float
    ) -> Callable[[Value, Value], tuple[Value, Value]]:
        gain = weight.read_float32()

        def layer(x: Value, residual: Value) -> tuple[Value, Value]:
            out, total = Value(x.width, x.per_token), Value(x.width, x.per_token)
            self._record(
                [x, residual],
                [out, total],
                lambda tape, at: tape.add_norm(gain, eps, at[x], at[residual], at[out], at[total]),
            )
            return out, total

        return layer

    def linear(self, *parts: StoredTensor) -> Callable[[Value], Value]:
        return self._products(self._packer.side_by_side(parts))

    def gated_linear(self, gate: StoredTensor, up: StoredTensor) -> Callable[[Value], Value]:
        return self._products([self._packer.gated(gate, up)])

    def head(self, weight: StoredTensor) -> Callable[[Value], Value]:
        return self._products([Product(self._packer.table(weight))])

    def attention(
        self, spec: AttentionSpec
    ) -> Callable[[Value, Value, ForwardBatch[Value]], Value]:
        index, caches = self._num_attention_layers, self.caches
        self._num_attention_layers += 1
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

    def _products(self, products: Sequence[Product]) -> Callable[[Value], Value]:
        def layer(x: Value) -> Value:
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
