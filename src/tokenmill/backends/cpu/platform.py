"""The host's cores as a kind of device. Importing this does not load the kernels."""

from dataclasses import fields, replace

from tokenmill.backends.backend import HOST, Backend
from tokenmill.backends.group import Group
from tokenmill.backends.ops import ModelBuilder
from tokenmill.config.compilation import CompilationConfig
from tokenmill.config.machine import Machine
from tokenmill.config.sections import BackendConfig
from tokenmill.errors import ConfigError


class CpuPlatform:
    collectives = "gloo"
    visible_devices = None
    ray_resource = "CPU"
    policy = replace(HOST, chooses_kv_cache_dtype=True, keeps_codes=True, runs_towers=True)

    def count_devices(self) -> int:
        return 1

    def free_memory(self, config: BackendConfig) -> int:
        return Machine().available_memory()

    def load(self, config: BackendConfig, build: ModelBuilder, group: Group) -> Backend:
        from tokenmill.backends.cpu.backend import CpuBackend

        _refuse_compilation(config.compilation)
        return CpuBackend(config, build, group)


def _refuse_compilation(compilation: CompilationConfig) -> None:
    for field in fields(compilation):
        value = getattr(compilation, field.name)
        if value and str(value).strip().upper() not in ("0", "NONE"):
            raise ConfigError(
                f"compilation_config.{field.name}={value!r} needs a GPU or "
                "backend='torch'; the native CPU kernels are already compiled"
            )


CPU = CpuPlatform()
