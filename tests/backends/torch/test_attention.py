"""The reference's other kinds of attention against the formulas."""

import functools

import pytest
import torch

from tests.backends.attention_suites import BiasSuite, LatentSuite, SinkSuite
from tests.support.ops import Subject
from tokenmill.backends.torch.backend import Device, TorchBackend, load_on_cpu
from tokenmill.backends.torch.kernels import Kernels


class TestAttention(SinkSuite, BiasSuite, LatentSuite):
    is_invariant = False

    @pytest.fixture
    def subject(self):
        bounds = {"product_bound": 1e-6, "attention_bound": 1e-6, "cache_dtype": "float32"}
        return Subject(load_on_cpu, {"dtype": "float32", "num_threads": 1}, **bounds)


class TestDeviceWithItsOwnAttention(SinkSuite):
    """Its overrides know no sinks, so they must not be given any."""

    @pytest.fixture
    def subject(self):
        class Older(Kernels):
            attention = attend = None

        device = Device(torch.device("cpu"), torch.float32, Older(), lambda: 0)
        return Subject(functools.partial(TorchBackend, device), attention_bound=1e-6)
