"""A model's tokenizer and chat template, with the most used methods of Transformers' tokenizers."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Generic, Literal, TypeVar, overload

import tokenizers

from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.cancellation import check_cancelled
from tokenmill.frontend.chat.escapes import ESCAPE, unescaping
from tokenmill.frontend.chat.image_marks import ImageTokens, with_image_marks
from tokenmill.frontend.chat.traits import find_template
from tokenmill.frontend.text.detokenizer import Detokenizer, TokenBytes, TokenTexts
from tokenmill.frontend.text.windows import encode_in_windows
from tokenmill.frontend.types.prompts import ChatMessage, ChatPrompt, check_unicode

# The batch call releases the GIL but goes through a thread pool, which only long text repays.
_LONG_TEXT = 1024
_MAX_CHARS_PER_CALL = 2**18

_Ids = TypeVar("_Ids")


class Encoded(dict[str, _Ids], Generic[_Ids]):
    """The result of calling a tokenizer. `input_ids` is a key and an attribute."""

    @property
    def input_ids(self) -> _Ids:
        return self["input_ids"]


class Tokenizer:
    """What `get_tokenizer` returns. Public, and safe to use from several threads."""

    def __init__(self, assets: TextAssets, max_window: int = 2**20) -> None:
        self.backend_tokenizer = assets.tokenizer
        self.special_tokens_map = assets.special_tokens
        self.bytes_by_id = TokenBytes(assets.tokenizer)
        self.texts_by_id = TokenTexts(self.bytes_by_id)
        self._templates = assets.chat_templates
        self._max_window = max_window
        self.is_skipped = not assets.tokenizer.get_vocab_size(with_added_tokens=False)
        """Under `skip_tokenizer_init` it has no tokens, and refuses all text."""
        self.image_tokens: ImageTokens | None = None
        """Set at start-up for a model that takes images. Not public."""

    def require(self, param: str) -> None:
        """For a request field that cannot do without a tokenizer."""
        if self.is_skipped:
            raise InvalidRequestError(
                f"{param} needs the tokenizer, which skip_tokenizer_init left out; send token ids, "
                "and nothing that concerns text",
                param,
            )

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    @overload
    def __call__(self, text: str, *, add_special_tokens: bool = True) -> Encoded[list[int]]: ...
    @overload
    def __call__(
        self, text: list[str], *, add_special_tokens: bool = True
    ) -> Encoded[list[list[int]]]: ...
    def __call__(
        self, text: str | list[str], *, add_special_tokens: bool = True
    ) -> Encoded[list[int]] | Encoded[list[list[int]]]:
        if isinstance(text, str):
            return Encoded({"input_ids": self.encode(text, add_special_tokens)})
        return Encoded({"input_ids": self.encode_batch(text, add_special_tokens)})

    @property
    def vocab_size(self) -> int:
        """Without added tokens, which `len` counts."""
        return self.backend_tokenizer.get_vocab_size(with_added_tokens=False)

    @property
    def bos_token(self) -> str | None:
        return self.special_tokens_map.get("bos_token")

    @property
    def eos_token(self) -> str | None:
        return self.special_tokens_map.get("eos_token")

    @property
    def pad_token(self) -> str | None:
        return self.special_tokens_map.get("pad_token")

    @property
    def bos_token_id(self) -> int | None:
        return self.convert_tokens_to_ids(self.bos_token) if self.bos_token else None

    @property
    def eos_token_id(self) -> int | None:
        return self.convert_tokens_to_ids(self.eos_token) if self.eos_token else None

    @property
    def pad_token_id(self) -> int | None:
        return self.convert_tokens_to_ids(self.pad_token) if self.pad_token else None

    @property
    def all_special_ids(self) -> list[int]:
        return sorted(self.bytes_by_id.special_ids)

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int | None: ...
    @overload
    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int | None]: ...
    def convert_tokens_to_ids(self, tokens: str | list[str]) -> int | list[int | None] | None:
        look_up = self.backend_tokenizer.token_to_id
        return look_up(tokens) if isinstance(tokens, str) else list(map(look_up, tokens))

    @overload
    def convert_ids_to_tokens(self, ids: int) -> str | None: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str | None]: ...
    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str | None] | None:
        look_up = self.backend_tokenizer.id_to_token
        return list(map(look_up, ids)) if isinstance(ids, Iterable) else look_up(ids)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.require("prompt")
        check_unicode(text, "prompt")
        backend = self._unescaping if ESCAPE in text else self.backend_tokenizer
        if len(text) < _LONG_TEXT:
            return backend.encode(text, add_special_tokens=add_special_tokens).ids
        if len(text) > _MAX_CHARS_PER_CALL:
            return encode_in_windows(backend, text, add_special_tokens, self._max_window)
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    @functools.cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        return unescaping(self.backend_tokenizer)

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        check_cancelled()
        size, half = sum(map(len, texts)), len(texts) // 2
        if size < _LONG_TEXT or not half:
            return [self.encode(text, add_special_tokens) for text in texts]
        if size > _MAX_CHARS_PER_CALL:
            first = self.encode_batch(texts[:half], add_special_tokens)
            return first + self.encode_batch(texts[half:], add_special_tokens)
        self.require("prompt")
        for text in texts:
            check_unicode(text, "prompt")
        encode = self.backend_tokenizer.encode_batch_fast
        return [encoding.ids for encoding in encode(texts, add_special_tokens=add_special_tokens)]

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        self.require("tokens")
        ids = list(token_ids) if isinstance(token_ids, Iterable) else [token_ids]
        return self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def token_bytes(self, token_id: int) -> bytes:
        """The exact bytes of a token, which may be part of a character."""
        return self.bytes_by_id[token_id]

    def token_text(self, token_id: int) -> str:
        """One token for display, with its leading space, and U+FFFD for part of a character."""
        return self.texts_by_id[token_id]

    def detokenizer(
        self, prompt: Sequence[int] | None, *, skip_special_tokens: bool, shown: Iterable[int] = ()
    ) -> Detokenizer:
        """For the reply to `prompt`. Special tokens among `shown` are never skipped."""
        skipped = self.bytes_by_id.special_ids if skip_special_tokens else frozenset[int]()
        return Detokenizer(self.bytes_by_id, skipped.difference(shown), prompt)

    @property
    def chat_template(self) -> str | None:
        """The Jinja source for a conversation without tools; None for a base model."""
        return self.find_chat_template()

    def find_chat_template(self, choice: str | None = None, *, tools: bool = False) -> str | None:
        """The source to render with. `choice` is Jinja source, or the name of a template."""
        return find_template(self._templates, choice, tools=tools)

    def render_chat(self, chat: ChatPrompt) -> str:
        """The text already has its special tokens: encode it with `add_special_tokens=False`.

        An image is only its marker here, as in a prompt for `multi_modal_data`.
        """
        if self.image_tokens is None:
            return self.render_marked(chat)
        messages = with_image_marks(chat.messages, lambda part, where: None)
        text = self.render_marked(dataclasses.replace(chat, messages=messages))
        return self.image_tokens.spelt_out(text)

    def render_marked(self, chat: ChatPrompt) -> str:
        """For a chat whose images are marks, which the text then has too. Not public."""
        from tokenmill.frontend.chat.template import render_chat  # Jinja is slow to import.

        self.require("messages")
        source = self.find_chat_template(chat.chat_template, tools=bool(chat.tools))
        if source is None:
            raise InvalidRequestError(
                "this model has no chat template; give one with the chat_template option, "
                "or send a plain prompt",
                "messages",
            )
        return render_chat(source, chat, self.special_tokens_map, self.image_tokens)

    @overload
    def apply_chat_template(
        self, conversation: Sequence[ChatMessage], *, tokenize: Literal[False], **options: object
    ) -> str: ...
    @overload
    def apply_chat_template(
        self,
        conversation: Sequence[ChatMessage],
        *,
        tokenize: Literal[True] = ...,
        **options: object,
    ) -> list[int]: ...
    def apply_chat_template(
        self, conversation: Sequence[ChatMessage], *, tokenize: bool = True, **options: object
    ) -> str | list[int]:
        """As in Transformers: `tools`, `add_generation_prompt` and others reach the template."""
        for name in ("return_tensors", "return_dict", "padding", "truncation", "max_length"):
            if options.get(name):
                raise InvalidRequestError(f"apply_chat_template does not support {name}", name)
        choice = options.pop("chat_template", None)
        chat = ChatPrompt(
            conversation,
            add_generation_prompt=bool(options.pop("add_generation_prompt", False)),
            continue_final_message=bool(options.pop("continue_final_message", False)),
            chat_template=self.find_chat_template(
                str(choice) if choice else None, tools=bool(options.get("tools"))
            ),
            chat_template_kwargs=options,
        )
        text = self.render_chat(chat)
        return self.encode(text, add_special_tokens=False) if tokenize else text
