import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Triton reads this once, when anything imports it. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a tiny random Llama."""
    from tests.support.models import write_llama

    return write_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smol_model():
    from tests.support.models import SMOL

    return SMOL
