"""vLLM's import path and name for `EngineStoppedError`. Public."""

from tokenmill.errors import EngineStoppedError as EngineDeadError

__all__ = ["EngineDeadError"]
