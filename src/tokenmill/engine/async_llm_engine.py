"""vLLM's import path for `AsyncLLMEngine`. Public."""

from tokenmill.frontend.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
