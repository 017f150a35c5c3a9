"""An LLM inference and serving engine. The names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.config.args import EngineArgs
    from tokenmill.config.compilation import CompilationConfig, CompilationMode, CUDAGraphMode
    from tokenmill.config.pooler import PoolerConfig
    from tokenmill.config.transfer import KVTransferConfig
    from tokenmill.frontend.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
    from tokenmill.frontend.generate.preparation import PreparedRequest
    from tokenmill.frontend.llm import LLM
    from tokenmill.frontend.runtime.admission import Places
    from tokenmill.frontend.text.tokenizer import Tokenizer
    from tokenmill.frontend.types.beam_search import (
        BeamSearchOutput,
        BeamSearchParams,
        BeamSearchSequence,
    )
    from tokenmill.frontend.types.guided import GuidedDecodingParams
    from tokenmill.frontend.types.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        FunctionCall,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
        ToolCall,
        WeightVersionSpan,
    )
    from tokenmill.frontend.types.pooling_params import PoolingParams
    from tokenmill.frontend.types.prompts import (
        ChatPrompt,
        MultiModalDataDict,
        PromptType,
        TextPrompt,
        TokensPrompt,
    )
    from tokenmill.frontend.types.sampling_params import RequestOutputKind, SamplingParams
    from tokenmill.frontend.types.structured import StructuredOutputsParams
    from tokenmill.frontend.types.transcription import Segment, Transcript, TranscriptionParams
    from tokenmill.lora.request import LoRARequest
else:
    # Names load on first use, so that importing one submodule does not import them all.
    _HOMES = {
        "config.args": ("EngineArgs",),
        "config.compilation": ("CompilationConfig", "CompilationMode", "CUDAGraphMode"),
        "config.pooler": ("PoolerConfig",),
        "config.transfer": ("KVTransferConfig",),
        "frontend.async_llm": ("AsyncEngineArgs", "AsyncLLM", "AsyncLLMEngine"),
        "frontend.generate.preparation": ("PreparedRequest",),
        "frontend.llm": ("LLM",),
        "frontend.runtime.admission": ("Places",),
        "frontend.text.tokenizer": ("Tokenizer",),
        "frontend.types.beam_search": (
            "BeamSearchOutput",
            "BeamSearchParams",
            "BeamSearchSequence",
        ),
        "frontend.types.guided": ("GuidedDecodingParams",),
        "frontend.types.outputs": (
            "CompletionOutput",
            "FunctionCall",
            "ToolCall",
            "WeightVersionSpan",
            "Logprob",
            "RequestOutput",
            "EmbeddingOutput",
            "EmbeddingRequestOutput",
            "ClassificationOutput",
            "ClassificationRequestOutput",
            "PoolingOutput",
            "PoolingRequestOutput",
            "ScoringOutput",
            "ScoringRequestOutput",
        ),
        "frontend.types.sampling_params": ("RequestOutputKind", "SamplingParams"),
        "frontend.types.pooling_params": ("PoolingParams",),
        "frontend.types.prompts": (
            "ChatPrompt",
            "MultiModalDataDict",
            "PromptType",
            "TextPrompt",
            "TokensPrompt",
        ),
        "frontend.types.structured": ("StructuredOutputsParams",),
        "frontend.types.transcription": ("Segment", "Transcript", "TranscriptionParams"),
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
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CUDAGraphMode",
    "ChatPrompt",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompilationConfig",
    "CompilationMode",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FunctionCall",
    "GuidedDecodingParams",
    "KVTransferConfig",
    "LoRARequest",
    "Logprob",
    "MultiModalDataDict",
    "Places",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PreparedRequest",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Segment",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
    "ToolCall",
    "Transcript",
    "TranscriptionParams",
    "WeightVersionSpan",
    "__version__",
]
