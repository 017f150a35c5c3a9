"""Other kinds of attention against formulas in float64. Subclass them as those of `op_suites`."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.ops import (
    LIMITS,
    NUM_BLOCKS,
    error,
    make_adapter,
    make_batch,
    projection,
    stored,
    weights,
)
from tokenmill.backends.batch import NONE, ForwardBatch, Input
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import (
    AttentionSpec,
    CachePlace,
    CacheSpec,
    LatentAttentionSpec,
    NormSpec,
    RotarySpec,
)
from tokenmill.backends.programs import TEXT, Programs
from tokenmill.config.sections import AdapterLimits, BackendConfig


def attend(queries, keys, values, scale, window=None, sink=-np.inf):
    """One head over one whole sequence."""
    ages = np.subtract.outer(*[np.arange(len(queries))] * 2)
    visible = (ages >= 0) & (ages < (window or np.inf))
    shares = np.exp(queries.astype(np.float64) @ keys.T * scale) * visible
    return shares @ values / (shares.sum(axis=1, keepdims=True) + np.exp(np.float64(sink)))


def in_chunks(runner, x, *cuts, table=0):
    chunks = itertools.pairwise([0, *cuts, len(x)])
    return np.vstack([runner.forward(make_batch((table, a, b)), x[a:b]) for a, b in chunks])


class SinkSuite:
    context = 300

    @pytest.mark.parametrize("window", [None, 5])
    def test_a_sink_takes_its_share_of_each_softmax(self, subject, window):
        sinks = np.array([-200, 1.5, 4, 200], np.float32)

        def build(ops):
            spec = AttentionSpec(4, 2, 16, 0.25, window)
            layer = ops.attention_with_sinks(spec, CachePlace(0), stored(sinks))
            return lambda batch, qkv: layer(qkv, None, batch)

        qkv = weights(self.context, 128).astype(np.float32)
        runner = subject.start(build, 128, [CacheSpec(2, 16)])
        actual = np.hsplit(in_chunks(runner, qkv, self.context - 4, self.context - 1), 4)
        heads = np.hsplit(qkv, 8)
        for head, rows in itertools.product(range(3), (slice(None), slice(-4, None))):
            inputs = heads[head], heads[4 + head // 2], heads[6 + head // 2]
            expected = attend(*inputs, 0.25, window, sinks[head])
            assert error(actual[head][rows], expected[rows]) < 2 * subject.attention_bound
        assert np.abs(actual[3]).max() < 1e-20


class BiasSuite:
    context = 300

    @pytest.mark.parametrize(("causal", "reach"), [(False, 300), (False, 7), (True, 40)])
    def test_a_bias_goes_by_relative_position(self, subject, causal, reach):
        bias = weights(4, 2 * reach + 1).astype(np.float32)

        def build(ops):
            spec = AttentionSpec(4, 2, 16, 0.25, causal=causal)
            layer = ops.attention_with_bias(spec, CachePlace(0), stored(bias))
            return lambda batch, qkv: layer(qkv, None, batch)

        qkv = weights(self.context, 128).astype(np.float32)
        runner = subject.start(build, 128, [CacheSpec(2, 16)])
        actual = np.hsplit(in_chunks(runner, qkv, *[self.context - 1] * causal), 4)
        heads = np.hsplit(qkv.astype(np.float64), 8)
        offsets = -np.subtract.outer(*[np.arange(self.context)] * 2)
        for head in range(4):
            scores = heads[head] @ heads[4 + head // 2].T * 0.25
            shares = np.exp(scores + bias[head, reach + offsets.clip(-reach, reach)])
            shares = np.tril(shares) if causal else shares
            expected = shares @ heads[6 + head // 2] / shares.sum(axis=1, keepdims=True)
            assert error(actual[head], expected) < 2 * subject.attention_bound


class CrossSuite:
    length = 300

    def test_queries_see_the_keys_that_another_program_cached(self, subject):
        spec, place, length = AttentionSpec(4, 2, 16, 0.25), CachePlace(0), self.length

        def build(ops):
            write, read = ops.write_cache(spec, place), ops.cross_attention(spec, place, length)

            def program(layer):
                return SimpleNamespace(
                    inputs=[Input("x", "token", 64)],
                    outputs={"y": "token"},
                    forward=lambda batch: {"y": layer(batch.arrays["x"], batch)},
                )

            writer = program(lambda x, batch: write(x, batch) or ops.add(x, x))
            return Programs([CacheSpec(2, 16)], {TEXT: program(read), "write": writer})

        config = BackendConfig(
            **{"dtype": "auto", "quantization": None, **subject.options}, num_threads=2
        )
        runner = subject.load(config, build, Alone()).start(LIMITS, NUM_BLOCKS)

        def run(name, x, *spans):
            batch = ForwardBatch(**make_batch(*spans).arrays, x=x)
            return runner.launch(name, batch)().tensors["y"]

        cached = [weights(length + 2, 64, seed=seed).astype(np.float32) for seed in (1, 2)]
        run("write", np.vstack([cached[0][:7], cached[1]]), (0, 0, 7), (1, 0, length + 2))
        run("write", cached[0][7:], (0, 7, length + 2))
        queries = weights(5, 64, seed=3).astype(np.float32)
        actual = run(TEXT, queries, (0, length, length + 4), (1, length + 40, length + 41))
        for kv, rows in zip(cached, (slice(4), slice(4, 5)), strict=True):
            heads = np.hsplit(kv[:length].astype(np.float64), 4)
            for head in range(4):
                own = rows, slice(16 * head, 16 * head + 16)
                shares = np.exp(queries[own] @ heads[head // 2].T * 0.25)
                expected = shares @ heads[2 + head // 2] / shares.sum(axis=1, keepdims=True)
                assert error(actual[own], expected) < 2 * subject.attention_bound


class Latent:
    """A layer of latent attention. Its rotary keys are `loudness` times as large as its latents."""

    def __init__(self, heads, dim, rotary_dim, key_dim, value_dim, loudness=1):
        def matrices(name, outputs, inputs):
            unit = 2.0 ** -round(np.log2(inputs) / 2)
            stack = [weights(outputs, inputs, seed=head) * unit for head in range(heads)]
            return [projection(data, module=f"{name}{head}") for head, data in enumerate(stack)]

        keys, values = matrices("keys", dim, key_dim), matrices("values", value_dim, dim)
        norm = NormSpec(stored(weights(dim)), 0.01)
        self.spec = LatentAttentionSpec(keys, values, norm, rotary_dim, (dim + rotary_dim) ** -0.5)
        self.rates = np.geomspace(1, 1e-4, rotary_dim // 2, dtype="f4")
        query = np.repeat([1, 1 / loudness], [key_dim, rotary_dim])
        self.sizes = np.concatenate([*[query] * heads, np.ones(dim), np.full(rotary_dim, loudness)])
        self.cut = heads * len(query)

    def build(self, ops):
        rotary = ops.rotary(RotarySpec(self.rates[None]))
        layer = ops.latent_attention(self.spec, CachePlace(0))
        widths = {"queries": self.cut, "latents": len(self.sizes) - self.cut}

        def forward(batch):
            return {"out": layer(*(batch.arrays[name] for name in widths), rotary(batch), batch)}

        inputs = [Input(name, "token", width) for name, width in widths.items()]
        program = SimpleNamespace(inputs=inputs, outputs={"out": "token"}, forward=forward)
        return Programs([self.spec.cache], {TEXT: program})

    def start(self, subject, **options):
        """A runner whose blocks are full of NaN, and whose `x` is the queries, then the latents."""
        settings = {"dtype": "auto", "quantization": None, "num_threads": 2}
        config = BackendConfig(**{**settings, **subject.options, **options})
        runner = subject.load(config, self.build, Alone()).start(LIMITS, NUM_BLOCKS)
        blocks = list(range(NUM_BLOCKS))
        runner.write_blocks(blocks, np.full_like(runner.read_blocks(blocks), 0xFF))

        def forward(batch, x):
            queries, latents = map(np.ascontiguousarray, np.hsplit(x, [self.cut]))
            given = ForwardBatch(**batch.arrays, queries=queries, latents=latents)
            return runner.launch(TEXT, given)().tensors["out"]

        runner.forward = forward
        return runner

    def inputs(self, count):
        return (weights(count, len(self.sizes)) * self.sizes).astype(np.float32)

    def formula(self, x, adapter=None):
        """Expands the latents into each head's keys and values, which no backend does."""

        def matrix(part):
            down, up = adapter.deltas[part.origin.module] if adapter else np.zeros((2, 1, 1))
            return part.weight.read_float32() + up @ down

        def rotated(rows):
            a, b = np.hsplit(rows, 2)
            angles = np.outer(np.arange(len(x), dtype="f4"), self.rates).astype(np.float64)
            turned = (a + 1j * b) * np.exp(1j * angles)
            return np.hstack([turned.real, turned.imag])

        spec, outputs = self.spec, []
        queries, latents, key = np.hsplit(x.astype(np.float64), [self.cut, -spec.rotary_dim])
        latents /= np.sqrt((latents**2).mean(axis=1, keepdims=True) + spec.norm.eps)
        latents *= spec.norm.weight.read_float32()
        for head, whole in enumerate(np.hsplit(queries, spec.num_heads)):
            plain, rotary = np.hsplit(whole, [-spec.rotary_dim])
            query = np.hstack([plain, rotated(rotary)])
            keys = np.hstack([latents @ matrix(spec.keys[head]), rotated(key)])
            outputs.append(attend(query, keys, latents @ matrix(spec.values[head]).T, spec.scale))
        return np.hstack(outputs)


LATENTS = {
    "small": Latent(2, 32, 16, 16, 16),
    "odd": Latent(3, 41, 6, 9, 21),
    "wider rotary part": Latent(1, 5, 34, 3, 2),
    "loud rotary keys": Latent(4, 64, 16, 16, 16, loudness=256),
    "34 heads": Latent(34, 16, 8, 8, 4),
    "512 and 64": Latent(5, 512, 64, 192, 256),
}


def latent_bound(subject):
    """Two matmuls and attention. Unlike the reference, the formula rounds nothing to the cache."""
    rounding = 4e-4 if subject.cache_dtype == "float16" else 0
    return 2 * subject.product_bound + subject.attention_bound + rounding


class LatentSuite:
    context = 300
    is_invariant = True

    @pytest.mark.parametrize("case", LATENTS)
    def test_latent_attention_is_the_formula_in_any_chunks(self, subject, case):
        layer, end = LATENTS[case], self.context
        runner, x = layer.start(subject), layer.inputs(end)
        whole, expected = in_chunks(runner, x), layer.formula(x)
        chunked = in_chunks(runner, x, 1, 18, end - 4, end - 1, table=1)
        assert error(whole, expected) < latent_bound(subject)
        assert error(chunked[-4:], expected[-4:]) < 2 * latent_bound(subject)
        assert not self.is_invariant or chunked.tobytes() == whole.tobytes()

    def test_latents_behind_a_common_prefix_in_copied_blocks(self, subject):
        layer, end = LATENTS["small"], self.context
        runner, x = layer.start(subject), layer.inputs(end)
        whole, last = in_chunks(runner, x), (end - 3) // 16
        batch = make_batch((1, end - 3, end), (2, end - 1, end), (3, 0, 2))
        tables = batch.block_tables[0]
        tables[1:3, :last] = tables[0, :last]
        source, copied, written = tables[:3, last].tolist()
        runner.copy_block(source, copied)
        runner.write_blocks([written], runner.read_blocks([source]))
        rows = [-3, -2, -1, -1, 0, 1]
        actual = runner.forward(batch, x[rows])
        assert error(actual, whole[rows]) <= (0 if self.is_invariant else latent_bound(subject))

    def test_each_span_of_latent_attention_gets_its_own_adapter(self, subject):
        layer, length = LATENTS["odd"], self.context // 3
        parts, x = [*layer.spec.keys, *layer.spec.values], layer.inputs(length)
        adapters = {0: make_adapter(3, *parts), 2: make_adapter(18, *parts, seed=1)}
        runner = layer.start(subject, adapters=AdapterLimits(3, 18))
        for slot, adapter in adapters.items():
            for delta in adapter.deltas.values():
                delta.up[:] /= 8
            runner.load_adapter(slot, adapter)
        slots = [2, NONE, 0, 1]
        batch = make_batch(*((table, 0, length) for table in range(4)), slots=slots)
        outputs = np.vsplit(runner.forward(batch, np.tile(x, (4, 1))), 4)
        assert error(outputs[0], outputs[1]) > 0.4
        for slot, actual in zip(slots, outputs, strict=True):
            expected = layer.formula(x, adapters.get(slot))
            # A delta may be held in float16, whatever the weights are.
            assert error(actual, expected) < 4.5e-4 + latent_bound(subject)
