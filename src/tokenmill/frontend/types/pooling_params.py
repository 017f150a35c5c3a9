"""`PoolingParams`: what a request for embeddings or scores asks for."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from tokenmill.config.fields import mistyped_fields, simplify_fields
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.sampling_params import RefusesUnknownKeywords, check_truncation


@dataclass(kw_only=True, slots=True)
class PoolingParams(RefusesUnknownKeywords):
    """Under vLLM's names. For None, the model's own files decide. Public."""

    dimensions: int | None = None
    """Keep only an embedding's first numbers, before it is normalized."""
    normalize: bool | None = None
    """Scale an embedding to unit length."""
    use_activation: bool | None = None
    """Map a cross-encoder's logit into (0, 1). For an embedding, another name of `normalize`."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens from the start, special ones included; -1 keeps all that fit."""

    def __post_init__(self) -> None:
        simplify_fields(self)
        for name, complaint in mistyped_fields(self):
            raise InvalidRequestError(complaint, name)
        if self.dimensions is not None and self.dimensions < 1:
            raise InvalidRequestError(
                f"dimensions must be at least 1, got {self.dimensions}", "dimensions"
            )
        if {self.normalize, self.use_activation} == {True, False}:
            raise InvalidRequestError("normalize and use_activation disagree", "normalize")
        check_truncation(self.truncate_prompt_tokens)

    def clone(self) -> Self:
        """An independent copy, checked anew."""
        return dataclasses.replace(self)
