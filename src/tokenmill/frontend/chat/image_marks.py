"""Carries images through a chat as text.

Each image part becomes a numbered mark in its message's text, so whatever rewrites a conversation
moves images as it moves words. Only the chat template sees parts again. In its output the marks
are put back, and so each image is known wherever the template has placed it. Likewise
`PART_BREAK` keeps text parts apart, since it is the template that decides how to join them.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tokenmill.config.json import Json
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.conversation import Record, is_image_part, part_text, plain
from tokenmill.frontend.chat.escapes import ESCAPE, PART_BREAK, escaped
from tokenmill.frontend.types.prompts import ChatMessage

_PREFIX = f"IMAGE{secrets.token_hex(8)}N"
MARK = re.compile(rf"{_PREFIX}(\d{{1,9}})E")
"""Its group is the image's index among those of the request."""


def mark(index: int) -> str:
    return f"{_PREFIX}{index}E"


def with_image_marks(
    messages: Sequence[ChatMessage],
    on_image: Callable[[Mapping[str, object], str], None],
    *,
    with_breaks: bool = True,
) -> Sequence[ChatMessage]:
    """Calls `on_image` with each image part and its place, in the order of the marks' numbers.

    What is no conversation at all is left for rendering to refuse. Without `with_breaks`, a
    message of only text parts stays as it is.
    """
    if not isinstance(messages, list | tuple):
        return messages
    marked, numbers = list(messages), itertools.count()
    for index, message in enumerate(messages):
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list | tuple):
            continue
        if not ((with_breaks and len(parts) > 1) or any(map(is_image_part, parts))):
            continue
        texts, follows_text = [], False
        for position, part in enumerate(parts):
            where = f"messages[{index}].content[{position}]"
            if is_image_part(part):
                on_image(part, where)
                texts.append(mark(next(numbers)))
            else:
                text = part_text(plain(part, "messages"), where)
                # SmolVLM's template asks whether the first part is a text, even an empty one.
                opens_empty = not (position or text) and is_image_part(parts[1])
                texts.append(PART_BREAK * (follows_text or opens_empty) + text)
            follows_text = not is_image_part(part)
        marked[index] = {**message, "content": "".join(texts)}
    return marked


def as_parts(text: str, *, images: bool) -> list[Record]:
    """Content as a list. With `images`, each mark becomes a part of type `image`."""
    parts: list[Record] = []
    for position, piece in enumerate(MARK.split(text) if images else [text]):
        if position % 2:
            parts.append({"type": "image"})
        elif piece or not text:
            parts += [{"type": "text", "text": each} for each in piece.split(PART_BREAK)]
    return parts


class ImageTokens(NamedTuple):
    """How a model's prompts spell an image."""

    marker: str
    """What its template writes for one."""
    placeholder: str
    """The token that holds a place for the tower's output."""

    def escape_within(self, value: Json) -> None:
        """Change lists and objects in place, so that no string in them spells an image."""
        if isinstance(value, dict):
            items = [(self._escaped(key), self._escaped(item)) for key, item in value.items()]
            value.clear()
            value.update(items)
        elif isinstance(value, list):
            value[:] = map(self._escaped, value)

    def _escaped(self, value: Json) -> Json:
        if isinstance(value, str) and any(each in value for each in (*self, PART_BREAK)):
            return escaped(value, self)
        self.escape_within(value)
        return value

    def with_marks(self, prompt: str, numbers: Sequence[str]) -> str:
        """Turn the markers that a template wrote for these image parts back into their marks."""
        first, *rest = prompt.split(self.marker)
        if len(rest) != len(numbers):
            raise InvalidRequestError(
                f"the chat template shows {len(rest)} images in place of {len(numbers)}", "messages"
            )
        return first + "".join(mark(int(n)) + text for n, text in zip(numbers, rest, strict=True))

    def spelt_out(self, prompt: str) -> str:
        """The prompt as Transformers would render it: with markers, and these tokens unescaped."""
        for token in (self.placeholder, self.marker):
            prompt = prompt.replace(token[0] + ESCAPE + token[1:], token)
        return MARK.sub(lambda _: self.marker, prompt)
