"""Records the light ops: lookups, norms, elementwise steps, moving rows, and sums over ranks."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenmill.backends.batch import (
    Floats,
    Ints,
)
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import EmbeddingSlots
from tokenmill.backends.cpu.recorder.base import (
    Batch,
    RecorderBase,
    native_activation,
)
from tokenmill.backends.cpu.trace import Buffer, Buffers, Value
from tokenmill.backends.group import Group
from tokenmill.backends.ops import (
    Activation,
    Merging,
    NormSpec,
    Pooling,
)
from tokenmill.checkpoints.checkpoint import StoredTensor


class RowOps(RecorderBase):
    def embedding(self, table: StoredTensor, scale: float = 1.0) -> Callable[[Value], Value]:
        matrix = self._packer.table(table)

        def layer(ids: Value) -> Value:
            out = ids.like(matrix.inputs)
            self.trace.record(
                [], [out], lambda tape, at: tape.embed(matrix, ids.as_input(), scale, at[out])
            )
            return out

        return layer

    def embedding_delta(
        self, table: StoredTensor, scale: float = 1.0
    ) -> Callable[[Value, Batch], Value]:
        if not self._adapters.num_slots:
            return lambda x, batch: x
        slots = EmbeddingSlots(scale)
        self.slots.append(slots)

        def layer(x: Value, batch: Batch) -> Value:
            deltas = x.like()
            self.trace.given(deltas)
            self.embedding_deltas[deltas] = slots
            return self.add(deltas, x)

        return layer

    def norm(self, spec: NormSpec) -> Callable[[Value], Value]:
        norm = self._norm(spec)

        def layer(x: Value) -> Value:
            out = x.like()
            self.trace.record([x], [out], lambda tape, at: tape.norm(norm, at[x], at[out]))
            return out

        return layer

    def add_norm(
        self, spec: NormSpec, scale: float = 1.0
    ) -> Callable[[Value, Value], tuple[Value, Value]]:
        norm = self._norm(spec)

        def layer(x: Value, residual: Value) -> tuple[Value, Value]:
            out, total = x.like(), x.like()

            def emit(tape: _native.Tape, at: Buffers) -> None:
                tape.add_norm(norm, scale, at[x], at[residual], at[out], at[total])

            self.trace.record([x, residual], [out, total], emit)
            return out, total

        return layer

    def sigmoid_gate(self) -> Callable[[Value, Value], Value]:
        return lambda x, gates: self._map_pair(_native.Tape.sigmoid_gate, x, gates)

    def norm_across_ranks(self, spec: NormSpec) -> Callable[[Value], Value]:
        assert not spec.bias
        assert not spec.centered
        if (group := self._group).size == 1:
            return self.norm(spec)
        gain = self._packer.floats(spec.weight)

        def layer(x: Value) -> Value:
            out = x.like()

            def emit(tape: _native.Tape, at: Buffers) -> None:
                tape.callback(at[x], _normalize(group, gain, spec.eps, at[x], at[out]))

            self.trace.record([x], [out], emit)
            return out

        return layer

    def head_norm(self, head_dim: int, eps: float) -> Callable[[Value], Value]:
        return lambda x: self._map(lambda tape, *at: tape.head_norm(head_dim, eps, *at), x)

    def scale(self, factor: StoredTensor) -> Callable[[Value], Value]:
        weight = self._packer.floats(factor)
        return lambda x: self._map(lambda tape, *at: tape.scale(weight, *at), x)

    def standardize(self, shift: StoredTensor, scale: StoredTensor) -> Callable[[Value], Value]:
        weights = self._packer.floats(shift), self._packer.floats(scale)
        return lambda x: self._map(lambda tape, *at: tape.standardize(*weights, *at), x)

    def clamp(
        self, low: StoredTensor, high: StoredTensor, activation: Activation | None
    ) -> Callable[[Value], Value]:
        settings = (
            self._packer.floats(low),
            self._packer.floats(high),
            native_activation(activation),
        )
        return lambda x: self._map(lambda tape, *at: tape.clamp(*settings, *at), x)

    def position_scale(self, beta: float, period: int) -> Callable[[Value, Batch], Value]:
        def layer(x: Value, batch: Batch) -> Value:
            settings = beta, period, batch.positions.as_input()
            return self._map(lambda tape, *at: tape.position_scale(*settings, *at), x)

        return layer

    def multiply(self) -> Callable[[Value, Value], Value]:
        return lambda x, y: self._map_pair(_native.Tape.multiply, x, y)

    def concat(self) -> Callable[[Sequence[Value]], Value]:
        def layer(parts: Sequence[Value]) -> Value:
            out = parts[0].like(sum(part.width for part in parts))

            def emit(tape: _native.Tape, at: Buffers) -> None:
                column = 0
                for part in parts:
                    tape.copy_columns(at[part], at[out], column)
                    column += part.width

            self.trace.record(parts, [out], emit)
            return out

        return layer

    def add(self, x: Value, residual: Value, scale: float = 1.0) -> Value:
        return self._map_pair(lambda tape, *at: tape.add(scale, *at), x, residual)

    def spread(self, columns: Ints, width: int, fill: float) -> Callable[[Value], Value]:
        def layer(x: Value) -> Value:
            out = x.like(width)
            self.trace.record(
                [x], [out], lambda tape, at: tape.spread(columns, fill, at[x], at[out])
            )
            return out

        return layer

    def place_rows(self, x: Value | None, patches: Value, indices: Value) -> Value:
        out = indices.like(patches.width)

        def emit(tape: _native.Tape, at: Buffers) -> None:
            tape.place_rows(at[x] if x else None, at[patches], indices.as_input(), at[out])

        self.trace.record([x, patches] if x else [patches], [out], emit)
        return out

    def merge_rows(self, x: Value, rows: Value, count: int, merging: Merging) -> Value:
        averages = merging == "mean"
        out = rows.like(x.width if averages else count * x.width)
        self.trace.record(
            [x], [out], lambda tape, at: tape.merge_rows(count, averages, at[x], at[out])
        )
        return out

    def gather_rows(self, x: Value, rows: Value) -> Value:
        return self._pool(x, _native.Pooling.LAST)

    def pool(self, x: Value, pooling: Pooling, batch: Batch) -> Value:
        return self._pool(x, _native.Pooling[pooling.upper()])

    def all_reduce(self, x: Value) -> Value:
        group = self._group
        if group.size > 1:
            self.trace.record([x], [], lambda tape, at: tape.callback(at[x], _sum(group, at[x])))
        return x

    def _pool(self, x: Value, pooling: _native.Pooling) -> Value:
        out = Value(x.width, "logit_row")
        self.trace.record([x], [out], lambda tape, at: tape.pool(pooling, at[x], at[out]))
        return out


def _sum(group: Group, buffer: Buffer) -> Callable[[int], None]:
    def all_reduce(count: int) -> None:
        if count:
            rows = buffer.rows(count)
            values = np.ascontiguousarray(rows)
            group.all_reduce(values)
            rows[:] = values

    return all_reduce


def _normalize(
    group: Group, gain: Floats, eps: float, x: Buffer, out: Buffer
) -> Callable[[int], None]:
    def normalize(count: int) -> None:
        if count:
            rows = x.rows(count)
            squares = np.square(rows).sum(axis=1, keepdims=True)
            group.all_reduce(squares)
            out.rows(count)[:] = rows / np.sqrt(squares / (x.width * group.size) + eps) * gain

    return normalize
