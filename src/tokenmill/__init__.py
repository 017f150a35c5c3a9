"""An LLM inference and serving engine. The names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.config.args import EngineArgs
    from tokenmill.frontend.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
    from tokenmill.frontend.llm import LLM
    from tokenmill.frontend.outputs import CompletionOutput, Logprob, RequestOutput
    from tokenmill.frontend.params import RequestOutputKind, SamplingParams
    from tokenmill.frontend.prompts import ChatPrompt, PromptType, TextPrompt, TokensPrompt
    from tokenmill.frontend.structured import StructuredOutputsParams
else:
    # Names load on first use, so that importing one submodule does not import them all.
    _HOMES = {
        "config.args": ("EngineArgs",),
        "frontend.async_llm": ("AsyncEngineArgs", "AsyncLLM", "AsyncLLMEngine"),
        "frontend.llm": ("LLM",),
        "frontend.outputs": ("CompletionOutput", "Logprob", "RequestOutput"),
        "frontend.params": ("RequestOutputKind", "SamplingParams"),
        "frontend.prompts": ("ChatPrompt", "PromptType", "TextPrompt", "TokensPrompt"),
        "frontend.structured": ("StructuredOutputsParams",),
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ChatPrompt",
    "CompletionOutput",
    "EngineArgs",
    "Logprob",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
