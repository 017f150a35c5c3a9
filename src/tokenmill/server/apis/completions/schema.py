"""The request and reply types of `/v1/completions`."""

from typing import Literal

from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.types.prompts import TextPrompt, TokensPrompt
from tokenmill.server.apis.common.openai import (
    ChoiceFields,
    Envelope,
    PromptLogprobs,
    WeightVersions,
)
from tokenmill.server.apis.common.sampling import TokenCount
from tokenmill.server.apis.common.wire import TokenId


class CompletionRequest(ChoiceFields):
    prompt: str | list[str] | list[TokenId] | list[list[TokenId]]
    """Text or token ids, or a list of either."""
    max_tokens: TokenCount | None = None
    """An upper bound; 16 by default. 0 only reads the prompt."""
    echo: bool = False
    """Start the text, and the logprobs, with the prompt's."""
    logprobs: int | bool | None = None
    """Score each token, along with this many of the likeliest. `false` is 0 and `true` is 1."""
    add_special_tokens: bool = True
    """Add the tokenizer's special tokens, such as BOS, to a prompt of text."""
    suffix: str = ""
    """The text after the reply, for a model with fill-in-the-middle tokens."""


def as_prompts(
    field: str | list[str] | list[int] | list[list[int]], cache_salt: str | None
) -> list[TextPrompt | TokensPrompt]:
    given = [field] if isinstance(field, str) else field
    if not given:
        raise InvalidRequestError("prompt must not be an empty list", "prompt")
    salt = cache_salt or ""
    if token_ids := [item for item in given if isinstance(item, int)]:
        return [TokensPrompt(prompt_token_ids=token_ids, cache_salt=salt)]
    return [
        TextPrompt(prompt=item, cache_salt=salt)
        if isinstance(item, str)
        else TokensPrompt(prompt_token_ids=item, cache_salt=salt)
        for item in given
        if not isinstance(item, int)
    ]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    """The text of each token. Part of a character is written as its bytes, after `bytes:`."""
    token_logprobs: list[float | None]
    """Of each token. The first token of an echoed prompt has null."""
    top_logprobs: list[dict[str, float] | None]
    """For each position, the logprobs of its token and of the likeliest, by their text."""
    text_offset: list[int]
    """Where each token starts, in characters of the choice's `text`."""


class CompletionChoice(WeightVersions):
    index: int
    """Choice `i * n + j` is reply `j` to prompt `i`."""
    text: str
    """The reply, or in a stream its next piece."""
    logprobs: CompletionLogprobs | None
    """The tokens' scores, if `logprobs` was asked for."""
    finish_reason: Literal["stop", "length"] | None
    """`length` at `max_tokens` or the end of the context. Null until a stream's last chunk."""
    stop_reason: int | str | None
    """The stop string or the one of `stop_token_ids` that ended the reply, if any."""
    token_ids: list[int] | None
    """Of the reply, with `return_token_ids`."""
    prompt_token_ids: list[int] | None
    """Of the prompt, with `return_token_ids`."""
    prompt_logprobs: PromptLogprobs | None
    """If asked for: for each token of the prompt but the first, itself and the likeliest, by id."""


class Completion(Envelope):
    """A whole reply, or a chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    """`n` replies for each prompt."""
