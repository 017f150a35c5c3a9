"""The Triton recurrence against the formulas, and its slots in graphs and compiled code."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.recurrence_suite import (
    RECURRENCES,
    RecurrenceSuite,
    Recurrent,
    formula,
    inputs_of,
    load_recurrences,
)
from tests.support.cuda import exhaustive, subject
from tests.support.ops import LIMITS, error
from tokenmill.backends.batch import NONE
from tokenmill.backends.torch.cuda.kernels import recurrence
from tokenmill.config.compilation import CompilationConfig

FLOAT32, SPEC = subject("float32"), RECURRENCES["odd mamba"]


@exhaustive
@pytest.mark.usefixtures("no_warm_up")
class TestRecurrence(RecurrenceSuite):
    @pytest.fixture(params=["float32", "bfloat16"])
    def subject(self, request):
        return subject(request.param)


def check_steps(layer, spec):
    """Two sequences in steps of three sizes. One overwrites its source before its span ends."""
    x, y = inputs_of(spec, 13), inputs_of(spec, 2)
    untouched = layer.state(0)
    (first,) = layer.step((x[:9], NONE, {8: 1}))
    second, early = layer.step((x[9:12], 1, {0: 1, 2: 2}), (y[:1], NONE, {0: 3}))
    late, third, again = layer.step((y[1:], 3, {0: 3}), (x[12:], 2, {}), (x[10:11], 1, {}))
    assert error(np.vstack([first, second, third]), formula(spec, x)) < FLOAT32.row_bound
    assert error(np.vstack([early, late]), formula(spec, y)) < FLOAT32.row_bound
    assert again.tobytes() == second[1:2].tobytes()
    assert layer.state(0) == untouched == layer.state(LIMITS.num_state_slots - 1)


@pytest.mark.parametrize("case", ["delta", pytest.param("mamba", marks=exhaustive)])
@pytest.mark.usefixtures("no_warm_up")
def test_graphs_carry_state_and_their_padding_touches_no_slot(gpu, case):
    graphs = CompilationConfig(cudagraph_mode="FULL", cudagraph_capture_sizes=[4, 16])
    spec = RECURRENCES[case]
    check_steps(Recurrent(FLOAT32, spec, enforce_eager=False, compilation=graphs), spec)
    assert gpu is None or gpu.pool.replays == 3


@exhaustive
@pytest.mark.parametrize("mode", [1, 2, 3])
@pytest.mark.usefixtures("no_warm_up")
def test_compiled_code_updates_the_slots_without_a_copy(monkeypatch, tmp_path, mode):
    addresses, run = set(), recurrence._scan.run

    def note(mixed, x, slots, *rest, **constants):
        addresses.add(slots.data_ptr())
        return run(mixed, x, slots, *rest, **constants)

    config = CompilationConfig(mode=mode, cudagraph_mode="NONE", cache_dir=str(tmp_path))
    layer = Recurrent(FLOAT32, SPEC, SPEC, enforce_eager=False, compilation=config)
    monkeypatch.setattr(recurrence._scan, "run", note)
    x = inputs_of(SPEC, 5)
    layer.step((x[:3], NONE, {2: 1}))
    expected = np.tile(formula(SPEC, x)[3:], 2)
    assert error(layer.step((x[3:], 1, {}))[0], expected) < FLOAT32.row_bound
    assert addresses == {layer.backend.ops.states.slots.data_ptr()}


@exhaustive
@pytest.mark.usefixtures("no_warm_up")
def test_a_slot_may_lie_beyond_32_bits_of_offset():
    """Only the touched pages of these 9 GB take host memory."""
    layer, x = Recurrent(FLOAT32, SPEC), inputs_of(SPEC, 4)
    states = layer.backend.ops.states
    far = 2**31 // states.width + 1
    states.allocate(far + 1)
    layer.step((x[:2], NONE, {1: far}))
    assert error(layer.step((x[2:], far, {}))[0], formula(SPEC, x)[2:]) < FLOAT32.row_bound


@exhaustive
def test_measuring_a_step_takes_one_slot_and_warming_up_writes_none():
    limits = replace(LIMITS, max_num_batched_tokens=8, max_logit_rows=4)
    backend = load_recurrences(FLOAT32, SPEC)
    assert backend.spare_memory(limits) > 0
    assert backend.ops.states.slots.nbytes == backend.state_bytes
    backend.ops.states.allocate = lambda count: None
    backend.ops.states.slots = backend.ops.states.slots.clone().fill_(7)
    backend.start(limits, 1)
    assert (backend.ops.states.slots == 7).all()
