"""vLLM's import path for the sampling settings."""

from tokenmill.frontend.types.beam_search import BeamSearchParams
from tokenmill.frontend.types.guided import GuidedDecodingParams
from tokenmill.frontend.types.sampling_params import RequestOutputKind, SamplingParams
from tokenmill.frontend.types.structured import StructuredOutputsParams

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
