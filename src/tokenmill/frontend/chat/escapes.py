"""Keeps users' text from opening or closing a turn.

Where such text spells a turn token, `ESCAPE` goes after the token's first character. The template
passes it on, and the tokenizer finds no token there. Its normalizer then removes `ESCAPE`, so the
spelling is encoded as ordinary text, together with the text around it.
"""

import functools
import re
import secrets
from collections.abc import Collection, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from tokenmill.config.json import JsonObject
from tokenmill.frontend.chat.conversation import content_text
from tokenmill.frontend.types.reasoning import control_tokens

ESCAPE = secrets.token_hex(8)
"""Random, so that no text holds it; letters and digits, so that no filter of a template alters it.
No id depends on its value."""

PART_BREAK = f"BREAK{secrets.token_hex(8)}"
"""Stands between two text parts of a message, for a model that takes images. Its template may trim
them and write nothing in between, so a token can be spelt across one."""
_BREAKS = rf"(?:\s*+{PART_BREAK}\s*+)*+"

_ESCAPED_ROLES = ("user", "tool", "function", "ipython")
"""The last two are a tool's role in OpenAI's older API and in Llama 3."""


def with_escapes(messages: Sequence[JsonObject], tokens: Collection[str]) -> list[JsonObject]:
    """Escape these tokens in the content of user and tool messages."""
    result = list(messages)
    for index, message in enumerate(messages):
        if message.get("role") in _ESCAPED_ROLES and message.get("content") is not None:
            text = content_text(message["content"], f"messages[{index}].content")
            result[index] = {**message, "content": escaped(text, tokens)}
    return result


def escaped(text: str, tokens: Collection[str]) -> str:
    gap = _BREAKS if PART_BREAK in text else ""
    return re.sub(_first_character_of(frozenset(tokens), gap), rf"\g<0>{ESCAPE}", text)


def without_escapes(text: str) -> str:
    return text.replace(ESCAPE, "")


def unescaping(tokenizer: Tokenizer) -> Tokenizer:
    """A tokenizer with the same ids, for text with escapes. It shares the vocabulary's memory."""
    model, controls = tokenizer.model, control_tokens(tokenizer)
    normalizer, pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    copy = Tokenizer(model)
    removal = normalizers.Replace(ESCAPE, "")
    copy.normalizer = removal if normalizer is None else normalizers.Sequence([removal, normalizer])
    # A Unigram model, for one, would find the token again among its own pieces.
    pieces = [t for t, i in controls.items() if i in (found.id for found in model.tokenize(t))]
    split = pre_tokenizers.Split(Regex(_first_character_of(frozenset(pieces))), "isolated")
    copy.pre_tokenizer = (
        split if pre_tokenizer is None else pre_tokenizers.Sequence([pre_tokenizer, split])
    )
    copy.post_processor = tokenizer.post_processor
    added = [token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    copy.add_tokens(
        [
            _found_before_normalizing(token) if token.content in controls else token
            for token in added
        ]
    )
    return copy


def _found_before_normalizing(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=False,
        special=token.special,
    )


@functools.lru_cache(64)
def _first_character_of(tokens: frozenset[str], gap: str = "") -> str:
    """A pattern for the first character of each occurrence, even of those that overlap.

    The pattern `gap` may come before each later character.
    """
    patterns = (
        f"{re.escape(token[0])}(?={''.join(gap + re.escape(each) for each in token[1:])})"
        for token in sorted(tokens)
    )
    return "|".join(patterns) or "(?!)"
