"""vLLM's import path for `LLM`. Public."""

from tokenmill.frontend.llm import LLM

__all__ = ["LLM"]
