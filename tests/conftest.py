import atexit
import gc
import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Triton reads this once, when anything imports it. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")
# Inductor would otherwise try each vector instruction set, with a build and an import of PyTorch.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker already, and the idle threads of PyTorch and NumPy spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("tests.support.rounding")

SHARING_TOKENIZERS = {"batch", "bench", "connectors", "engine", "executor", "speculation"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the tests' libraries makes a million objects, and next to no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or nanobind reports what is frozen as leaked.


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Keeps the garbage collector from walking again and again over what earlier modules left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _shared_tokenizers(request):
    if request.path.parent.name in SHARING_TOKENIZERS:
        from tests.support.sharing import shared_tokenizers

        with shared_tokenizers():
            yield
    else:
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a tiny random Llama."""
    from tests.support.models import write_llama

    return write_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smol_model():
    from tests.support.models import SMOL

    return SMOL


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    """A folder with a tiny random SmolVLM."""
    from tests.support.vision import write_smolvlm

    return write_smolvlm(tmp_path_factory.mktemp("tiny-smolvlm"))
