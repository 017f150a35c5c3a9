"""vLLM's import path for the forms of a prompt."""

from tokenmill.frontend.types.prompts import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
