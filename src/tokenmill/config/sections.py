"""Settings as start-up resolved them. A component receives only its own section."""

from dataclasses import dataclass

from tokenmill.config.args import Dtype, Quantization, SchedulingPolicy

BLOCK_SIZE = 16
"""Tokens per KV cache block."""


@dataclass(frozen=True)
class ModelConfig:
    name: str
    vocab_size: int
    max_model_len: int


@dataclass(frozen=True)
class BackendConfig:
    dtype: Dtype
    quantization: Quantization | None
    num_threads: int


@dataclass(frozen=True)
class StepLimits:
    """Bounds on one step. The scheduler keeps to them, and buffers are sized by them."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int
    """Positions that are sampled or scored; each needs a row as wide as the vocabulary."""


@dataclass(frozen=True)
class SchedulerConfig:
    limits: StepLimits
    num_blocks: int
    enable_prefix_caching: bool
    policy: SchedulingPolicy
    block_size: int = BLOCK_SIZE

    @property
    def max_request_len(self) -> int:
        """The longest prompt plus reply that the cache can hold; a last token needs no slot."""
        return self.num_blocks * self.block_size + 1


@dataclass(frozen=True)
class EngineConfig:
    model: ModelConfig
    backend: BackendConfig
    scheduler: SchedulerConfig
    arithmetic: str
    """Names the kernels and number formats. With the weights, it decides every bit of output."""
