"""A public import path of the results."""

from tokenmill.frontend.types.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    FinishReason,
    Logprob,
    PoolingRequestOutput,
    PositionLogprobs,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)

__all__ = [
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "FinishReason",
    "Logprob",
    "PoolingRequestOutput",
    "PositionLogprobs",
    "RequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
]
