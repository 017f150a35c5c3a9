"""Records the ops that mix tokens through a cache or a state, and their rotary angles."""

from collections.abc import Callable, Sequence

import numpy as np

from tokenmill.backends.batch import (
    STATE_SOURCES,
    STATE_TARGETS,
    USES_LONG_ROPE,
    Floats,
)
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.recorder.base import (
    Batch,
    native_input,
)
from tokenmill.backends.cpu.recorder.matmuls import MatmulOps
from tokenmill.backends.cpu.recorder.recurrence import reserve_recurrence
from tokenmill.backends.cpu.trace import Buffer, Buffers, Value
from tokenmill.backends.ops import (
    AttentionSpec,
    CachePlace,
    LatentAttentionSpec,
    MultiAxisRotarySpec,
    RecurrenceSpec,
    RotarySpec,
    ShortConvSpec,
    Sight,
)
from tokenmill.checkpoints.checkpoint import StoredTensor
from tokenmill.errors import ConfigError


class MixerOps(MatmulOps):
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
        settings = frequencies, spec.magnitude, [native_input(spec.positions[a]) for a in spec.axes]

        def layer(batch: Batch) -> Value:
            out = batch.positions.like(2 * len(frequencies))
            self.trace.record(
                [], [out], lambda tape, at: tape.multi_axis_rotary(*settings, at[out])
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
        begins, ends = (
            native_input(given) if given else None for given in (sight.begins, sight.ends)
        )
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
