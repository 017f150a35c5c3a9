"""vLLM's import path for the sampling settings."""

from tokenmill.frontend.types.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.types.structured import StructuredOutputsParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
