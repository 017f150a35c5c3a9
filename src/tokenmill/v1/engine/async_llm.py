"""vLLM's import path for `AsyncLLM`. Public."""

from tokenmill.frontend.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
