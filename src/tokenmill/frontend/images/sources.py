"""The bytes behind `data:` and `file:` URLs."""

import binascii
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from tokenmill.errors import InvalidRequestError

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_STRETCH = re.compile(rb".{1,65536}[^%]{0,2}", re.DOTALL)
"""It never ends within an escape. Unescaping takes about a hundred bytes of memory for each."""


def scheme_of(url: str) -> str:
    scheme, colon, _ = url[:6].partition(":")
    return scheme.lower() if colon else ""


def read_data_url(url: bytes) -> bytes:
    """Its media type is not read, since clients often give a wrong one."""
    header, _, payload = url.partition(b",")
    data = b"".join(unquote_to_bytes(stretch[0]) for stretch in _STRETCH.finditer(payload))
    if not header.lower().rstrip().endswith(b";base64"):
        return data
    digits = data.translate(_FROM_URL_SAFE, b" \t\r\n=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"the image's data is not valid base64: {error}") from None


def read_file_url(url: str, folder: Path | None, most: int) -> bytes:
    """The first `most` bytes of a file within `folder`, whose own links must be resolved."""
    if folder is None:
        raise InvalidRequestError(
            "reading a file needs allowed_local_media_path (--allowed-local-media-path); "
            "or send the image as a data URL"
        )
    # The same words whether or not the file exists, so that they tell nothing of other folders.
    outside = InvalidRequestError(f"{url!r:.200} is outside allowed_local_media_path")
    try:
        parts = urlsplit(url)
        host = "" if parts.netloc == "localhost" else parts.netloc  # As in `file://photos/a.png`.
        path = Path(os.path.realpath(unquote(host + parts.path, errors="surrogateescape")))
        if not path.is_relative_to(folder):
            raise outside
        # Without O_NONBLOCK, opening a pipe would wait for its writer.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            # A link may have been put on the path since it was resolved.
            if not Path(f"/proc/self/fd/{file.fileno()}").readlink().is_relative_to(folder):
                raise outside
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise InvalidRequestError(f"{url!r:.200} is not a regular file")
            return file.read(most)
    except InvalidRequestError:
        raise
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequestError(f"cannot read {url!r:.200}: {cause}") from None
