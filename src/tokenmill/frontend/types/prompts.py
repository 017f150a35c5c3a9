"""The forms that a prompt can take, and the checks that all of them share."""

import numbers
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NotRequired, TypeAlias, TypedDict

import numpy as np

from tokenmill.errors import InvalidRequestError

ChatMessage: TypeAlias = Mapping[str, object]
"""In OpenAI's chat format: `role`, `content`, and perhaps `tool_calls` and others."""


class MultiModalDataDict(TypedDict, total=False):
    """Public."""

    image: object
    """A Pillow image, an array of uint8, the bytes of a file or a URL; or a list of them."""
    audio: object
    """For Whisper: up to 30 seconds, in any form that `transcribe` takes."""


class _Media(TypedDict, total=False):
    multi_modal_data: MultiModalDataDict
    """The prompt has the model's marker, such as `<image>`, once for each image."""
    multi_modal_uuids: Mapping[str, object]
    """It has no effect, since an image is known by its content."""
    mm_processor_kwargs: Mapping[str, object]
    """It may only repeat the engine's."""


class TextPrompt(_Media):
    """Public."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(_Media):
    """Public. `prompt` is only handed back in the output."""

    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation, to be rendered by the chat template. Public."""

    messages: Sequence[ChatMessage]
    _: KW_ONLY
    tools: Sequence[Mapping[str, object]] | None = None
    documents: Sequence[Mapping[str, object]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    """Jinja source, or the name of one of the model's templates."""
    chat_template_kwargs: Mapping[str, object] | None = None
    cache_salt: str | None = None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, object] | None = None
    """In OpenAI's forms. With this or any of the next three, the chat runs as on the server, where
    tools always reach the prompt and calls can be enforced. Without, the reply is only parsed."""
    parallel_tool_calls: bool | None = None
    tool_call_parser: str | None = None
    """The format of calls, named as for the server. By default the chat template tells."""
    reasoning_parser: str | None = None
    """The same for reasoning."""
    unlisted_tools: Collection[str] = ()
    """With one of those four: names of `tools` that a message defines. They can be called, but the
    template does not list them, so that adding one keeps the start of the prompt as it was."""

    def reply_options(self) -> list[str]:
        """Which of those four are set."""
        names = ("tool_choice", "parallel_tool_calls", "tool_call_parser", "reasoning_parser")
        return [name for name in names if getattr(self, name) is not None]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt | ChatPrompt


def check_unicode(text: str, param: str) -> None:
    """Refuse lone surrogates, which JSON and Python strings can hold but UTF-8 cannot."""
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{param} is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X}",
            param,
        ) from None


def checked_token_ids(values: object, vocab_size: int, param: str) -> list[int]:
    """`values` as plain integers within the vocabulary. The kernels index by them unchecked."""
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        raise InvalidRequestError(
            f"{param} must be a list of token ids, got {reprlib.repr(values)}", param
        )
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < vocab_size:
        return list(values)
    for value in values:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise InvalidRequestError(
                f"{param} must hold integer token ids, got {reprlib.repr(value)}", param
            )
        if not 0 <= int(value) < vocab_size:
            raise InvalidRequestError(
                f"{param} holds token id {value}, but the vocabulary is 0 to {vocab_size - 1}",
                param,
            )
    return list(map(int, values))
