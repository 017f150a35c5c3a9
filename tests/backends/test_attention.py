"""Other kinds of attention on the native kernels."""

import pytest

from tests.backends.attention_suites import SinkSuite
from tests.support.ops import NATIVE_CACHES

pytestmark = pytest.mark.usefixtures("instruction_set")


class TestAttention(SinkSuite):
    @pytest.fixture(params=NATIVE_CACHES)
    def subject(self, request):
        return NATIVE_CACHES[request.param]
