"""`Ops` that reserve weights when a layer is made, and record instructions when it is called."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

import numpy as np

from tokenmill.backends.batch import (
    STATE_SOURCES,
    STATE_TARGETS,
    USES_LONG_ROPE,
    Floats,
    ForwardBatch,
    Input,
    Ints,
)
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import EmbeddingSlots, ProjectionSlots
from tokenmill.backends.cpu.cache import Cache, States
from tokenmill.backends.cpu.experts import reserve_experts
from tokenmill.backends.cpu.packing import Packer
from tokenmill.backends.cpu.recurrence import reserve_recurrence
from tokenmill.backends.cpu.trace import Buffer, Buffers, Trace, Value
from tokenmill.backends.group import Group
from tokenmill.backends.ops import (
    Activation,
    AttentionSpec,
    CachePlace,
    ExpertsSpec,
    LatentAttentionSpec,
    Merging,
    MixtureSpec,
    MultiAxisRotarySpec,
    NormSpec,
    Pooling,
    Projection,
    RecurrenceSpec,
    RotarySpec,
    ShortConvSpec,
    Sight,
)
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.config.sections import AdapterLimits
from tokenmill.errors import ConfigError

Batch = ForwardBatch[Value]
Linear = Callable[[Value, Value | None], Value]


class _Matmul(NamedTuple):
    matrix: _native.Matrix
    bias: Floats | None = None
    deltas: Sequence[_native.DeltaSlots] = ()


class Recorder:
    activations: Sequence[str] = get_args(Activation)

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

    def rotary(self, spec: RotarySpec) -> Callable[[Batch], Value]:
        frequencies = np.ascontiguousarray(spec.frequencies, np.float32)

        def layer(batch: Batch) -> Value:
            out, positions = batch.positions.like(2 * frequencies.shape[1]), batch.positions
            choices = batch.arrays[USES_LONG_ROPE.name].as_input() if len(frequencies) > 1 else None
            settings = frequencies, spec.magnitude, positions.as_input(), choices
            self.trace.record([], [out], lambda tape, at: tape.rotary(*settings, at[out]))
            return out

        return layer

    def multi_axis_rotary(self, spec: MultiAxisRotarySpec) -> Callable[[Batch], Value]:
        frequencies = np.ascontiguousarray(spec.frequencies[0], np.float32)
        settings = frequencies, spec.magnitude, [_input(spec.positions[a]) for a in spec.axes]

        def layer(batch: Batch) -> Value:
            out = batch.positions.like(2 * len(frequencies))
            self.trace.record(
                [], [out], lambda tape, at: tape.multi_axis_rotary(*settings, at[out])
            )
            return out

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
        emit = reserve_experts(self._packer, spec, _activation(spec.experts[0].activation))

        def layer(x: Value, router_input: Value) -> Value:
            logits, out = router(router_input, None), x.like()
            self.trace.record(
                [logits, x], [out], lambda tape, at: emit(tape, at[logits], at[x], at[out])
            )
            return out

        return layer

    def attention(
        self, spec: AttentionSpec, place: CachePlace
    ) -> Callable[[Value, Value | None, Batch], Value]:
        return self._attention(spec, place, None)

    def attention_with_sinks(
        self, spec: AttentionSpec, place: CachePlace, sinks: StoredTensor
    ) -> Callable[[Value, Value | None, Batch], Value]:
        return self._attention(spec, place, self._packer.floats(sinks))

    def attention_with_bias(
        self, spec: AttentionSpec, place: CachePlace, bias: StoredTensor
    ) -> Callable[[Value, Value | None, Batch], Value]:
        return self._attention(spec, place, None, bias=self._packer.floats(bias))

    def attention_in_ranges(
        self, spec: AttentionSpec, place: CachePlace, sight: Sight
    ) -> Callable[[Value, Value | None, Batch], Value]:
        begins, ends = (_input(given) if given else None for given in (sight.begins, sight.ends))
        return self._attention(spec, place, None, _native.Sight(begins, ends, sight.ahead))

    def _attention(
        self,
        spec: AttentionSpec,
        place: CachePlace,
        sinks: Floats | None,
        sight: _native.Sight | None = None,
        bias: Floats | None = None,
    ) -> Callable[[Value, Value | None, Batch], Value]:
        query_norm = self._norm(spec.query_norm) if spec.query_norm else None
        key_norm = self._norm(spec.key_norm) if spec.key_norm else None

        def layer(qkv: Value, angles: Value | None, batch: Batch) -> Value:
            out = qkv.like(spec.num_heads * spec.head_dim)

            def emit(tape: _native.Tape, at: Buffers) -> None:
                tape.attend(
                    self.caches[place.cache],
                    self._cache_format,
                    place.group,
                    heads=spec.num_heads,
                    kv_heads=spec.num_kv_heads,
                    head_dim=spec.head_dim,
                    scale=spec.scale,
                    window=min(spec.window or 0, 2**31 - 1),
                    soft_cap=spec.soft_cap or 0.0,
                    causal=spec.causal,
                    query_norm=query_norm,
                    key_norm=key_norm,
                    sinks=sinks,
                    bias=bias,
                    sight=sight,
                    qkv=at[qkv],
                    angles=at[angles] if angles else None,
                    out=at[out],
                )

            self.trace.record([qkv, angles] if angles else [qkv], [out], emit)
            return out

        return layer

    def write_cache(self, spec: AttentionSpec, place: CachePlace) -> Callable[[Value, Batch], None]:
        settings = self._cache_format, place.group, spec.head_dim
        return lambda kv, batch: self.trace.record(
            [kv], [], lambda tape, at: tape.write_cache(self.caches[place.cache], *settings, at[kv])
        )

    def cross_attention(
        self, spec: AttentionSpec, place: CachePlace, length: int
    ) -> Callable[[Value, Batch], Value]:
        sizes = place.group, spec.num_heads, spec.head_dim, spec.scale, length

        def emit(tape: _native.Tape, queries: Buffer, out: Buffer) -> None:
            tape.cross_attend(self.caches[place.cache], self._cache_format, *sizes, queries, out)

        return lambda queries, batch: self._map(emit, queries)

    def latent_attention(
        self, spec: LatentAttentionSpec, place: CachePlace
    ) -> Callable[[Value, Value, Value, Batch], Value]:
        absorb, expand = self._per_head(spec.keys), self._per_head(spec.values)
        settings = (
            self._cache_format,
            place.group,
            spec.num_heads,
            spec.scale,
            self._norm(spec.norm),
        )

        def layer(queries: Value, latents: Value, angles: Value, batch: Batch) -> Value:
            inputs = absorb(queries, batch.lora_slots), queries, latents, angles
            mixed = inputs[0].like()

            def emit(tape: _native.Tape, at: Buffers) -> None:
                buffers = at[inputs[0]], at[queries], at[latents], at[angles], at[mixed]
                tape.attend_latents(self.caches[place.cache], *settings, *buffers)

            self.trace.record(inputs, [mixed], emit)
            return expand(mixed, batch.lora_slots)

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

    def short_conv(
        self, spec: ShortConvSpec, places: Sequence[CachePlace]
    ) -> Callable[[Value, Batch], Value]:
        if self._cache_format == _native.CacheFormat.INT8:
            raise ConfigError(
                "this model's convolutions keep 16-bit numbers in the KV cache, "
                "which therefore cannot have 8 bits; remove kv_cache_dtype"
            )
        weight = np.zeros(spec.weight.shape[::-1], np.float32)  # Channels go in the vector lanes.
        self._packer.floats(spec.weight, weight.T)
        bias = self._packer.floats(spec.bias) if spec.bias else None

        def layer(gated: Value, batch: Batch) -> Value:
            out = gated.like(spec.weight.shape[0])

            def emit(tape: _native.Tape, at: Buffers) -> None:
                for place, first, count in spec.shares(places):
                    share = self.caches[place.cache], place.group, first, count
                    tape.short_conv(*share, weight, bias, at[gated], at[out])

            self.trace.record([gated], [out], emit)
            return out

        return layer

    def recurrence(self, spec: RecurrenceSpec) -> Callable[[Value, Batch], Value]:
        weights = reserve_recurrence(self._packer, spec)
        offset = self.states.reserve(weights.state_width)

        def layer(x: Value, batch: Batch) -> Value:
            out = x.like(spec.num_heads * spec.value_dim)
            sources, targets = (
                batch.arrays[given.name].as_input() for given in (STATE_SOURCES, STATE_TARGETS)
            )

            def emit(tape: _native.Tape, at: Buffers) -> None:
                state = self.states.slots, offset, sources, targets
                tape.recurrence(weights, *state, at[x], at[out])

            self.trace.record([x], [out], emit)
            return out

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
        settings = self._packer.floats(low), self._packer.floats(high), _activation(activation)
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

    def _pool(self, x: Value, pooling: _native.Pooling) -> Value:
        out = Value(x.width, "logit_row")
        self.trace.record([x], [out], lambda tape, at: tape.pool(pooling, at[x], at[out]))
        return out

    def _norm(self, spec: NormSpec) -> _native.Norm:
        bias = self._packer.floats(spec.bias) if spec.bias else None
        return _native.Norm(self._packer.floats(spec.weight), bias, spec.eps, spec.centered)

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
        finish = _activation(activation), scale, soft_cap or 0.0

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


def _input(given: Input) -> _native.Input:
    return Value(0, given.axis, given.name).as_input()


def _activation(name: Activation | None) -> _native.Activation:
    return _native.Activation[(name or "none").upper()]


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
