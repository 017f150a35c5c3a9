"""vLLM's import path for the sampling settings."""

from tokenmill.frontend.params import RequestOutputKind, SamplingParams
from tokenmill.frontend.structured import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
