"""vLLM's import path for the engine's options. Public."""

from tokenmill.config.args import EngineArgs

AsyncEngineArgs = EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
