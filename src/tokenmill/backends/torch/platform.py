"""The reference backend on a CPU. Importing this module does not import PyTorch."""

import dataclasses
import importlib.util

from tokenmill.backends.backend import HOST, Backend
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import ConfigError


class TorchCpuPlatform:
    collectives = "gloo"
    visible_devices = None
    ray_resource = "CPU"
    # The reference computes in float32.
    policy = dataclasses.replace(HOST, auto_weight_bytes=4, keeps_codes=True, runs_towers=True)

    def count_devices(self) -> int:
        _require_torch()
        return 1

    def free_memory(self, config: BackendConfig) -> int:
        return Machine().available_memory()

    def load(self, config: BackendConfig, build: ModelBuilder, group: Group) -> Backend:
        _require_torch()
        from tokenmill.backends.torch.backend import load_on_cpu

        return load_on_cpu(config, build, group)


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError("backend='torch' needs PyTorch: pip install 'tokenmill[torch]'")


TORCH_CPU = TorchCpuPlatform()
