"""Other kinds of attention on the Triton kernels."""

import pytest

from tests.backends.attention_suites import SinkSuite
from tests.support.cuda import exhaustive, subject

pytestmark = pytest.mark.usefixtures("no_warm_up")


class TestAttention(SinkSuite):
    context = 70

    @pytest.fixture(
        params=[
            pytest.param(subject("float16"), id="float16"),
            pytest.param(subject("bfloat16", deterministic=True), id="invariant", marks=exhaustive),
        ]
    )
    def subject(self, request):
        return request.param
