"""The ops of hybrid models against formulas in float64. Subclass it as those of `op_suites`."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.ops import LIMITS, error, make_batch, normal, projection, stored, tokens, weights
from tokenmill.backends.batch import (
    HIDDEN_STATES,
    NONE,
    STATE_SOURCES,
    STATE_TARGETS,
    ForwardBatch,
    Input,
)
from tokenmill.backends.group import Alone
from tokenmill.backends.ops import NormSpec, RecurrenceSpec
from tokenmill.backends.programs import TEXT, Programs
from tokenmill.config.sections import BackendConfig


def recurrence(rule, heads, key_heads, key_dim, value_dim, taps=4, normed=1, **settings):
    """The norm spans `normed` heads. The first head forgets over a thousand tokens."""
    sizes = [key_heads * key_dim, key_heads * key_dim, heads * value_dim]
    is_mamba = rule == "mamba"
    norm = stored(weights(heads * value_dim if is_mamba else value_dim, seed=5))
    return RecurrenceSpec(
        rule,
        heads,
        key_heads,
        key_dim,
        value_dim,
        [stored(weights(size, taps, seed=i) / 2) for i, size in enumerate(sizes)],
        [stored(weights(size, seed=i) / 2) for i, size in enumerate(sizes) if is_mamba],
        stored(np.linspace(-7, 1, heads, dtype=np.float32)),
        stored(weights(heads, seed=3)),
        NormSpec(norm, 1e-3) if normed else None,
        max(normed, 1) * value_dim,
        stored(weights(heads, seed=4)) if is_mamba else None,
        **settings,
    )


RECURRENCES = {
    "delta": recurrence("delta", 2, 1, 16, 16),
    "mamba": recurrence("mamba", 2, 1, 16, 8, normed=2),
    "odd delta": recurrence("delta", 4, 2, 9, 35, taps=2),
    "odd mamba": recurrence("mamba", 4, 2, 21, 5, taps=6, normed=2, step_range=(0.3, 1.0)),
    "no norm, one tap": recurrence("mamba", 1, 1, 3, 2, taps=1, normed=0),
    "delta of 128": recurrence("delta", 2, 2, 128, 128),
    "mamba of 128": recurrence("mamba", 3, 1, 128, 64, normed=3),
}


def inputs_of(spec, count, seed=0):
    """Exact in every float format."""
    scalars = spec.num_heads * (2 if spec.rule == "delta" else 1)
    width = spec.num_channels + spec.num_heads * spec.value_dim + scalars
    return weights(count, width, seed=seed).astype(np.float32)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def formula(spec, x):
    """A whole sequence at once, as attention under a mask of decays. It keeps no state."""

    def read(*parts):
        return np.concatenate([part.read_float32() for part in parts]).astype(np.float64)

    count, heads, keys = len(x), spec.num_heads, spec.num_key_heads * spec.key_dim
    ends = np.cumsum([spec.num_channels, heads * spec.value_dim, heads])
    raw, gates, steps, betas = np.split(x.astype(np.float64), ends, axis=1)
    pairs = zip(raw.T, read(*spec.conv_weights), strict=True)
    mixed = np.stack([np.convolve(channel, taps[::-1])[:count] for channel, taps in pairs], axis=1)
    mixed += read(*spec.conv_biases) if spec.conv_biases else 0
    q, k, v = np.split(mixed * sigmoid(mixed), [keys, 2 * keys], axis=1)
    q, k = (each.reshape(count, -1, spec.key_dim) for each in (q, k))
    steps = np.logaddexp(0, steps + read(spec.step_bias)).clip(*spec.step_range)
    ages = (steps * np.exp(read(spec.log_rate))).cumsum(axis=0)
    outputs = []
    for head, values in enumerate(np.split(v, heads, axis=1)):
        queries, keys = (each[:, head * spec.num_key_heads // heads] for each in (q, k))
        mask = np.tril(np.exp(np.minimum(ages[:, head] - ages[:, head, None], 0)))
        if spec.rule == "delta":
            queries, keys = (a / np.sqrt((a * a).sum(1)[:, None] + 1e-6) for a in (queries, keys))
            queries, beta = queries / spec.key_dim**0.5, sigmoid(betas[:, head, None])
            system = np.eye(count) + beta * np.tril(keys @ keys.T * mask, -1)
            written = np.linalg.solve(system, beta * values)
        else:
            written = steps[:, head, None] * values
        skip = 0 if spec.skip is None else read(spec.skip)[head]
        outputs.append((queries @ keys.T * mask) @ written + skip * values)
    y, gates = np.hstack(outputs), gates * sigmoid(gates)
    y = y * gates if spec.rule == "mamba" else y
    if spec.norm is not None:
        groups = y.reshape(count, -1, spec.norm_group)
        groups = groups / np.sqrt((groups**2).mean(axis=2, keepdims=True) + spec.norm.eps)
        y = groups.reshape(count, -1) * np.resize(read(spec.norm.weight), y.shape[1])
    return y * gates if spec.rule == "delta" else y


def load_recurrences(subject, *specs, **options):
    """A backend with these layers side by side on one input."""

    def build(ops):
        layers = {f"layer{i}": ops.recurrence(spec) for i, spec in enumerate(specs)}
        hidden = Input(HIDDEN_STATES, "token", inputs_of(specs[0], 1).shape[1])
        program = SimpleNamespace(
            inputs=[hidden, STATE_SOURCES, STATE_TARGETS],
            outputs=dict.fromkeys(layers, "token"),
            forward=lambda batch: {
                name: layer(batch.arrays[HIDDEN_STATES], batch) for name, layer in layers.items()
            },
        )
        return Programs([], {TEXT: program})

    settings = {"dtype": "auto", "quantization": None, "num_threads": 2}
    config = BackendConfig(**{**settings, **subject.options, **options})
    return subject.load(config, build, Alone())


class Recurrent:
    """Runs such a backend. Its slots start as NaN."""

    def __init__(self, subject, *specs, **options):
        self.backend = load_recurrences(subject, *specs, **options)
        self.runner = self.backend.start(LIMITS, 1)
        for slot in range(LIMITS.num_state_slots):
            self.runner.write_state(slot, 0, np.full(self.backend.state_bytes, 0xFF, np.uint8))

    def state(self, slot):
        return self.runner.read_state(slot, 0, self.backend.state_bytes).tobytes()

    def step(self, *spans):
        """Each span is (inputs, source, {row: target}). Returns the outputs of each."""
        batch = make_batch(*((table, 0, len(x)) for table, (x, _, _) in enumerate(spans)))
        targets = [kept.get(row, NONE) for x, _, kept in spans for row in range(len(x))]
        arrays = {
            HIDDEN_STATES: np.concatenate([x for x, _, _ in spans]),
            STATE_SOURCES.name: np.array([source for _, source, _ in spans], np.int32),
            STATE_TARGETS.name: np.array(targets, np.int32),
        }
        outputs = self.runner.launch(TEXT, ForwardBatch(**batch.arrays, **arrays))().tensors
        return np.split(np.hstack(list(outputs.values())), batch.span_offsets[1:-1])


class RecurrenceSuite:
    long_span = 600
    """Tokens, over which the slowest head keeps half of its state."""

    def assert_same(self, actual, expected):
        assert actual.tobytes() == expected.tobytes()

    @pytest.mark.parametrize("case", RECURRENCES)
    def test_recurrence_is_the_formula_in_any_chunks(self, subject, case):
        spec = RECURRENCES[case]
        layer, x, other = Recurrent(subject, spec), inputs_of(spec, 21), inputs_of(spec, 1)
        (whole,) = layer.step((x, NONE, {}))
        assert error(whole, formula(spec, x)) < 2 * subject.row_bound
        for start, end in itertools.pairwise([0, 1, 3, 20, 21]):
            span = x[start:end], 5 if start else NONE, {end - start - 1: 5}
            self.assert_same(layer.step((other, NONE, {0: 4}), span)[1], whole[start:end])

    @pytest.mark.parametrize("case", ["delta", "mamba"])
    def test_slowly_decaying_state_lasts_over_a_long_span(self, subject, case):
        spec = RECURRENCES[case]
        x = inputs_of(spec, self.long_span)
        expected, half = formula(spec, x), self.long_span // 2
        assert error(formula(spec, x[half:])[-9:], expected[-9:]) > 0.02
        (actual,) = Recurrent(subject, spec).step((x, NONE, {}))
        assert error(actual, expected) < 2 * subject.row_bound

    @pytest.mark.parametrize("own", [0, 1, 4])
    @pytest.mark.parametrize("case", ["delta", "mamba"])
    def test_any_of_a_spans_targets_may_be_its_source(self, subject, case, own):
        spec = RECURRENCES[case]
        layer, x = Recurrent(subject, spec), inputs_of(spec, 10)
        (whole,) = layer.step((x, NONE, {2: 7}))
        targets = {0: 0, 1: 1, 4: 2} | {own: 7}
        self.assert_same(layer.step((x[3:8], 7, targets))[0], whole[3:8])
        spans = [(x[4 + row : 6 + row], slot, {}) for row, slot in targets.items()]
        for row, actual in zip(targets, layer.step(*spans), strict=True):
            self.assert_same(actual, whole[4 + row : 6 + row])

    def test_spans_share_a_source_and_only_targets_change(self, subject):
        spec = RECURRENCES["delta"]
        layer, x, y = Recurrent(subject, spec), inputs_of(spec, 5), inputs_of(spec, 2)
        layer.step((x[:3], NONE, {2: 3}))
        before = [layer.state(slot) for slot in range(LIMITS.num_state_slots)]
        first, second = layer.step((x[3:], 3, {1: 6}), (y, 3, {}))
        assert error(first, formula(spec, x)[3:]) < 2 * subject.row_bound
        assert error(second, formula(spec, np.vstack([x[:3], y]))[3:]) < 2 * subject.row_bound
        assert [slot for slot, old in enumerate(before) if layer.state(slot) != old] == [6]

    def test_a_slot_carries_every_layers_state_to_another_runner(self, subject):
        specs = recurrence("delta", 1, 1, 5, 3), recurrence("delta", 1, 1, 5, 3, taps=3)
        source, target = Recurrent(subject, *specs), Recurrent(subject, *specs)
        x = inputs_of(specs[0], 6)
        source.step((x[:4], NONE, {3: 0}))
        target.runner.write_state(2, 0, np.frombuffer(source.state(0), np.uint8).copy())
        expected = np.hstack([formula(spec, x) for spec in specs])[4:]
        assert error(target.step((x[4:], 2, {}))[0], expected) < 2 * subject.row_bound

    def test_extreme_steps_and_zero_keys_stay_finite(self, subject):
        spec = RECURRENCES["delta"]
        x = inputs_of(spec, 8)
        x[:2, : spec.num_channels], x[3, -4:], x[5, -4:] = 0, 192, -192
        (actual,) = Recurrent(subject, spec).step((x, NONE, {}))
        assert error(actual, formula(spec, x)) < 2 * subject.row_bound

    @pytest.mark.parametrize(("rows", "width", "gates"), [(1, 3, 3), (5, 64, 1), (19, 577, 577)])
    def test_sigmoid_gate(self, subject, rows, width, gates):
        part = projection(np.eye(gates, width, dtype=np.float16)[::-1] * 4)

        def build(ops):
            project, gate = ops.linear(part), ops.sigmoid_gate()
            return lambda batch, x: gate(x, project(x, batch.lora_slots))

        x = weights(rows, width).astype(np.float32)
        dtype = subject.options.get("dtype", "float32")
        actual = subject.start(build, width, dtype=dtype).forward(tokens(rows), x)
        assert error(actual, x * sigmoid(4.0 * x[:, :gates][:, ::-1])) < subject.row_bound

    @pytest.mark.parametrize(("rows", "width"), [(1, 3), (19, 577)])
    def test_norm_across_one_rank(self, subject, rows, width):
        weight, x = weights(width), normal(rows, width)

        def build(ops):
            layer = ops.norm_across_ranks(NormSpec(stored(weight), 0.01))
            return lambda batch, x: layer(x)

        expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(axis=1)[:, None] + 0.01) * weight
        actual = subject.start(build, width).forward(tokens(rows), x)
        assert error(actual, expected) < subject.row_bound
