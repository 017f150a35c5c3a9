"""vLLM's import path for the forms of a prompt."""

from tokenmill.frontend.types.prompts import (
    MultiModalDataDict,
    PromptType,
    TextPrompt,
    TokensPrompt,
)

__all__ = ["MultiModalDataDict", "PromptType", "TextPrompt", "TokensPrompt"]
