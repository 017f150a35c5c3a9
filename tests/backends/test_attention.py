"""Other kinds of attention on the native kernels."""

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
from tests.support.ops import NATIVE_CACHES, NATIVE_FORMATS, error

pytestmark = pytest.mark.usefixtures("instruction_set")


class TestAttention(BiasSuite, CrossSuite, SinkSuite, LatentSuite):
    @pytest.fixture(params=NATIVE_CACHES)
    def subject(self, request):
        return NATIVE_CACHES[request.param]


@pytest.mark.parametrize("weights", NATIVE_FORMATS)
def test_latent_attention_has_the_same_bits_on_any_threads_at_each_width(weights):
    subject, layer = NATIVE_FORMATS[weights], LATENTS["odd"]
    x = layer.inputs(400)
    alone, shared = (in_chunks(layer.start(subject, num_threads=n), x, 399) for n in (1, 5))
    assert alone.tobytes() == shared.tobytes()
    assert error(alone, layer.formula(x)) < latent_bound(subject)


def test_a_token_takes_only_the_room_of_its_latent_and_its_rotary_key():
    runner = LATENTS["512 and 64"].start(NATIVE_CACHES["float16"])
    assert runner.read_blocks([0]).size == 16 * (512 + 64) * 2
