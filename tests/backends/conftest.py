import pytest

from tokenmill.backends.cpu import _native

pytest.register_assert_rewrite(
    "tests.backends.attention_suites",
    "tests.backends.op_suites",
    "tests.backends.recurrence_suite",
    "tests.support.ops",
)


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request, monkeypatch):
    """Runs the test once for each set of kernels that this CPU has."""
    monkeypatch.setenv("TOKENMILL_CPU_ISA", request.param)
    return request.param
