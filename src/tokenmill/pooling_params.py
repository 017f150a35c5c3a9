"""vLLM's import path for the settings of `embed` and `score`."""

from tokenmill.frontend.types.pooling_params import PoolingParams

__all__ = ["PoolingParams"]
