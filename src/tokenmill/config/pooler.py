"""`pooler_config`: what a pooling model computes, where its own files are not to decide."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tokenmill.config.choices import PoolingTask
from tokenmill.config.fields import check_section, read_section
from tokenmill.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """Under vLLM's names. For None, the model's own files decide. Public."""

    task: PoolingTask | None = None
    pooling_type: Literal["CLS", "MEAN", "LAST", "ALL"] | None = None
    """Which tokens make a text's result. `ALL` gives each token a result of its own."""
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    """Another name of `pooling_type`, for a result for each text."""
    tok_pooling_type: Literal["ALL"] | None = None
    """It is the only one, and so has no effect."""
    use_activation: bool | None = None
    """This and `dimensions` are for the requests that leave them out."""
    dimensions: int | None = None
    normalize: bool | None = None
    """An older name of `use_activation`, which only a model that embeds reads."""
    activation: bool | None = None
    """This and `softmax` are older names that only a classifier reads."""
    softmax: bool | None = None

    def __post_init__(self) -> None:
        check_section(self, "pooler_config")
        if self.dimensions is not None and self.dimensions < 1:
            raise ConfigError(f"pooler_config: dimensions must be positive, got {self.dimensions}")
        if self.pooling_type and self.seq_pooling_type:
            raise ConfigError("pooler_config: give pooling_type or seq_pooling_type, not both")

    def uses_activation(self, *, has_labels: bool) -> bool | None:
        given = {"use_activation": self.use_activation}
        if has_labels:
            given |= {"activation": self.activation, "softmax": self.softmax}
        else:
            given |= {"normalize": self.normalize}
        chosen = {name: value for name, value in given.items() if value is not None}
        if len(set(chosen.values())) > 1:
            raise ConfigError(f"pooler_config: {' and '.join(chosen)} disagree")
        return next(iter(chosen.values()), None)


def read_pooler(given: PoolerConfig | Mapping[str, object] | None) -> PoolerConfig:
    if isinstance(given, PoolerConfig):
        return given
    return read_section(PoolerConfig, "pooler_config", given or {})
