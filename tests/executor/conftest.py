import pytest

from tests.support.parallel import Traffic
from tokenmill import LLM


@pytest.fixture(scope="session")
def traffic(tmp_path_factory):
    return Traffic(tmp_path_factory.mktemp("traffic"))


@pytest.fixture(scope="session")
def expected(traffic):
    """What one process gives, without speculation or a prefix cache."""
    with LLM(traffic.model, num_threads=1, enable_lora=True, enable_prefix_caching=False) as llm:
        return traffic.bits(llm)
