"""`Ops` that pack weights when a layer is made, and record instructions when it is called."""

from collections.abc import Callable

import numpy as np

from tokenmill.backends.batch import ForwardBatch
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import ProjectionSlots
from tokenmill.backends.cpu.cache import Cache
from tokenmill.backends.cpu.linear import Linear, Product, native_activation
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.program import Buffer, Buffers, Program, Value
from tokenmill.backends.group import Group
from tokenmill.backends.specs import (
    Activation,
    AttentionSpec,
    CachePlace,
    ExpertsSpec,
    NormSpec,
    Pooling,
    Projection,
    RotarySpec,
)
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import AdapterLimits

BATCH = ForwardBatch(*(Value(width=0) for _ in range(9)))
"""What a model is recorded with. The tape hands the real arrays to the kernels that read them."""

_IDS = {
    BATCH.token_ids: _native.Ids.TOKENS,
    BATCH.positions: _native.Ids.POSITIONS,
    BATCH.token_types: _native.Ids.TYPES,
}


class Recorder:
    def __init__(self, packer: Packer, adapters: AdapterLimits, group: Group) -> None:
        self._packer = packer
        self._adapters = adapters
        self._group = group
        self.program = Program()
        self.slots: list[ProjectionSlots] = []
        self.caches: list[Cache] = []
        """One for each of `Model.caches`, added before the program is emitted."""

    def embedding(self, table: StoredTensor, scale: float = 1.0) -> Callable[[Value], Value]:
        matrix = self._packer.table(table)

        def layer(ids: Value) -> Value:
            out = Value(matrix.inputs)
            self.program.record(
                [], [out], lambda tape, at: tape.embed(matrix, _IDS[ids], scale, at[out])
            )
            return out

        return layer

    def rotary(self, spec: RotarySpec) -> Callable[[ForwardBatch[Value]], Value]:
        frequencies = spec.frequencies.ravel()

        def layer(batch: ForwardBatch[Value]) -> Value:
            out = Value(2 * spec.frequencies.shape[1])
            self.program.record(
                [], [out], lambda tape, at: tape.rotary(frequencies, spec.magnitude, at[out])
            )
            return out

        return layer

    def norm(self, spec: NormSpec) -> Callable[[Value], Value]:
        norm = _read_norm(spec)

        def layer(x: Value) -> Value:
            out = Value(x.width, x.per_token)
            self.program.record([x], [out], lambda tape, at: tape.norm(norm, at[x], at[out]))
            return out

        return layer

    def add_norm(
        self, spec: NormSpec, scale: float = 1.0
    ) -> Callable[[Value, Value], tuple[Value, Value]]:
        norm = _read_norm(spec)

        def layer(x: Value, residual: Value) -> tuple[Value, Value]:
            out, total = Value(x.width, x.per_token), Value(x.width, x.per_token)
            self.program.record(
                [x, residual],
                [out, total],
                lambda tape, at: tape.add_norm(
                    norm, scale, at[x], at[residual], at[out], at[total]
                ),
            )
            return out, total

        return layer

    def linear(self, *parts: Projection, activation: Activation | None = None) -> Linear:
        # The last part is a block's values, or else the output of its attention or feed-forward.
        matrices = self._packer.side_by_side(
            [part.weight for part in parts], last_is_sensitive=activation is None
        )
        products = [self._product(matrix, *parts[held]) for matrix, held in matrices]
        return Linear(self.program, products, activation)

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        matrix = self._packer.gated(gate.weight, up.weight)
        return Linear(self.program, [self._product(matrix, gate, up, gated=True)], activation)

    def head(
        self, projection: Projection, scale: float = 1.0, soft_cap: float | None = None
    ) -> Linear:
        product = self._product(self._packer.table(projection.weight), projection)
        return Linear(self.program, [product], None, scale, soft_cap)

    def experts(self, spec: ExpertsSpec) -> Callable[[Value], Value]:
        router = self._product(self._packer.exact(spec.router), Projection(spec.router))
        gate_up, down = [], []
        for expert in spec.experts:
            assert expert.gate is not None
            gate_up.append(self._packer.gated(expert.gate.weight, expert.up.weight))
            down.append(self._packer.sensitive(expert.down.weight))
        settings = spec.top_k, spec.renormalize, native_activation(spec.experts[0].activation)

        def layer(x: Value) -> Value:
            logits = Linear(self.program, [router])(x, BATCH.token_slots)
            out = Value(x.width, x.per_token)
            self.program.record(
                [logits, x],
                [out],
                lambda tape, at: tape.experts(gate_up, down, at[logits], at[x], at[out], *settings),
            )
            return out

        return layer

    def attention(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[Value, Value | None, ForwardBatch[Value]], Value]:
        caches = self.caches
        query_norm = _read_norm(spec.query_norm) if spec.query_norm else None
        key_norm = _read_norm(spec.key_norm) if spec.key_norm else None

        def layer(qkv: Value, angles: Value | None, batch: ForwardBatch[Value]) -> Value:
            out = Value(spec.num_heads * spec.head_dim)

            def emit(tape: _native.Tape, at: Buffers) -> None:
                tape.attend(
                    caches[place.cache],
                    at[qkv],
                    at[angles] if angles else None,
                    at[out],
                    heads=spec.num_heads,
                    kv_heads=spec.num_kv_heads,
                    head_dim=spec.head_dim,
                    scale=spec.scale,
                    group=place.group,
                    window=min(spec.window or 0, 2**31 - 1),
                    soft_cap=spec.soft_cap or 0.0,
                    causal=spec.causal,
                    query_norm=query_norm,
                    key_norm=key_norm,
                )

            self.program.record([qkv, angles] if angles else [qkv], [out], emit)
            return out

        return layer

    def add(self, x: Value, residual: Value, scale: float = 1.0) -> Value:
        out = Value(x.width, x.per_token)
        self.program.record(
            [x, residual], [out], lambda tape, at: tape.add(scale, at[x], at[residual], at[out])
        )
        return out

    def gather_rows(self, x: Value, rows: Value) -> Value:
        return self.pool(x, "last", BATCH)

    def pool(self, x: Value, pooling: Pooling, batch: ForwardBatch[Value]) -> Value:
        out, kind = Value(x.width, per_token=False), _native.Pooling[pooling.upper()]
        self.program.record([x], [out], lambda tape, at: tape.pool(kind, at[x], at[out]))
        return out

    def all_reduce(self, x: Value) -> Value:
        group = self._group
        if group.size > 1:
            self.program.record([x], [], lambda tape, at: tape.pause(at[x], _summing(group, at[x])))
        return x

    def _product(self, matrix: _native.Matrix, *parts: Projection, gated: bool = False) -> Product:
        product = Product(matrix, parts, self._adapters, gated=gated)
        self.slots += product.slots
        return product


def _read_norm(spec: NormSpec) -> _native.Norm:
    bias = spec.bias.read_float32() if spec.bias else None
    return _native.Norm(spec.weight.read_float32(), bias, spec.eps, spec.centered)


def _summing(group: Group, buffer: Buffer) -> Callable[[int], None]:
    def all_reduce(count: int) -> None:
        if count:
            rows = buffer.rows(count)
            values = np.ascontiguousarray(rows)
            group.all_reduce(values)
            rows[:] = values

    return all_reduce
