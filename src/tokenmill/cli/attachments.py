"""The texts and images that `chat --attach` adds to a message."""

import base64
import contextlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.errors import ConfigError, InvalidRequestError
from tokenmill.files import decode_text, not_text, option_path

_MOST_BYTES = 2**26
"""More than any context holds, so that an endless pipe is refused before memory runs out."""


class AttachedImage(NamedTuple):
    data_url: str


def content_of(attached: Sequence[str | AttachedImage], line: str) -> object:
    """Of a message, in OpenAI's form. Its images come first, where models expect them."""
    text = "\n\n".join([*(each for each in attached if isinstance(each, str)), line])
    images = [
        {"type": "image_url", "image_url": {"url": each.data_url}}
        for each in attached
        if isinstance(each, AttachedImage)
    ]
    return [*images, {"type": "text", "text": text}] if images else text


def read_attachment(name: str) -> str | AttachedImage:
    """`-` is standard input."""
    try:
        if name == "-":
            name, data = "standard input", sys.stdin.buffer.read(_MOST_BYTES + 1)
        else:
            with option_path("--attach", name).open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"--attach: cannot read {name}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise ConfigError(f"--attach: {name} is longer than any model's context")
    if image := _as_image(data, name):
        return image
    if complaint := not_text(data):
        raise ConfigError(f"--attach: {name} {complaint}")
    try:
        text = decode_text(data).strip("\n")
    except UnicodeDecodeError:
        raise ConfigError(
            f"--attach: {name} is not Unicode text or an image; save it as UTF-8, JPEG or PNG"
        ) from None
    if not text.strip():
        raise ConfigError(f"--attach: {name} is empty")
    return text


def _as_image(data: bytes, name: str) -> AttachedImage | None:
    """It is decoded once here, so that damage is reported by the file's name and at once."""
    with contextlib.suppress(UnicodeDecodeError):
        data.decode()
        return None  # Even if it begins like an image, as "BM" does.
    from tokenmill.frontend.images import decoding  # Pillow is slow to import.

    try:
        image = decoding.open_image(data)
        media_type = "image/" + str(image.format).lower().replace("mpo", "jpeg")
        decoding.upright_rgb(image)
    except decoding.UnknownFormatError:
        return None
    except InvalidRequestError as error:
        raise ConfigError(f"--attach: {name}: {error}") from None
    return AttachedImage(f"data:{media_type};base64,{base64.b64encode(data).decode()}")
