"""Other kinds of attention on the Triton kernels."""

import pytest

from tests.backends.attention_suites import (
    LATENTS,
    BiasSuite,
    CrossSuite,
    LatentSuite,
    SinkSuite,
    in_chunks,
    latent_bound,
)
from tests.support.cuda import exhaustive, subject
from tests.support.ops import error
from tokenmill.config.compilation import CompilationConfig

pytestmark = pytest.mark.usefixtures("no_warm_up")


class TestAttention(BiasSuite, CrossSuite, SinkSuite):
    context = length = 70

    @pytest.fixture(
        params=[
            pytest.param(subject("float16"), id="float16"),
            pytest.param(subject("bfloat16", deterministic=True), id="invariant", marks=exhaustive),
        ]
    )
    def subject(self, request):
        return request.param


@exhaustive
class TestLatents(LatentSuite):
    context, is_invariant = 45, False

    @pytest.fixture
    def subject(self):
        return subject("bfloat16")


@exhaustive
class TestInvariantLatents(LatentSuite):
    context = 45

    @pytest.fixture
    def subject(self):
        return subject("float16", deterministic=True)


def test_latent_attention_in_graphs(gpu):
    graphs = CompilationConfig(cudagraph_mode="FULL", cudagraph_capture_sizes=[2, 20])
    layer, half = LATENTS["odd"], subject("float16")
    x = layer.inputs(19)
    actual = in_chunks(layer.start(half, enforce_eager=False, compilation=graphs), x, 18)
    assert error(actual, layer.formula(x)) < latent_bound(half)
    assert gpu is None or gpu.pool.replays == 2
