"""A stack of blocks with its embedding, as a family describes it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.backends.ops import NormSpec
from tokenmill.models.blocks import Block, BlockSpec
from tokenmill.models.embedding import EmbeddingSpec


@dataclass(frozen=True)
class DecoderSpec:
    context_length: int
    embedding: EmbeddingSpec
    blocks: Sequence[BlockSpec | Block]
    final_norm: NormSpec
    residual_scale: float = 1.0
    """Multiplies what each half of a block adds to the residual."""
    long_after: int | None = None
    """Sequences of more tokens than this use LongRoPE's long factors."""


@dataclass(frozen=True)
class EncoderSpec:
    context_length: int
    embedding: EmbeddingSpec
    blocks: Sequence[BlockSpec | Block]
    final_norm: NormSpec | None = None
    """For blocks that normalize their inputs, as a decoder's do."""
