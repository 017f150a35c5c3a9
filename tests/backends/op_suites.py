"""The differential test: every op against the PyTorch reference, on odd shapes too.

To run it on a backend, subclass the suites and give them a fixture `subject`, a `Subject`.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.ops import (
    error,
    linear,
    make_adapter,
    make_batch,
    normal,
    projection,
    stored,
    tokens,
    weights,
)
from tokenmill.backends.batch import NONE
from tokenmill.backends.ops import (
    AttentionSpec,
    CachePlace,
    CacheSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    RotarySpec,
    ShortConvSpec,
)
from tokenmill.config.sections import AdapterLimits
from tokenmill.messages.adapter import TOKEN_EMBEDDING

SHAPES = [(1, 7, 3), (2, 16, 32), (3, 33, 50), (7, 100, 257), (13, 64, 1000), (70, 47, 96)]
"""(rows, outputs, inputs)"""
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu", "relu2", "tanh"]


def unit_inputs(rows, inputs):
    """Their products with `weights` have variance 1, where activations bend."""
    return normal(rows, inputs) / np.float32(inputs**0.5)


def experts(count, top_k, width, inner, *, renormalize=True, make=weights):
    mlps = [
        MlpSpec(
            projection(make(inner, width, seed=3 * index)),
            projection(make(inner, width, seed=3 * index + 1)),
            projection(make(width, inner, seed=3 * index + 2)),
            "silu",
        )
        for index in range(count)
    ]
    return ExpertsSpec(stored(weights(count, width)), mlps, top_k, renormalize)


def mixture(spec):
    def build(ops):
        layer = ops.experts(spec)
        return lambda batch, x: layer(x)

    return build


def adapted(kind, inputs):
    """A piece with adaptable projections, and those."""
    sizes = {"parts": (48, 16, 21), "odd parts": (10, 23), "gated": (37, 37), "head": (99,)}[kind]
    parts = [
        projection(weights(size, inputs, seed=index), bias=index == 0, module=f"part{index}")
        for index, size in enumerate(sizes)
    ]

    def head(ops):
        layer = ops.head(parts[0], 0.5, 3.0)
        return lambda batch, x: layer(ops.gather_rows(x, batch.logit_rows), batch.logit_slots)

    if kind == "gated":
        return linear(lambda ops: ops.gated_linear(*parts, "silu")), parts
    return head if kind == "head" else linear(lambda ops: ops.linear(*parts)), parts


class ProductSuite:
    """Ops that hold matrices. Run it for each weight format."""

    @pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
    def test_linear(self, subject, rows, outputs, inputs):
        part = projection(weights(outputs, inputs), bias=rows > 2)
        build = linear(lambda ops: ops.linear(part))
        subject.compare(build, tokens(rows), normal(rows, inputs), bound=subject.product_bound)

    @pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES[2:])
    def test_gated_linear(self, subject, rows, outputs, inputs):
        gate = projection(weights(outputs, inputs), bias=rows > 3)
        up = projection(weights(outputs, inputs, seed=2), bias=rows > 7)
        build = linear(lambda ops: ops.gated_linear(gate, up, "silu"))
        x = unit_inputs(rows, inputs)
        subject.compare(build, tokens(rows), x, bound=2 * subject.product_bound)

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_activations(self, subject, activation):
        a, b = (projection(weights(70, 96, seed=seed), bias=True) for seed in (1, 2))
        for build in (
            linear(lambda ops: ops.linear(a, activation=activation)),
            linear(lambda ops: ops.gated_linear(a, b, activation)),
        ):
            subject.compare(build, tokens(9), unit_inputs(9, 96), bound=2 * subject.product_bound)

    @pytest.mark.parametrize("outputs", [(32, 16, 5), (10, 6, 6)])
    def test_parts_lie_side_by_side(self, subject, outputs):
        parts = [projection(weights(n, 64, seed=i), bias=i > 0) for i, n in enumerate(outputs)]
        build = linear(lambda ops: ops.linear(*parts))
        subject.compare(build, tokens(4), normal(4, 64), bound=subject.product_bound)

    @pytest.mark.parametrize("ids", ["token_ids", "positions", "token_types"])
    def test_embedding(self, subject, ids):
        def build(ops):
            layer = ops.embedding(stored(weights(101, 70)), 1.0 if ids == "positions" else 2.5)
            return lambda batch, x: layer(getattr(batch, ids))

        batch = make_batch((0, 30, 35), token_ids=[0, 100, 17, 17, 64], token_types=[0, 0, 1, 1, 1])
        subject.compare(build, batch, bound=subject.product_bound)

    @pytest.mark.parametrize(("scale", "soft_cap"), [(1.0, None), (0.125, None), (0.5, 3.0)])
    def test_head(self, subject, scale, soft_cap):
        def build(ops):
            head = ops.head(projection(weights(99, 21), bias=scale < 1), scale, soft_cap)
            return lambda batch, x: head(ops.gather_rows(x, batch.logit_rows), batch.logit_slots)

        batch = make_batch((0, 0, 9), logit_rows=[0, 4, 8])
        subject.compare(build, batch, normal(9, 21), bound=subject.product_bound)
        assert subject.start(build, 21).forward(tokens(9), normal(9, 21)).shape == (0, 99)

    @pytest.mark.parametrize(
        ("rows", "count", "top_k", "renormalize"),
        [(1, 8, 3, True), (5, 19, 2, False), (40, 4, 1, False), (170, 3, 3, True)],
    )
    def test_experts(self, subject, rows, count, top_k, renormalize):
        build = mixture(experts(count, top_k, 70, 45, renormalize=renormalize))
        subject.compare(build, tokens(rows), unit_inputs(rows, 70), bound=3 * subject.product_bound)

    def test_experts_on_the_rows_with_logits(self, subject):
        def build(ops):
            layer = ops.experts(experts(4, 2, 32, 32))
            return lambda batch, x: layer(ops.gather_rows(x, batch.logit_rows))

        batch, x = make_batch((0, 0, 9), logit_rows=[0, 4, 8]), unit_inputs(9, 32)
        subject.compare(build, batch, x, bound=3 * subject.product_bound)
        assert subject.start(build, 32).forward(tokens(9), x).shape == (0, 32)

    def test_a_tie_between_experts_goes_to_the_lower_index(self, subject):
        spec = replace(experts(6, 2, 32, 32), router=stored(np.ones((6, 32), np.float32)))
        first = replace(spec, router=stored(np.ones((2, 32), np.float32)), experts=spec.experts[:2])
        x = unit_inputs(3, 32)
        actual = subject.start(mixture(spec), 32).forward(tokens(3), x)
        expected = subject.reference(mixture(first), 32).forward(tokens(3), x)
        assert error(actual, expected) < 3 * subject.product_bound

    @pytest.mark.parametrize("kind", ["parts", "odd parts", "gated", "head"])
    def test_adapters(self, subject, kind):
        build, parts = adapted(kind, 50)
        limits = AdapterLimits(num_slots=4, max_rank=40)
        runners = [
            start(build, 50, adapters=limits) for start in (subject.start, subject.reference)
        ]
        loads = [
            (1, make_adapter(40, *parts)),
            (0, make_adapter(37, *parts, seed=1)),
            (1, make_adapter(3, parts[-1], seed=2)),  # replaces everything in its slot
            (3, make_adapter(16, *parts, seed=3)),
        ]
        for runner in runners:
            for slot, adapter in loads:
                runner.load_adapter(slot, adapter)
        for spans, slots in [
            ([(0, 0, 1)], [3]),
            ([(0, 0, 15), (1, 5, 6), (2, 0, 3), (3, 0, 2)], [0, 1, NONE, 0]),
            ([(0, 0, 2), (1, 0, 4)], [2, 1]),
        ]:
            rows = sum(end - start for _, start, end in spans)
            batch = make_batch(*spans, slots=slots, logit_rows=range(rows // 3, rows))
            actual, expected = (runner.forward(batch, unit_inputs(rows, 50)) for runner in runners)
            # A delta may be held in float16, whatever the weights are.
            assert error(actual, expected) < 2 * max(subject.product_bound, 4.5e-4)

    def test_embedding_deltas(self, subject):
        table = stored(weights(70, 50))

        def build(ops):
            look_up, add_deltas = ops.embedding(table, 3.0), ops.embedding_delta(table, 3.0)
            return lambda batch, x: add_deltas(look_up(batch.token_ids), batch)

        one_hot = projection(weights(50, 70), module=TOKEN_EMBEDDING)
        adapters = {0: make_adapter(5, one_hot), 1: make_adapter(1), 2: make_adapter(20, one_hot)}
        runner = subject.start(build, adapters=AdapterLimits(num_slots=3, max_rank=20))
        for slot, adapter in [(0, adapters[2]), (1, adapters[2]), *adapters.items()]:
            runner.load_adapter(slot, adapter)
        ids, slots = np.arange(12) * 6 + 3, [2, NONE, 1, 0]
        spans = [(span, 0, 3) for span in range(4)]
        batch = make_batch(*spans, token_ids=ids, slots=slots)
        expected = runner.forward(make_batch(*spans, token_ids=ids), None)
        for slot in (0, 2):
            down, up = adapters[slot].deltas[TOKEN_EMBEDDING]
            expected += 3 * (up @ down[:, ids] * (batch.lora_slots == slot)).T
        assert error(runner.forward(batch, None), expected) < 2 * subject.row_bound


class RowSuite:
    @pytest.mark.parametrize("width", [5, 72])
    def test_bounds_come_before_an_activation_and_a_shift_before_a_scale(self, subject, width):
        shift, scale = weights(2, width)
        bounds = [stored(np.float32([each])) for each in (-0.5, np.inf, -1, 0.25)]
        x = normal(21, width).astype(np.float16).astype(np.float32)

        def build(ops):
            layers = [ops.clamp(*bounds[:2], None), ops.clamp(*bounds[2:], "tanh")]
            layers.append(ops.standardize(stored(shift), stored(scale)))
            concat = ops.concat()
            return lambda batch, x: concat([layer(x) for layer in layers])

        whole = subject.start(build, width).forward(tokens(21), x)
        expected = x.clip(-0.5), np.tanh(x.clip(-1, 0.25)), (x - shift) * scale
        for ours, theirs in zip(np.split(whole, 3, axis=1), expected, strict=True):
            assert error(ours, theirs) < 2 * subject.row_bound

    @pytest.mark.parametrize(("heads", "dim"), [(1, 5), (3, 10), (2, 256)])
    def test_small_ops_are_their_formulas(self, subject, heads, dim):
        factor, x = weights(1), normal(21, heads * dim).astype(np.float16).astype(np.float32)

        def build(ops):
            norm, scale = ops.head_norm(dim, 0.1), ops.scale(stored(factor))
            grow, multiply, concat = ops.position_scale(0.3, 4), ops.multiply(), ops.concat()
            return lambda batch, x: concat([norm(x), multiply(x, scale(x)), grow(x, batch)])

        each = x.reshape(21, heads, dim)
        normed = each / np.sqrt((each**2).mean(axis=2, keepdims=True) + 0.1)
        grown = x * (1 + 0.3 * np.log(1 + np.arange(21) // 4))[:, None]
        runner = subject.start(build, heads * dim)
        whole = runner.forward(tokens(21), x)
        expected = normed.reshape(x.shape), x * x * factor, grown
        for ours, theirs in zip(np.split(whole, 3, axis=1), expected, strict=True):
            assert error(ours, theirs) < subject.row_bound
        assert runner.forward(make_batch((1, 9, 12)), x[9:12]).tobytes() == whole[9:12].tobytes()

    """Ops without matrices."""

    @pytest.mark.parametrize("centered", [False, True])
    @pytest.mark.parametrize(("rows", "width"), [(1, 3), (5, 64), (19, 577)])
    def test_norms_and_sums(self, subject, rows, width, centered):
        bias = stored(weights(width, seed=2)) if centered else None
        spec = NormSpec(stored(weights(width)), 0.01, bias, centered)

        def piece(pick):
            def build(ops):
                norm, add_norm = ops.norm(spec), ops.add_norm(spec, 0.3)
                return lambda batch, x: pick(ops, norm(x), x, add_norm)

            return build

        for pick in (
            lambda ops, normed, x, add_norm: normed,
            lambda ops, normed, x, add_norm: ops.add(normed, x, 0.3),
            lambda ops, normed, x, add_norm: add_norm(normed, x)[0],
            lambda ops, normed, x, add_norm: add_norm(normed, x)[1],
        ):
            x = normal(rows, width) + np.float32(0.5)
            subject.compare(piece(pick), tokens(rows), x, bound=subject.row_bound)

    @pytest.mark.parametrize("kinds", [1, 2])
    def test_rotary(self, subject, kinds):
        spec = RotarySpec(np.geomspace(1, 1e-4, 7 * kinds, dtype="f4").reshape(kinds, 7), 1.1)

        def build(ops):
            layer = ops.rotary(spec)
            return lambda batch, x: layer(batch)

        batch = make_batch((0, 0, 2), (1, 600, 603), token_types=[0, 0, 1, 1, 1])
        subject.compare(build, batch, bound=subject.row_bound)

    @pytest.mark.parametrize("pooling", ["first", "last", "mean", "max"])
    def test_pooling(self, subject, pooling):
        batch = make_batch((0, 0, 9), (1, 0, 4), (2, 0, 1), (3, 0, 20), logit_rows=[8, 13, 33])
        subject.compare(
            lambda ops: lambda batch, x: ops.pool(x, pooling, batch),
            batch,
            normal(34, 21),
            bound=subject.row_bound,
        )


def attention(spec, pairs, group=0):
    """The arguments of `Subject.start` for one attention layer."""

    def build(ops):
        rotary = ops.rotary(RotarySpec(np.geomspace(1, 1e-4, pairs, dtype="f4")[None], 1.1))
        layer = ops.attention(spec, CachePlace(0, group))
        return lambda batch, qkv: layer(qkv, rotary(batch) if pairs else None, batch)

    width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    return build, width, [CacheSpec(spec.num_kv_heads, spec.head_dim)]


def _heads(heads, kv_heads, dim, normed=False, **settings):
    if normed:
        settings["query_norm"] = NormSpec(stored(weights(dim)), 0.01)
        settings["key_norm"] = NormSpec(stored(weights(dim, seed=2)), 0.01)
    return AttentionSpec(heads, kv_heads, dim, 1.5 * dim**-0.5, **settings)


CAUSAL = {
    "smallest": (_heads(1, 1, 2), 1),
    "4 of 16": (_heads(4, 2, 16), 8),
    "15 of 64": (_heads(15, 5, 64), 32),
    "partial rotary": (_heads(7, 1, 40), 10),
    "2 of 128": (_heads(2, 2, 128), 64),
    "no rotary": (_heads(2, 2, 9), 0),
    "norms": (_heads(4, 2, 20, normed=True), 10),
    "soft cap": (_heads(2, 1, 16, soft_cap=2.0), 8),
    "window of 1": (_heads(2, 1, 16, window=1), 8),
    "window of 5": (_heads(1, 1, 16, window=5), 8),
    "window of 128": (_heads(3, 1, 32, window=128), 8),
    "window of 263": (_heads(2, 1, 16, window=263, soft_cap=5.0), 8),
}
"""(spec, rotary pairs)"""


class AttentionSuite:
    @pytest.mark.parametrize("case", CAUSAL)
    def test_causal_attention(self, subject, case):
        self._compare(
            subject,
            attention(*CAUSAL[case]),
            [(0, 0, 1)],
            [(0, 1, 130), (1, 0, 17), (2, 0, 390)],
            [(2, 390, 391)],
            [(1, 17, 18), (3, 0, 16), (0, 130, 257), (2, 391, 394)],
        )

    @pytest.mark.parametrize("heads", [(3, 3, 32), (4, 1, 10)])
    def test_attention_over_whole_sequences(self, subject, heads):
        piece = attention(_heads(*heads, causal=False), 0)
        self._compare(subject, piece, [(0, 0, 300)], [(1, 0, 1), (0, 0, 129), (2, 0, 17)])

    def test_layers_share_a_cache_through_their_own_tables(self, subject):
        full, width, caches = attention(_heads(2, 1, 16), 8)
        sliding, _, _ = attention(_heads(2, 1, 16, window=20), 4, group=1)

        def build(ops):
            first, second = full(ops), sliding(ops)
            return lambda batch, x: ops.add(first(batch, x), second(batch, x))

        steps = [(0, 0, 40), (1, 0, 3)], [(1, 3, 5), (0, 40, 41)]
        self._compare(subject, (build, width, caches), *steps)

    def test_blocks_can_be_copied_read_and_written(self, subject):
        piece = attention(*CAUSAL["norms"])
        source, target = subject.start(*piece), subject.start(*piece)
        qkv, tables = normal(33, piece[1]), tokens(1).block_tables[0, :, :2].tolist()
        source.forward(tokens(32), qkv[:32])
        target.write_blocks(tables[1], source.read_blocks(tables[0]))
        for old, new in zip(tables[1], tables[2], strict=True):
            target.copy_block(old, new)
        expected = source.forward(make_batch((0, 32, 33)), qkv[32:])
        for table in (1, 2):
            actual = target.forward(make_batch((table, 32, 33)), qkv[32:])
            assert actual.tobytes() == expected.tobytes()

    def _compare(self, subject, piece, *steps):
        runners = subject.start(*piece), subject.reference(*piece)
        for step, spans in enumerate(steps):
            batch = make_batch(*spans)
            qkv = normal(len(batch.positions), piece[1], seed=step)
            actual, expected = (runner.forward(batch, qkv) for runner in runners)
            assert error(actual, expected) < subject.attention_bound


def short_conv(channels, taps, cache, has_bias=False):
    """The arguments of `Subject.start` for one convolution, and its spec."""
    bias = stored(weights(channels, seed=2)) if has_bias else None
    spec = ShortConvSpec(stored(weights(channels, taps)), bias)
    places = [CachePlace(index, index % 2) for index in range(-(-channels // cache.width))]

    def build(ops):
        layer = ops.short_conv(spec, places)
        return lambda batch, gated: layer(gated, batch)

    return (build, 3 * channels, [cache] * len(places)), spec


class ShortConvSuite:
    @pytest.mark.parametrize(
        ("channels", "taps", "cache", "has_bias"),
        [
            (64, 3, CacheSpec(2, 16), False),
            (301, 4, CacheSpec(3, 20), True),
            (5, 1, CacheSpec(1, 3), False),
            (40, 19, CacheSpec(4, 32), True),
        ],
    )
    def test_short_conv_is_the_formula_in_any_chunks(
        self, subject, channels, taps, cache, has_bias
    ):
        piece, spec = short_conv(channels, taps, cache, has_bias)
        gated = normal(36, 3 * channels).astype(np.float16).astype(np.float32)
        in_gates, out_gates, values = np.split(gated, 3, axis=1)
        inputs = np.pad(in_gates * values, ((taps - 1, 0), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(inputs, taps, axis=0)
        sums = (windows * spec.weight.read_float32()).sum(axis=2)
        expected = (sums + (spec.bias.read_float32() if has_bias else 0)) * out_gates

        runner = subject.start(*piece)
        whole = runner.forward(tokens(36), gated)
        # The formula does not round the cached inputs, which costs 2.1e-4 in float16.
        assert error(whole, expected) < 2.1e-4 + 1.5 * subject.attention_bound
        reference = subject.reference(*piece).forward(tokens(36), gated)
        assert error(whole, reference) < subject.attention_bound
        for start, end in [(0, 1), (1, 2), (2, 16), (16, 17), (17, 36)]:
            batch = make_batch((2, 0, 2), (1, start, end))
            chunk = runner.forward(batch, np.concatenate([gated[7:9], gated[start:end]]))
            assert chunk[2:].tobytes() == whole[start:end].tobytes()

    def test_a_span_goes_on_from_a_block_that_its_own_step_fills(self, subject):
        piece, _ = short_conv(64, 3, CacheSpec(2, 16))
        gated = normal(40, 192)
        whole = subject.start(*piece).forward(tokens(40), gated)
        batch = make_batch((1, 32, 40), (0, 0, 32))
        batch.block_tables[:, 1, :2] = batch.block_tables[:, 0, :2]
        shared = subject.start(*piece).forward(batch, np.roll(gated, 8, axis=0))
        assert shared[:8].tobytes() == whole[32:].tobytes()
