"""The entry point `npu`. Importing this module imports neither PyTorch nor `torch_npu`."""

import dataclasses

from tokenmill.backends.backend import ACCELERATOR, Backend
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.config.compilation import CompilationMode
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import ConfigError


class AscendPlatform:
    collectives = "hccl"
    visible_devices = "ASCEND_RT_VISIBLE_DEVICES"
    ray_resource = "NPU"
    policy = dataclasses.replace(ACCELERATOR, keeps_codes=True, runs_towers=True)

    def count_devices(self) -> int:
        try:
            import torch_npu
        except ImportError as error:
            raise ConfigError(
                "device='npu' needs the package torch_npu, in the release that matches PyTorch "
                f"and CANN: {error}"
            ) from error
        return torch_npu.npu.device_count()

    def free_memory(self, config: BackendConfig) -> int:
        if config.device_index >= (count := self.count_devices()):
            raise ConfigError(
                f"device='npu' needs NPU {config.device_index}, but torch_npu finds "
                f"{count or 'none'}; check `npu-smi info` and {self.visible_devices}"
            )
        from torch_npu import npu

        with npu.device(config.device_index):
            npu.empty_cache()
            free, total = npu.mem_get_info()
            allowed = int(config.memory_utilization * total) - npu.memory_reserved()
        return max(0, min(free, allowed))

    def load(self, config: BackendConfig, build: ModelBuilder, group: Group) -> Backend:
        self.free_memory(config)  # says what is missing
        if not config.enforce_eager and config.compilation.chosen_mode(CompilationMode.NONE):
            raise ConfigError("device='npu' runs eagerly: compilation_config must be in mode 0")
        import torch
        from torch_npu import npu

        from tokenmill.backends.torch.ascend.kernels import AscendKernels
        from tokenmill.backends.torch.backend import Device, TorchBackend

        device = Device(
            torch.device("npu", config.device_index),
            torch.bfloat16,
            AscendKernels(),
            free_memory=lambda: self.free_memory(config),
            current=lambda: npu.device(config.device_index),
        )
        return TorchBackend(device, config, build, group)


ASCEND = AscendPlatform()
