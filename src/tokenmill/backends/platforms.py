"""From `device` and `backend` to the platform that runs a model."""

import functools
import logging
import os
from pathlib import Path

from tokenmill.backends.backend import Platform
from tokenmill.config.choices import BackendName
from tokenmill.errors import ConfigError

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "tokenmill.platforms"
_NVIDIA_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
"""One exists where a process can reach NVIDIA's driver: on Linux, and under WSL."""


def choose_device(device: str, backend: BackendName) -> str:
    """Only `auto` looks for hardware, so a host without a GPU can start workers that have one."""
    if device != "auto":
        return device
    return "cuda" if backend != "cpu" and _has_usable_gpu() else "cpu"


def may_be_accelerator(device: str, backend: BackendName) -> bool:
    """Unlike `choose_device`, it does not import PyTorch, which takes seconds."""
    return backend != "cpu" and _has_nvidia_driver() if device == "auto" else device != "cpu"


def find_platform(device: str, backend: BackendName) -> Platform:
    device = choose_device(device, backend)
    if device == "cpu" and backend == "torch":
        from tokenmill.backends.torch.platform import TORCH_CPU

        return TORCH_CPU
    if device == "cpu":
        from tokenmill.backends.cpu.platform import CPU

        return CPU
    platform = _cuda() if device == "cuda" else _plugged_in(device)
    if backend == "cpu":
        raise ConfigError(f"backend='cpu' names the native CPU kernels, but device is {device!r}")
    return platform


def _cuda() -> Platform:
    from tokenmill.backends.torch.cuda.platform import CUDA

    return CUDA


def _has_nvidia_driver() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and any(path.exists() for path in _NVIDIA_FILES)


@functools.cache
def _has_usable_gpu() -> bool:
    if not _has_nvidia_driver():
        return False
    try:
        if _cuda().count_devices():
            return True
        cause = "PyTorch finds no CUDA device"
    except ConfigError as error:
        cause = str(error)
    logger.warning(
        "This machine has an NVIDIA GPU, but the model runs on the CPU (%s). To use the GPU, "
        "pip install 'tokenmill[cuda]'; to stay on the CPU, set device='cpu'",
        cause,
    )
    return False


def _plugged_in(device: str) -> Platform:
    from importlib.metadata import entry_points

    offered = entry_points(group=ENTRY_POINT_GROUP)
    if device not in offered.names:
        names = ", ".join(map(repr, ["auto", "cpu", "cuda", *sorted(offered.names)]))
        hint = "; CUDA_VISIBLE_DEVICES picks among GPUs" if device.startswith("cuda:") else ""
        raise ConfigError(f"device must be one of {names}, got {device!r}{hint}")
    try:
        platform: Platform = offered[device].load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"device={device!r}: cannot load {offered[device].value}: {error}"
        ) from error
    return platform
