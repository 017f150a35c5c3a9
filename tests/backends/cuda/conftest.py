"""These tests run under Triton's interpreter, or with TRITON_INTERPRET=0 on a real GPU."""

import numpy as np
import pytest

from tests.support.fake_gpu import INTERPRETED, SPECS, FakeGpu, tune_interpreter
from tokenmill.backends.torch.cuda import uploads
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.cuda.tuning.check import SKIP
from tokenmill.backends.torch.cuda.tuning.tiles import attach

if INTERPRETED:
    tune_interpreter()


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    """The fake that `CUDA` opens, or None on a real GPU."""
    if request.node.get_closest_marker("gpu" if INTERPRETED else "no_gpu"):
        pytest.skip("needs a GPU: make test-gpu" if INTERPRETED else "is written for the fake GPU")
    monkeypatch.setenv(SKIP, "1")  # It has tests of its own.
    fake = FakeGpu() if INTERPRETED else None
    if fake:
        monkeypatch.setattr(CUDA, "open", lambda index: fake)
        monkeypatch.setattr(uploads, "BUFFER_BYTES", 1 << 16)
        if "full_size" in request.fixturenames:
            fake.specs = SPECS[90]
        attach(fake.place, fake.specs)
    with np.errstate(all="ignore"):  # kernels compute on lanes that they then drop
        yield fake


@pytest.fixture
def full_size():
    """Has the fake split attention into as many parts as a real GPU does."""


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """An empty cache for tuned tiles and passed checks."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/tokenmill/gpu"


@pytest.fixture
def no_warm_up(monkeypatch):
    monkeypatch.setattr(CudaBackend, "_rehearse", lambda *_: None)
