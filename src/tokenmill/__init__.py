"""An LLM inference and serving engine. The names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.config.args import EngineArgs
    from tokenmill.config.compilation import CompilationConfig, CompilationMode, CUDAGraphMode
    from tokenmill.config.transfer import KVTransferConfig
    from tokenmill.frontend.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
    from tokenmill.frontend.llm import LLM
    from tokenmill.frontend.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from tokenmill.frontend.params import RequestOutputKind, SamplingParams
    from tokenmill.frontend.pooling_params import PoolingParams
    from tokenmill.frontend.prompts import ChatPrompt, PromptType, TextPrompt, TokensPrompt
    from tokenmill.frontend.structured import StructuredOutputsParams
    from tokenmill.lora.request import LoRARequest
else:
    # Names load on first use, so that importing one submodule does not import them all.
    _HOMES = {
        "config.args": ("EngineArgs",),
        "config.compilation": ("CompilationConfig", "CompilationMode", "CUDAGraphMode"),
        "config.transfer": ("KVTransferConfig",),
        "frontend.async_llm": ("AsyncEngineArgs", "AsyncLLM", "AsyncLLMEngine"),
        "frontend.llm": ("LLM",),
        "frontend.outputs": (
            "CompletionOutput",
            "Logprob",
            "RequestOutput",
            "EmbeddingOutput",
            "EmbeddingRequestOutput",
            "PoolingRequestOutput",
            "ScoringOutput",
            "ScoringRequestOutput",
        ),
        "frontend.params": ("RequestOutputKind", "SamplingParams"),
        "frontend.pooling_params": ("PoolingParams",),
        "frontend.prompts": ("ChatPrompt", "PromptType", "TextPrompt", "TokensPrompt"),
        "frontend.structured": ("StructuredOutputsParams",),
        "lora.request": ("LoRARequest",),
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
    "CUDAGraphMode",
    "ChatPrompt",
    "CompilationConfig",
    "CompilationMode",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "KVTransferConfig",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
