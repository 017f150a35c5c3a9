"""NVIDIA GPUs as a platform. Importing this module imports neither PyTorch nor Triton."""

import dataclasses
import importlib.util
from typing import TYPE_CHECKING

from tokenmill.backends.backend import ACCELERATOR, Backend
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import ConfigError

if TYPE_CHECKING:
    from tokenmill.backends.torch.cuda.gpu import Gpu


class CudaPlatform:
    collectives = "nccl"
    visible_devices = "CUDA_VISIBLE_DEVICES"
    ray_resource = "GPU"
    policy = dataclasses.replace(
        ACCELERATOR,
        offloads_experts=True,
        keeps_codes=True,
        runs_towers=True,
        has_int8_kv_cache=True,
        quantizes_to_fp8=True,
    )

    def count_devices(self) -> int:
        for package in ("torch", "triton"):
            if importlib.util.find_spec(package) is None:
                raise ConfigError(f"device='cuda' needs {package}: pip install 'tokenmill[cuda]'")
        import torch

        if torch.version.cuda is None:
            raise ConfigError(
                f"device='cuda' needs a build of PyTorch for CUDA, but {torch.__version__} is not"
            )
        return torch.cuda.device_count()

    def free_memory(self, config: BackendConfig) -> int:
        gpu = self.open(config.device_index)
        with gpu.current():
            free, total = gpu.memory()
        return min(free, int(config.memory_utilization * total))

    def load(self, config: BackendConfig, build: ModelBuilder, group: Group) -> Backend:
        gpu = self.open(config.device_index)
        from tokenmill.backends.torch.cuda.backend import CudaBackend

        return CudaBackend(gpu, config, build, group)

    def open(self, index: int) -> "Gpu":
        if index >= (count := self.count_devices()):
            raise ConfigError(
                f"device='cuda' needs GPU {index}, but PyTorch finds {count or 'none'}; check "
                "`nvidia-smi` and CUDA_VISIBLE_DEVICES"
            )
        from tokenmill.backends.torch.cuda.gpu import CudaGpu

        return CudaGpu(index)


CUDA = CudaPlatform()
