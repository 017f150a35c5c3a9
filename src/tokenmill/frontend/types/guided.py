"""`GuidedDecodingParams`: what vLLM called structured output before its release 0.11."""

from collections.abc import Callable
from typing import Self

from tokenmill.frontend.types.structured import StructuredOutputsParams

_FORMS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


class GuidedDecodingParams(StructuredOutputsParams):
    """The older name of `StructuredOutputsParams`, for `guided_decoding=`. Public."""

    @classmethod
    def from_optional(cls, **keywords: object) -> Self | None:
        """None unless one of the keywords asks for a form."""
        if all(keywords.get(name) is None for name in _FORMS):
            return None
        construct: Callable[..., Self] = cls
        return construct(**{name: value for name, value in keywords.items() if value is not None})
