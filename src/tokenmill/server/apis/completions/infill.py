"""`suffix`: the prompt that asks a model to fill in the middle of a text."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.text.tokenizer import Tokenizer

_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, OLMo, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite 3, StarCoder
    (
        "<\uff5cfim\u2581begin\uff5c>",
        "<\uff5cfim\u2581hole\uff5c>",
        "<\uff5cfim\u2581end\uff5c>",
    ),  # DeepSeek
)
_FILE_ENDS = "<|endoftext|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|fim_pad|>"
"""A middle ends as a file of the training data does, not as a chat's turn."""


class InfillFormat(NamedTuple):
    before_prefix: str
    before_suffix: str
    before_middle: str
    stop_token_ids: Sequence[int]

    def prompt(self, prefix: str, suffix: str) -> str:
        return self.before_prefix + prefix + self.before_suffix + suffix + self.before_middle


def infill_format(tokenizer: Tokenizer) -> InfillFormat:
    for markers in _MARKERS:
        if None not in tokenizer.convert_tokens_to_ids(list(markers)):
            ends = tokenizer.convert_tokens_to_ids([*markers, *_FILE_ENDS])
            return InfillFormat(*markers, [id_ for id_ in ends if id_ is not None])
    raise InvalidRequestError(
        "suffix needs a model with fill-in-the-middle tokens, such as <|fim_prefix|>, and this one "
        "has none; leave it out",
        "suffix",
    )
