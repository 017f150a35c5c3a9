import functools

import pytest


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a key of `CONFIGS` to its network and its folder, as Transformers 4 would save it."""
    from tests.support.families import CONFIGS, random_network, save

    @functools.cache
    def written(case):
        network = random_network(CONFIGS[case])
        return network, save(network, tmp_path_factory.mktemp(case), CONFIGS[case])

    return written


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tiny models, more threads only wait for each other."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
