"""Finding the device, and running where only the offline engine's packages are installed."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tokenmill.backends.torch.cuda.platform import CudaPlatform
from tokenmill.errors import ConfigError

ROOT = Path(__file__).parents[3]
ABSENT = ["pydantic", "fastapi", "starlette", "uvicorn", "cyclopts", "gguf", "llguidance"]
ABSENT += ["tokenmill.backends.cpu._native"]


def python(code):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_the_platform_imports_neither_pytorch_nor_triton():
    modules = python("import sys, tokenmill.backends.torch.cuda.platform; print(*sys.modules)")
    assert not {"torch", "triton"} & set(modules.split())


@pytest.mark.parametrize("package", ["torch", "triton"])
def test_a_missing_package_is_named(package, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == package else name)
    with pytest.raises(ConfigError, match=rf"needs {package}: pip install 'tokenmill\[cuda\]'"):
        CudaPlatform().open(0)


@pytest.mark.parametrize(
    ("cuda", "count", "complaint"),
    [
        (None, 0, "a build of PyTorch for CUDA"),
        ("13.0", 0, "needs GPU 1, but PyTorch finds none"),
        ("13.0", 1, "needs GPU 1, but PyTorch finds 1"),
        ("13.0", 2, "Tesla T4 has compute capability 7.5"),
    ],
)
def test_an_unusable_device_is_refused(cuda, count, complaint, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    with pytest.raises(ConfigError, match=complaint):
        CudaPlatform().open(1)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "chosen", ["uploads and pinned", pytest.param("benchmark or default", marks=pytest.mark.slow)]
)
def test_the_gpu_tests_need_neither_the_native_module_nor_the_servers_packages(chosen):
    folder = "tests/backends/cuda"
    options = [folder, f"--confcutdir={folder}", "-m", "", "-k", f"({chosen}) and not need_neither"]
    output = python(
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))\n"
        f"import pytest; sys.exit(pytest.main({options}))"
    )
    assert " passed" in output
