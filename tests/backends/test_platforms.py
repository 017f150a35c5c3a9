import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tokenmill import LLM
from tokenmill.backends import platforms
from tokenmill.backends.cpu.platform import CPU
from tokenmill.backends.platforms import find_platform
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.platform import TORCH_CPU
from tokenmill.errors import ConfigError


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """The file whose presence means that NVIDIA's driver is there."""
    monkeypatch.setattr(platforms, "_NVIDIA_FILES", [tmp_path / "nvidiactl"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    platforms._has_usable_gpu.cache_clear()
    yield tmp_path / "nvidiactl"
    platforms._has_usable_gpu.cache_clear()


@pytest.fixture
def _installed(tmp_path, monkeypatch):
    """The project's own entry points, and two from another package."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    points = project["entry-points"][platforms.ENTRY_POINT_GROUP]
    points |= {"toy": f"{TORCH_CPU.__module__}:TORCH_CPU", "broken": "no_such_module:X"}
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    lines = [f"[{platforms.ENTRY_POINT_GROUP}]", *(f"{k} = {v}" for k, v in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("device", "backend", "platform"),
    [
        ("auto", "auto", CPU),
        ("auto", "torch", TORCH_CPU),
        ("cpu", "cpu", CPU),
        ("cpu", "torch", TORCH_CPU),
        ("cuda", "auto", CUDA),
    ],
)
def test_without_a_gpu(driver, device, backend, platform, caplog):
    assert find_platform(device, backend) is platform
    assert not caplog.text


def test_auto_takes_a_usable_gpu(driver, monkeypatch):
    driver.touch()
    monkeypatch.setattr(CUDA, "count_devices", lambda: 1)
    assert find_platform("auto", "auto") is find_platform("auto", "torch") is CUDA
    assert find_platform("auto", "cpu") is find_platform("cpu", "auto") is CPU


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_auto_leaves_a_hidden_gpu_alone(driver, monkeypatch, caplog, hidden):
    driver.touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert find_platform("auto", "auto") is CPU
    assert not caplog.text


def test_auto_says_once_how_to_use_a_gpu_that_it_sees(driver, monkeypatch, caplog):
    driver.touch()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert find_platform("auto", "auto") is find_platform("auto", "auto") is CPU
    (record,) = caplog.records
    assert "pip install 'tokenmill[cuda]'" in record.message


def test_the_cpu_is_found_without_heavy_imports():
    code = (
        "import os, sys; os.environ['CUDA_VISIBLE_DEVICES'] = ''\n"
        "from tokenmill.backends.platforms import find_platform\n"
        "before = set(sys.modules); find_platform('auto', 'auto'); find_platform('cuda', 'auto')\n"
        "print('torch' in sys.modules, 'importlib.metadata' in set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"


@pytest.mark.usefixtures("_installed")
def test_other_devices_come_from_entry_points(tiny_model, monkeypatch):
    assert find_platform("toy", "auto") is TORCH_CPU
    npu = find_platform("npu", "auto")
    assert (npu.collectives, npu.visible_devices) == ("hccl", "ASCEND_RT_VISIBLE_DEVICES")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(ConfigError, match="needs the package torch_npu"):
        LLM(tiny_model, device="npu")


@pytest.mark.usefixtures("_installed")
@pytest.mark.parametrize(
    ("device", "backend", "message"),
    [
        ("tpu", "auto", "one of 'auto', 'cpu', 'cuda', 'broken', 'npu', 'toy', got 'tpu'"),
        ("cuda:1", "auto", "CUDA_VISIBLE_DEVICES picks among GPUs"),
        ("broken", "auto", "cannot load no_such_module:X"),
        ("cuda", "cpu", "backend='cpu' names the native CPU kernels, but device is 'cuda'"),
    ],
)
def test_a_wrong_device_is_named(device, backend, message):
    with pytest.raises(ConfigError, match=message):
        find_platform(device, backend)
