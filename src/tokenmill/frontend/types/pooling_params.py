"""`PoolingParams`: what a request for embeddings, labels or scores asks for."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self

from tokenmill.config.choices import PoolingTask
from tokenmill.config.fields import mistyped_fields, simplify_fields
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.field_rules import (
    POOLING_KEYWORD_RULES,
    POOLING_RULES,
    screens_keywords,
)
from tokenmill.frontend.types.sampling_params import check_truncation


@screens_keywords({**POOLING_RULES, **POOLING_KEYWORD_RULES})
@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """Under vLLM's names. For None, the model's own files decide. Public."""

    dimensions: int | None = None
    """Keep only an embedding's first numbers, before it is normalized."""
    normalize: bool | None = None
    """Scale an embedding to unit length."""
    use_activation: bool | None = None
    """Turn logits into probabilities. For an embedding, another name of `normalize`."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens from the start, special ones included; -1 keeps all that fit."""
    max_tokens_per_query: int | None = None
    """For a score: keep at most this many of the query's own tokens, from its start."""
    max_tokens_per_doc: int | None = None
    """The same for the document, which is also cut to what fits the model."""
    task: PoolingTask | Literal["score"] | None = None
    """One that is not the model's is refused. `score` is from older releases of vLLM."""

    def __post_init__(self) -> None:
        simplify_fields(self)
        for name, complaint in mistyped_fields(self):
            raise InvalidRequestError(complaint, name)
        for name in ("dimensions", "max_tokens_per_query", "max_tokens_per_doc"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InvalidRequestError(f"{name} must be at least 1, got {count}", name)
        if {self.normalize, self.use_activation} == {True, False}:
            raise InvalidRequestError("normalize and use_activation disagree", "normalize")
        check_truncation(self.truncate_prompt_tokens)

    def clone(self) -> Self:
        """An independent copy, checked anew."""
        return dataclasses.replace(self)
