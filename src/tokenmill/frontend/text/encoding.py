"""From any form of prompt to token ids, at a cost that the context bounds rather than the input."""

import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenmill.config.sections import ModelConfig
from tokenmill.errors import ContextLengthError, InvalidRequestError
from tokenmill.frontend.chat.escapes import without_escapes
from tokenmill.frontend.text.image_places import ImagePlacer, check_has_data
from tokenmill.frontend.text.special_tokens import NO_SPECIAL_TOKENS, special_tokens_of
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.frontend.types.prompts import ChatPrompt, check_unicode, checked_token_ids
from tokenmill.messages.media import PlacedMedia
from tokenmill.models.towers.images import ImageProcessor, ProcessedImage

_KEYS = ("prompt", "prompt_token_ids", "cache_salt")

_MAX_CHARS_AT_ONCE = 2**17
"""Text of up to this many characters is tokenized whole, so that an error has the exact count."""
_CUT_MARGIN = 256
"""A generous bound on how many tokens change near the point where a text is cut."""


class EncodedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str
    param: str
    """The request field that errors about this prompt name."""
    media: tuple[PlacedMedia, ...] = ()


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, model: ModelConfig, images: ImageProcessor | None = None
    ) -> None:
        self._placer = ImagePlacer(tokenizer, images) if images else None
        self._tokenizer = tokenizer
        self._model = model

    def encode(
        self,
        prompt: object,
        *,
        add_special_tokens: bool | None = None,
        keep: int | None = None,
        keep_start: bool = False,
        images: Sequence[ProcessedImage] = (),
    ) -> EncodedPrompt:
        """Ids within the vocabulary. They may be too many for the context, but not by far.

        By default special tokens are added to text, and not to a chat, whose template has them.
        `keep` cuts it to that many tokens, from its end unless `keep_start`. Added tokens stay.
        """
        text, token_ids, salt = self.unpack(prompt)
        is_chat = isinstance(prompt, ChatPrompt)
        param = "messages" if is_chat else "prompt"
        added, vocab_size = NO_SPECIAL_TOKENS, self._model.vocab_size
        placer = self._placer if images else None
        if token_ids is None and text is not None:
            special = not is_chat if add_special_tokens is None else add_special_tokens
            filled = text
            if placer:
                filled, images = placer.fill_text(text, images, is_chat=is_chat)
                text = placer.with_markers(text)
            if placer and keep:  # Images are told apart by counting, so none may be missed.
                token_ids = self._tokenizer.encode(filled, special)
            else:
                token_ids = self._tokenize(filled, special, keep, keep_start, param)
            text = without_escapes(text)
            if special and keep:
                added = special_tokens_of(self._tokenizer, pair=False)
        elif placer:
            token_ids = placer.fill_ids(checked_token_ids(token_ids, vocab_size, param), images)
        # A tokenizer can have more tokens than its model, so its ids are checked too.
        ids = checked_token_ids(token_ids, vocab_size, param)
        if placer is None:
            ids = added.cut(ids, keep, keep_start) if keep else ids
            return EncodedPrompt(text, ids, salt, param)
        placed = placer.place(ids, images, param)
        ids, media = placer.cut(ids, placed, keep or len(ids), added, keep_start=keep_start)
        check_has_data(media, self._model.max_model_len, param)
        return EncodedPrompt(text, ids, salt, param, tuple(media))

    def whole_chat(
        self, chat: ChatPrompt, images: Sequence[ProcessedImage], special: bool
    ) -> list[int]:
        """Its ids, however many."""
        text = self._tokenizer.render_marked(chat)
        if self._placer and images:
            text, _ = self._placer.fill_text(text, images, is_chat=True)
        return self._tokenizer.encode(text, special)

    def check_message_count(self, chat: ChatPrompt) -> None:
        """Call it before the conversation is fitted, since that renders it many times."""
        limit = self._model.max_model_len
        if isinstance(chat.messages, list | tuple) and len(chat.messages) > limit:
            excess = f"the conversation has {len(chat.messages)} messages"
            raise ContextLengthError.of(limit, excess, "messages")

    def unpack(self, prompt: object) -> tuple[str | None, object, str]:
        """Its text, its unchecked ids and its cache salt. One of the first two may be None."""
        if isinstance(prompt, str):
            return prompt, None, ""
        if isinstance(prompt, list):
            return None, prompt, ""
        if isinstance(prompt, ChatPrompt):
            salt = _optional_text(prompt.cache_salt, "cache_salt")
            return self._tokenizer.render_marked(prompt), None, salt or ""
        if isinstance(prompt, Mapping):
            for key, value in prompt.items():
                if key not in _KEYS and value is not None:
                    raise InvalidRequestError(
                        f"{key!r} is not a prompt key that tokenmill supports; "
                        f"those are {', '.join(_KEYS)}",
                        "prompt",
                    )
            text = _optional_text(prompt.get("prompt"), "prompt")
            salt = _optional_text(prompt.get("cache_salt"), "cache_salt")
            token_ids = prompt.get("prompt_token_ids")
            if text is not None or token_ids is not None:
                return text, token_ids, salt or ""
        raise InvalidRequestError(
            'a prompt is a string, a list of ids, {"prompt": text} or {"prompt_token_ids": ids}, '
            f"got {reprlib.repr(prompt)}",
            "prompt",
        )

    def _tokenize(
        self, text: str, special: bool, keep: int | None, keep_start: bool, param: str
    ) -> list[int]:
        limit = self._model.max_model_len
        needed = min(keep or limit, limit)
        size = max(_MAX_CHARS_AT_ONCE, 8 * needed)
        if needed == keep:
            return encode_enough(
                self._tokenizer, text, special, needed, size, from_end=not keep_start
            )[0]
        if len(text) > size:
            self._refuse_excess(text, limit, param)
        return self._tokenizer.encode(text, special)

    def _refuse_excess(self, text: str, limit: int, param: str) -> None:
        """Count tokens piece by piece, until they are too many.

        Text of few tokens, such as a run of spaces, has to be read far, but its pieces repeat.
        """
        count = functools.cache(lambda piece: len(self._tokenizer.encode(piece, False)))
        total = 0
        for start in range(0, len(text), _MAX_CHARS_AT_ONCE):
            end = min(start + _MAX_CHARS_AT_ONCE, len(text))
            total += max(count(text[start:end]) - _CUT_MARGIN, 0)
            if total > limit:
                raise ContextLengthError.of(
                    limit,
                    f"the prompt has over {total} tokens in just {end} of its {len(text)} "
                    "characters",
                    param,
                )


def encode_enough(
    tokenizer: Tokenizer,
    text: str,
    special: bool,
    needed: int,
    size: int,
    *,
    from_end: bool = False,
) -> tuple[list[int], int]:
    """The ids of all the text, or of a part with well over `needed`; and that part's length.

    Parts start at `size` characters, and double until one has enough tokens.
    """
    while size < len(text):
        token_ids = tokenizer.encode(text[-size:] if from_end else text[:size], special)
        if len(token_ids) > needed + _CUT_MARGIN:
            return token_ids, size
        size *= 2
    return tokenizer.encode(text, special), len(text)


def _optional_text(value: object, param: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise InvalidRequestError(f"{param} must be a string, got {reprlib.repr(value)}", param)
    check_unicode(value, param)
    return value
