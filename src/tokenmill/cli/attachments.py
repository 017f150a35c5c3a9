"""The text that `chat --attach` adds to a message."""

import sys

from tokenmill.errors import ConfigError
from tokenmill.files import decode_text, not_text, option_path

_MOST_BYTES = 2**26
"""More than any context holds, so that an endless pipe is refused before memory runs out."""


def read_attachment(name: str) -> str:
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
    if complaint := not_text(data):
        raise ConfigError(f"--attach: {name} {complaint}")
    try:
        text = decode_text(data).strip("\n")
    except UnicodeDecodeError:
        raise ConfigError(f"--attach: {name} is not Unicode text; save it as UTF-8") from None
    if not text.strip():
        raise ConfigError(f"--attach: {name} is empty")
    return text
