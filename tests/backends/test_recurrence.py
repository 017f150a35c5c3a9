"""The native kernels of hybrid models: the shared suite, threads, subnormals and the bindings."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.backends.recurrence_suite import (
    RECURRENCES,
    RecurrenceSuite,
    Recurrent,
    formula,
    inputs_of,
    recurrence,
)
from tests.support.ops import LIMITS, Subject, error, normal, stored, tokens, weights
from tokenmill.backends.batch import NONE
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.trace import Buffer, Value
from tokenmill.backends.ops import NormSpec

NATIVE = Subject()
each_set = pytest.mark.usefixtures("instruction_set")


@each_set
class TestRecurrence(RecurrenceSuite):
    @pytest.fixture
    def subject(self):
        return NATIVE


@each_set
@pytest.mark.parametrize("rule", ["delta", "mamba"])
def test_outputs_and_states_for_any_threads(rule):
    """Six heads share each key head, and the spans overwrite their sources at various tokens."""
    spec = recurrence(rule, 12, 2, 72, 83, normed=3)
    x, results, widest = inputs_of(spec, 40), set(), {}
    spans = [(x[9:], 0, {0: 4, 1: 0, 30: 5}), (x[9:10], 1, {0: 1}), (x[9:12], 2, {2: 2})]
    for threads in (1, 3, 64):
        layer = Recurrent(NATIVE, spec, num_threads=threads)
        layer.step((x[:9], NONE, {6: 2, 7: 1, 8: 0}))
        outputs = layer.step(*spans)
        assert error(outputs[0], formula(spec, x)[9:]) < 2e-6
        results.add((np.vstack(outputs).tobytes(), *map(layer.state, range(6))))
        jobs = layer.backend.device.time_jobs(lambda layer=layer: layer.step(spans[0]))
        widest[threads] = min(len(chunks) for _, _, chunks in jobs)
    assert (len(results), widest[1], widest[64]) == (1, 1, 5)


@each_set
def test_a_state_that_fades_skips_the_subnormal_numbers():
    spec = RECURRENCES["delta"]
    layer, x = Recurrent(NATIVE, spec), inputs_of(spec, 60)
    x[5:, : spec.num_channels], x[5:, -4:-2] = 0, 1
    layer.step((x[:5], NONE, {4: 0}))
    smallest, tiny = [], np.finfo(np.float32).tiny
    for row in x[5:]:
        layer.step((row[None], 0, {0: 0}))
        sizes = np.abs(np.frombuffer(layer.state(0), np.float32))
        smallest.append(sizes[sizes > 0].min())
    assert tiny <= min(smallest) < 10 * tiny
    assert tiny / np.float32(2) > 0, "the caller's thread must get its subnormals back"


@pytest.mark.parametrize(
    ("source", "target", "complaint"),
    [
        (LIMITS.num_state_slots, 0, "state_sources"),
        (-2, 0, "state_sources"),
        (0, LIMITS.num_state_slots, "state_targets"),
        (0, -2, "state_targets"),
    ],
)
def test_a_slot_out_of_range_is_refused(source, target, complaint):
    spec = RECURRENCES["delta"]
    with pytest.raises(ValueError, match=f"{complaint}: a value is out of range"):
        Recurrent(NATIVE, spec).step((inputs_of(spec, 2), source, {1: target}))


def zeros(*shape):
    return np.zeros(shape, np.float32)


def buffer(width, axis="token"):
    return Buffer(zeros(4, 64), Value(width, axis))


def new_tape():
    return _native.Tape(_native.Device("portable", 1))


def native_layer(**changes):
    """It has 16 channels, 28 inputs, 10 outputs, and 2 * 3 * 16 + 2 * 16 floats of state."""
    sizes = {"heads": 2, "key_heads": 1, "key_dim": 3, "value_dim": 5, "norm_group": 5}
    steps = {"log_rate": zeros(2), "step_bias": zeros(2), "least_step": 0, "most_step": 1}
    others = {"conv_weight": zeros(3, 16), "conv_bias": None, "skip": None, "gain": None}
    return _native.Recurrence(**{"delta": False, "eps": 0, **sizes, **steps, **others, **changes})


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"key_heads": 0}, "heads"),
        ({"key_heads": 3}, "heads"),
        ({"key_dim": -3}, "heads"),
        ({"key_dim": 2**16}, "heads"),
        ({"value_dim": 2**31 - 1}, "convolution"),
        ({"conv_weight": zeros(0, 16)}, "convolution"),
        ({"conv_weight": zeros(3, 15)}, "convolution"),
        ({"conv_bias": zeros(15)}, "convolution"),
        ({"log_rate": zeros(1)}, "rates"),
        ({"step_bias": zeros(3)}, "biases"),
        ({"skip": zeros(1)}, "skips"),
        ({"skip": zeros(2), "delta": True}, "skips"),
        ({"least_step": 2}, "range"),
        ({"norm_group": 0}, "norm"),
        ({"norm_group": 3}, "norm"),
        ({"gain": zeros(5)}, "norm"),
    ],
)
def test_weights_of_the_wrong_size_are_refused(changes, complaint):
    with pytest.raises(ValueError, match=f"recurrence: wrong .*{complaint}"):
        native_layer(**changes)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"x": buffer(27)}, "wrong shape"),
        ({"x": buffer(28, "span")}, "wrong shape"),
        ({"out": buffer(9)}, "wrong shape"),
        ({"layer": native_layer(delta=True)}, "wrong shape"),
        ({"sources": Value(0, "token", "sources").as_input()}, "wrong shape"),
        ({"targets": Value(0, "span", "targets").as_input()}, "wrong shape"),
        ({"offset": 17}, "does not fit"),
        ({"offset": 2**64 - 1}, "does not fit"),
    ],
)
def test_operands_of_the_wrong_size_are_refused(changes, complaint):
    operands = {
        "layer": native_layer(),
        "slots": zeros(2, 144),
        "offset": 16,
        "sources": Value(0, "span", "sources").as_input(),
        "targets": Value(0, "token", "targets").as_input(),
        "x": buffer(28),
        "out": buffer(10),
    }
    new_tape().recurrence(**operands)
    with pytest.raises(ValueError, match=complaint):
        new_tape().recurrence(**{**operands, **changes})


@pytest.mark.parametrize(
    ("gates", "out"),
    [(buffer(2), buffer(5)), (buffer(1, "span"), buffer(5)), (buffer(5), buffer(6))],
)
def test_gates_of_the_wrong_size_are_refused(gates, out):
    with pytest.raises(ValueError, match="sigmoid_gate: wrong shape"):
        new_tape().sigmoid_gate(buffer(5), gates, out)


def test_a_norm_takes_its_mean_over_every_ranks_share():
    weight, whole = weights(300), normal(7, 900) * np.repeat(np.float32([1, 2, 3]), 300)

    def all_reduce(values):
        assert values.flags.c_contiguous
        values += np.square(whole[-len(values) :, 300:]).sum(axis=1, keepdims=True)

    def build(ops):
        layer = ops.norm_across_ranks(NormSpec(stored(weight), 0.5))
        return lambda batch, x: layer(x)

    runner = NATIVE.start(build, 300, group=SimpleNamespace(size=3, all_reduce=all_reduce))
    actual = runner.forward(tokens(7), whole[:, :300])
    scales = np.sqrt(np.square(whole, dtype=np.float64).mean(axis=1, keepdims=True) + 0.5)
    assert error(actual, whole[:, :300] / scales * weight) < NATIVE.row_bound
    assert runner.forward(tokens(1), whole[-1:, :300]).tobytes() == actual[-1].tobytes()
