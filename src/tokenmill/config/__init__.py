"""Frozen settings: what the user asked for (`args`) and what start-up made of it (`sections`)."""

# vLLM's scripts import these from here. Public.
from tokenmill.config.compilation import CompilationConfig, CompilationMode, CUDAGraphMode
from tokenmill.config.pooler import PoolerConfig
from tokenmill.config.transfer import KVTransferConfig

__all__ = [
    "CUDAGraphMode",
    "CompilationConfig",
    "CompilationMode",
    "KVTransferConfig",
    "PoolerConfig",
]
