"""vLLM's import path for `KVTransferConfig`. Public."""

from tokenmill.config.transfer import KVTransferConfig

__all__ = ["KVTransferConfig"]
