import functools

import pytest
import torch

from tests.support.compiled import describe


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a case of `tests.support.families` to its `ModelSpec`."""
    return functools.cache(lambda case: describe(tmp_path_factory.mktemp(case), case))


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
