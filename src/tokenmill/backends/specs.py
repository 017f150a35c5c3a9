"""Another path to the specs of `ops`. Public."""

from tokenmill.backends.ops import (
    Activation,
    AttentionSpec,
    CachePlace,
    CacheSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    Origin,
    Pooling,
    Projection,
    RotarySpec,
)

__all__ = [
    "Activation",
    "AttentionSpec",
    "CachePlace",
    "CacheSpec",
    "ExpertsSpec",
    "MlpSpec",
    "NormSpec",
    "Origin",
    "Pooling",
    "Projection",
    "RotarySpec",
]
