"""The shared op test on an NPU where there is one; elsewhere, on a stand-in for its ops."""

import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.backends import op_suites
from tests.support import fake_npu
from tests.support.ops import Subject, error, make_batch
from tokenmill.backends.group import Alone
from tokenmill.backends.torch.ascend.platform import ASCEND
from tokenmill.backends.torch.backend import Device, TorchBackend
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.compilation import CompilationConfig
from tokenmill.config.sections import BackendConfig, Shard, StepLimits
from tokenmill.errors import ConfigError
from tokenmill.models.registry import describe_model

HAS_NPU = bool(importlib.util.find_spec("torch_npu") and ASCEND.count_devices())
KERNELS = "tokenmill.backends.torch.ascend.kernels"


@pytest.fixture
def load(monkeypatch):
    if HAS_NPU:
        yield ASCEND.load
        return
    monkeypatch.setitem(sys.modules, "torch_npu", fake_npu)
    kernels = importlib.import_module(KERNELS).AscendKernels()
    device = Device(torch.device("cpu"), torch.bfloat16, kernels, lambda: 0)
    yield lambda *args: TorchBackend(device, *args)
    del sys.modules[KERNELS]


class TestOps(op_suites.ProductSuite, op_suites.RowSuite, op_suites.AttentionSuite):
    @pytest.fixture
    def subject(self, load):
        """A few roundings to float16, of 3e-4 each."""
        options = {"dtype": "float16", "num_threads": 1}
        return Subject(load, options, product_bound=1e-3, row_bound=1e-3, attention_bound=2e-3)


@pytest.mark.parametrize("rows", [[], [6, 20]])
def test_a_model_runs_on_the_fused_ops(load, tiny_model, rows):
    spec = describe_model(open_checkpoint(tiny_model), "auto")
    backend = load(BackendConfig("float16", None, 1), lambda ops: spec.build(ops, Shard()), Alone())
    reference = Subject().reference(
        lambda ops: spec.build(ops, Shard()).forward, caches=backend.model.caches
    )
    batch = make_batch((0, 0, 7), (1, 0, 14), token_ids=np.arange(21), logit_rows=rows)
    fake_npu.calls.clear()
    logits = backend.start(StepLimits(4, 32, 4), 160).forward(batch)
    assert logits.shape == (len(rows), spec.vocab_size)
    assert not rows or error(logits, reference.forward(batch)) < 5e-3
    assert HAS_NPU or set(fake_npu.calls) == {"norm", "add and norm", "activation", "attention"}


def test_without_the_package_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(ConfigError, match="needs the package torch_npu"):
        ASCEND.load(BackendConfig("auto", None, 1), None, Alone())


@pytest.fixture
def one_npu(monkeypatch):
    """Of 1000 bytes, this process holds 200 and others 100."""
    npu = mock.MagicMock(
        device_count=lambda: 1, mem_get_info=lambda: (700, 1000), memory_reserved=lambda: 200
    )
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))


@pytest.mark.usefixtures("one_npu")
@pytest.mark.parametrize(("share", "free"), [(0.1, 0), (0.5, 300), (1, 700)])
def test_memory_is_a_share_of_the_device(share, free):
    assert ASCEND.free_memory(BackendConfig("auto", None, 1, memory_utilization=share)) == free


@pytest.mark.usefixtures("one_npu")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_index": 1}, "needs NPU 1, but torch_npu finds 1.*ASCEND_RT_VISIBLE_DEVICES"),
        ({"compilation": CompilationConfig(mode=3)}, "must be in mode 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        ASCEND.load(BackendConfig("auto", None, 1, **options), None, Alone())
