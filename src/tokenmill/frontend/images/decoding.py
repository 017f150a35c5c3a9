"""From a file as people have it, a Pillow image or an array, to upright RGB pixels."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tokenmill.errors import InvalidRequestError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
"""Pillow has dozens of other readers, which are less tried on files from strangers."""
_LOW_DETAIL = (512, 512)

_loading = threading.Lock()
"""Pillow reads a file at the first use of its pixels, and requests may share a caller's image."""


class UnknownFormatError(InvalidRequestError):
    """The data does not begin like an image that we read."""


def open_image(data: bytes) -> Image.Image:
    """Reads only the header, which has the size."""
    with _refusing_damage():
        return Image.open(io.BytesIO(data), formats=_FORMATS)


def size_of(given: object) -> tuple[int, int]:
    """The width and height of a Pillow image or an array."""
    if isinstance(given, Image.Image):
        return given.size
    height, width = _pixels(given).shape[:2]
    return width, height


def own_copy(given: object) -> Image.Image:
    """Of a caller's Pillow image or array."""
    if not isinstance(given, Image.Image):
        return Image.fromarray(_pixels(given))
    with _loading, _refusing_damage():
        return given.copy()


def upright_rgb(image: Image.Image, *, low_detail: bool = False) -> Image.Image:
    """The first frame as a viewer shows it on a white page. It may change `image`."""
    with _refusing_damage():
        image.load()
        with suppress(Exception):  # Viewers also show a photo whose EXIF data is damaged.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            image = _from_16_bits(image)
        if image.has_transparency_data:
            layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
            image.paste(layer, mask=layer)
        elif image.mode != "RGB":
            image = image.convert("RGB")
    if low_detail:
        image.thumbnail(_LOW_DETAIL)
    return image


def _from_16_bits(image: Image.Image) -> Image.Image:
    """Pillow scales 16-bit colours down by itself, but would clip 16-bit greys."""
    levels = np.asarray(image)
    grey = (levels.clip(0, 2**16 - 1) >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return Image.fromarray(grey)


def _pixels(given: object) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
    """A view of an array or a tensor, with the channels last."""
    if not hasattr(given, "__array__"):
        raise InvalidRequestError(
            "an image is a URL, a Pillow image, an array or the bytes of a file, "
            f"got a {type(given).__name__}"
        )
    try:
        array = np.asarray(given)
    except (TypeError, RuntimeError) as error:  # Such as a tensor on a GPU.
        raise InvalidRequestError(f"the array cannot be read: {error}") from None
    if array.dtype != np.uint8:
        raise InvalidRequestError(
            f"an image's array must be of uint8, got {array.dtype}; embeddings are not supported"
        )
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in channels):
        raise InvalidRequestError(
            "an image's array must have a height, a width, and 1, 3 or 4 channels first or last, "
            f"got the shape {array.shape}"
        )
    return array[..., 0] if array.shape[2:] == (1,) else array


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnknownFormatError(
            "the image is not a JPEG, PNG, WebP, GIF or BMP file, or its header is damaged"
        ) from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(
            "the image has more pixels than max_image_pixels allows"
        ) from None
    except Exception as error:  # Pillow's readers fail on bad data with errors of many types.
        raise InvalidRequestError(f"the image is damaged: {error}") from None
