"""The reference's recurrence against the formulas."""

import pytest

from tests.backends.recurrence_suite import RecurrenceSuite
from tests.support.ops import Subject, error
from tokenmill.backends.torch.backend import load_on_cpu


class TestRecurrence(RecurrenceSuite):
    @pytest.fixture
    def subject(self):
        return Subject(load_on_cpu, {"dtype": "float32", "num_threads": 1})

    def assert_same(self, actual, expected):
        """PyTorch's own kernels are not batch-invariant."""
        assert error(actual, expected) < 1e-6
