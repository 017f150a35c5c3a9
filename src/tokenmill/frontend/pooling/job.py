"""A batch of texts in the engine, and the embeddings, labels or scores that come of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.sections import Labels, PoolingConfig
from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.types.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    EncodedOutput,
    FinishReason,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tokenmill.lora.request import LoRARequest
from tokenmill.messages.request import FIRST_WEIGHT_VERSION, EngineOutput, EngineRequest

_MIN_NORM = 1e-12
_MANY_VECTORS = 64


@dataclass(slots=True, eq=False)
class PooledText:
    """One text, or one pair for a cross-encoder."""

    request_id: str
    sequence: EngineRequest
    dimensions: int | None
    use_activation: bool
    """Whether an embedding is normalized, or logits become probabilities."""
    lora_request: LoRARequest | None
    output: EngineOutput | None = None
    finish_reason: FinishReason | None = None
    constraint: None = None
    length: int = 0

    @property
    def num_cached_tokens(self) -> int:
        return self.output.num_cached_tokens if self.output else 0

    @property
    def weight_version(self) -> str:
        return self.output.weight_version if self.output else FIRST_WEIGHT_VERSION

    def vector(self) -> NDArray[np.float32]:
        if self.output is None or self.output.pooled is None:
            cause = self.output and self.output.error
            raise EngineStoppedError(cause or "the request was aborted")
        return self.output.pooled[..., : self.dimensions]

    def result(self, labels: Labels | None) -> NDArray[np.float32]:
        """The vector, or each token's, after any activation."""
        vector = self.vector()
        if not self.use_activation:
            return vector
        wide = _normalized(vector) if labels is None else _probabilities(vector, labels)
        return wide.astype(np.float32)


class PoolingJob:
    """The `Job` of one call, with a part for each text. It has one output, at its end."""

    beam_search: None = None

    def __init__(
        self,
        config: PoolingConfig,
        parts: Sequence[PooledText],
        pairs: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`pairs` index the parts whose embeddings are compared, if that is how to score."""
        self._config = config
        self.parts = parts
        self._pairs = pairs
        self._unfinished = len(parts)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def reportable(self) -> bool:
        return not self._unfinished

    @property
    def is_large(self) -> bool:
        """Whether building its outputs would hold up an event loop."""
        return self._config.per_token or len(self.parts) > _MANY_VECTORS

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
            embedding, ids = EmbeddingOutput(part.result(None).tolist()), list(part.sequence.prompt)
            outputs.append(
                EmbeddingRequestOutput(
                    part.request_id,
                    embedding,
                    ids,
                    part.num_cached_tokens,
                    weight_version=part.weight_version,
                )
            )
        return outputs

    def classes(self) -> list[ClassificationRequestOutput]:
        labels, outputs = self._config.labels, []
        assert labels is not None
        for part in self.parts:
            best = labels.names[part.vector().argmax()]
            found = ClassificationOutput(part.result(labels).tolist(), best)
            outputs.append(
                ClassificationRequestOutput(
                    part.request_id,
                    found,
                    list(part.sequence.prompt),
                    part.num_cached_tokens,
                    weight_version=part.weight_version,
                )
            )
        return outputs

    def encoded(self) -> list[EncodedOutput]:
        labels = self._config.labels
        if not self._config.per_token:
            return list(self.embeddings() if labels is None else self.classes())
        return [
            PoolingRequestOutput(
                part.request_id,
                PoolingOutput(part.result(labels)),
                list(part.sequence.prompt),
                weight_version=part.weight_version,
            )
            for part in self.parts
        ]

    def scores(self) -> list[ScoringRequestOutput]:
        if self._pairs:
            return [_cosine(self.parts[first], self.parts[second]) for first, second in self._pairs]
        return [_logit(part) for part in self.parts]


def _normalized(vector: NDArray[np.float32]) -> NDArray[np.float64]:
    # Not BLAS, whose order of sums can depend on an array's address.
    wide = vector.astype(np.float64)
    norms: NDArray[np.float64] = np.sqrt((wide * wide).sum(axis=-1, keepdims=True))
    return wide / np.maximum(norms, _MIN_NORM)


def _probabilities(logits: NDArray[np.float32], labels: Labels) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    # A label's rivals are the other labels, or else a logit of zero.
    totals: NDArray[np.float64] = (
        np.logaddexp.reduce(wide, axis=-1, keepdims=True)
        if labels.exclusive
        else np.logaddexp(wide, 0)
    )
    return np.exp(wide - totals)


def _cosine(first: PooledText, second: PooledText) -> ScoringRequestOutput:
    score = float(np.float32((_normalized(first.vector()) * _normalized(second.vector())).sum()))
    return ScoringRequestOutput(
        second.request_id,
        ScoringOutput(score),
        [*first.sequence.prompt, *second.sequence.prompt],
        first.num_cached_tokens + second.num_cached_tokens,
        weight_version=second.weight_version,
    )


def _logit(part: PooledText) -> ScoringRequestOutput:
    score = float(part.vector()[0])
    if part.use_activation:
        score = math.exp(min(score, 0)) / (1 + math.exp(-abs(score)))  # Neither can overflow.
    return ScoringRequestOutput(
        part.request_id,
        ScoringOutput(score),
        list(part.sequence.prompt),
        part.num_cached_tokens,
        weight_version=part.weight_version,
    )
