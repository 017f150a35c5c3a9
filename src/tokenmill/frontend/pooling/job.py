"""A batch of texts in the engine, and the embeddings or scores that come of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.types.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    FinishReason,
    ScoringOutput,
    ScoringRequestOutput,
)
from tokenmill.lora.request import LoRARequest
from tokenmill.messages.request import EngineOutput, EngineRequest

_MIN_NORM = 1e-12


@dataclass(slots=True, eq=False)
class PooledText:
    """One text, or one pair for a cross-encoder."""

    request_id: str
    sequence: EngineRequest
    dimensions: int | None
    use_activation: bool
    """Whether an embedding is normalized, or a score goes through the sigmoid."""
    lora_request: LoRARequest | None
    output: EngineOutput | None = None
    finish_reason: FinishReason | None = None
    constraint: None = None
    length: int = 0

    @property
    def num_cached_tokens(self) -> int:
        return self.output.num_cached_tokens if self.output else 0

    def vector(self) -> NDArray[np.float32]:
        if self.output is None or self.output.pooled is None:
            cause = self.output and self.output.error
            raise EngineStoppedError(cause or "the request was aborted")
        return self.output.pooled[: self.dimensions]


class PoolingJob:
    """The `Job` of one call, with a part for each text. It has one output, at its end."""

    beam_search: None = None

    def __init__(self, parts: Sequence[PooledText], pairs: Sequence[tuple[int, int]] = ()) -> None:
        """`pairs` index the parts whose embeddings are compared, if that is how to score."""
        self.parts = parts
        self._pairs = pairs
        self._unfinished = len(parts)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def reportable(self) -> bool:
        return not self._unfinished

    def update(self, index: int, output: EngineOutput) -> None:
        if output.finish_reason is not None:
            part = self.parts[index]
            part.output = output
            part.finish_reason = "error" if output.pooled is None else "stop"
            self._unfinished -= 1

    def abort(self) -> None:
        for part in self.parts:
            part.finish_reason = part.finish_reason or "abort"
        self._unfinished = 0

    def embeddings(self) -> list[EmbeddingRequestOutput]:
        outputs = []
        for part in self.parts:
            vector = (
                _normalized(part.vector()).astype(np.float32)
                if part.use_activation
                else part.vector()
            )
            embedding, ids = EmbeddingOutput(vector.tolist()), list(part.sequence.prompt)
            outputs.append(
                EmbeddingRequestOutput(part.request_id, embedding, ids, part.num_cached_tokens)
            )
        return outputs

    def scores(self) -> list[ScoringRequestOutput]:
        if self._pairs:
            return [_cosine(self.parts[first], self.parts[second]) for first, second in self._pairs]
        return [_logit(part) for part in self.parts]


def _normalized(vector: NDArray[np.float32]) -> NDArray[np.float64]:
    # Not BLAS, whose order of sums can depend on an array's address.
    wide = vector.astype(np.float64)
    return wide / max(math.sqrt((wide * wide).sum()), _MIN_NORM)


def _cosine(first: PooledText, second: PooledText) -> ScoringRequestOutput:
    score = float(np.float32((_normalized(first.vector()) * _normalized(second.vector())).sum()))
    return ScoringRequestOutput(
        second.request_id,
        ScoringOutput(score),
        [*first.sequence.prompt, *second.sequence.prompt],
        first.num_cached_tokens + second.num_cached_tokens,
    )


def _logit(part: PooledText) -> ScoringRequestOutput:
    score = float(part.vector()[0])
    if part.use_activation:
        score = math.exp(min(score, 0)) / (1 + math.exp(-abs(score)))  # Neither can overflow.
    return ScoringRequestOutput(
        part.request_id, ScoringOutput(score), list(part.sequence.prompt), part.num_cached_tokens
    )
