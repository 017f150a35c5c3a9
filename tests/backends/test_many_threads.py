"""A large pool gets its jobs in many chunks, and gives the bits of one thread."""

import dataclasses

import numpy as np
import pytest

from tests.backends.op_suites import experts, mixture, unit_inputs
from tests.backends.test_sampling import make_draws
from tests.support.ops import (
    NATIVE_FORMATS,
    Subject,
    linear,
    make_batch,
    normal,
    projection,
    quantized,
    stored,
    tokens,
    weights,
)
from tokenmill.backends.ops import NormSpec

pytestmark = pytest.mark.usefixtures("instruction_set")


class Pools:
    """One piece on one thread and on 64."""

    def __init__(self, subject, build, width):
        self.one = subject.start(build, width, num_threads=1)
        self.backend, self.many = subject._start(build, width, (), None, {"num_threads": 64})

    def compare(self, step):
        """Returns the number of chunks in each job of `step(runner)`."""
        for expected, actual in zip(step(self.one), step(self.many), strict=True):
            assert actual.tobytes() == expected.tobytes()
        jobs = self.backend.device.time_jobs(lambda: step(self.many))
        return [len(seconds) for _, _, seconds in jobs]

    def forward(self, x):
        return self.compare(lambda runner: runner.forward(tokens(len(x)), x))


@pytest.mark.parametrize("name", NATIVE_FORMATS)
def test_a_narrow_matmul(name):
    part = projection(weights(20, 8300), bias=True)
    pools = Pools(NATIVE_FORMATS[name], linear(lambda ops: ops.linear(part)), 8300)
    assert pools.forward(normal(1, 8300))[0] == 4
    rounding, multiplying = pools.forward(normal(33, 8300))
    assert rounding > 64
    assert multiplying > 4


def test_a_matmul_that_gathers_its_inputs():
    order = np.random.default_rng(0).permutation(4224).astype(np.int32)
    part = projection(dataclasses.replace(quantized(4, 128, True, 20, 4224), column_order=order))
    pools = Pools(Subject(), linear(lambda ops: ops.linear(part)), 4224)
    assert pools.forward(normal(3, 4224))[0] == 6


@pytest.mark.parametrize("name", ["bfloat16", "int8"])
def test_few_experts(name):
    pools = Pools(NATIVE_FORMATS[name], mixture(experts(2, 2, 600, 300)), 600)
    *_, rounding, gate_up, rounding_again, down, summing = pools.forward(unit_inputs(40, 600))
    assert min(rounding, gate_up, rounding_again, down, summing) >= 12


def test_a_norm():
    def build(ops):
        layer = ops.norm(NormSpec(stored(weights(2050)), 1e-5))
        return lambda batch, x: layer(x)

    assert Pools(Subject(), build, 2050).forward(normal(33, 2050)) == [33]


@pytest.mark.parametrize("ties", [False, True])
def test_sampling_one_row(ties):
    rng, vocabulary = np.random.default_rng(0), 70_001
    pools = Pools(
        Subject(), lambda ops: lambda batch, x: ops.gather_rows(x, batch.logit_rows), vocabulary
    )
    batch = make_batch((0, 0, 1), logit_rows=[0])
    for seed in range(24):
        logits = rng.standard_normal((1, vocabulary), np.float32)
        logits = logits.round() if ties else logits
        mask = rng.integers(2**32, size=(1, -(-vocabulary // 32)), dtype=np.uint32)
        draws = make_draws(
            1,
            seed=seed,
            num_top=3,
            temperature=(0, 0.3, 1)[seed % 3],
            top_k=(0, 40)[seed // 3 % 2],
            top_p=(1, 0.5)[seed // 6 % 2],
            masks=mask if seed >= 12 else None,
        )
        chunks = pools.compare(lambda runner, d=draws, x=logits: runner.run(batch, d, x)())
        assert set(chunks) == {32}
