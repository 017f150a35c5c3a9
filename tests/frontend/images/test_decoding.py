"""A file as people have it gives the pixels that a viewer shows."""

import base64
import textwrap
import urllib.parse

import numpy as np
import pytest
from PIL import Image

from tests.support.images import file_of
from tests.support.vision import picture
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.images.decoding import open_image, own_copy, upright_rgb
from tokenmill.frontend.images.sources import read_data_url

PICTURE = picture()
PIXELS = np.asarray(PICTURE)
GREY = np.asarray(PICTURE.convert("L"))


def decoded(data):
    image = upright_rgb(open_image(data))
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def in_colour(grey):
    return np.stack([grey] * 3, axis=-1)


# How a camera stores the scene under each value of the tag, by the EXIF standard.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = file_of(Image.fromarray(STORED[orientation]), kind, exif=exif, quality=100)
    assert np.abs(decoded(data) - PIXELS).mean() < 4
    given = open_image(data)
    assert np.array_equal(upright_rgb(own_copy(given)), decoded(data))
    assert given.size == STORED[orientation].shape[1::-1]


def test_damaged_exif_data_costs_no_photo():
    data = file_of(PICTURE, "PNG", exif=b"Exif\0\0not a TIFF header")
    assert np.array_equal(decoded(data), PIXELS)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_transparent_pixels_lie_on_white(kind):
    alpha = np.broadcast_to(np.linspace(0, 255, 90).astype(np.uint8)[:, None], (60, 90, 1))
    data = file_of(Image.fromarray(np.concatenate([PIXELS, alpha], axis=2)), kind, lossless=True)
    assert np.abs(decoded(data) - (PIXELS * (alpha / 255) + 255 - alpha)).max() <= 1


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_entry(kind):
    image = PICTURE.quantize(16)
    expected = np.array(image.getpalette()).reshape(-1, 3)
    expected[3] = 255
    assert np.array_equal(
        decoded(file_of(image, kind, transparency=3)), expected[np.asarray(image)]
    )


def test_16_bits_are_scaled_and_not_clipped():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    assert np.array_equal(decoded(file_of(deep)), in_colour(GREY))
    keyed = file_of(deep, transparency=int(GREY[0, 0]) * 257)
    assert np.array_equal(decoded(keyed), in_colour(np.where(GREY[0, 0] == GREY, 255, GREY)))


def test_other_modes_and_formats():
    assert np.array_equal(decoded(file_of(Image.fromarray(GREY))), in_colour(GREY))
    assert np.array_equal(decoded(file_of(Image.fromarray(GREY > 99))), in_colour(GREY > 99) * 255)
    assert np.array_equal(decoded(file_of(PICTURE.convert("LA"))), in_colour(GREY))
    assert np.array_equal(decoded(file_of(PICTURE, "BMP")), PIXELS)
    inks = Image.frombytes("CMYK", (90, 60), np.pad(~PIXELS, [(0, 0), (0, 0), (0, 1)]).tobytes())
    assert np.abs(decoded(file_of(inks, "JPEG", quality=100)) - PIXELS).mean() < 2


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_read(kind):
    data = file_of(PICTURE, kind, save_all=True, append_images=[picture(seed=1)], quality=100)
    assert np.abs(decoded(data) - PIXELS).mean() < 8


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_cut_file_is_refused(kind):
    data = file_of(PICTURE, kind)
    for length in (0, 9, 30, len(data) // 2):
        with pytest.raises(InvalidRequestError, match="damaged"):
            decoded(data[:length])


@pytest.mark.parametrize("kind", ["TIFF", "EPS", "PPM", "ICO"])
def test_only_the_stated_formats_are_read(kind):
    with pytest.raises(InvalidRequestError, match="not a JPEG, PNG, WebP, GIF or BMP"):
        open_image(file_of(PICTURE, kind))


def test_arrays():
    for array in (PIXELS, PIXELS.transpose(2, 0, 1)):
        assert np.array_equal(own_copy(array), PIXELS)
    for array in (GREY, GREY[None], GREY[..., None]):
        assert np.array_equal(upright_rgb(own_copy(array)), in_colour(GREY))
    for array, cause in [(PIXELS / 255, "uint8"), (PIXELS[..., :2], "shape"), (5, "got a int")]:
        with pytest.raises(InvalidRequestError, match=cause):
            own_copy(array)


def test_data_urls_as_clients_write_them():
    data = bytes(range(256))
    text = base64.b64encode(data).decode()
    for url in (
        f"data:image/jpg;charset=utf-8;BASE64,{text}",
        f"data:;base64,{text.rstrip('=')}",
        "data:image/png;base64," + "\r\n".join(textwrap.wrap(text, 76)) + "\n",
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        f"data:image/png;base64,{urllib.parse.quote(text, safe='')}",
        f"data:image/png,{urllib.parse.quote(data)}",
    ):
        assert read_data_url(url.encode()) == data
    for shift in range(3):
        assert read_data_url(b"data:," + b"a" * shift + b"%61" * 30_000) == b"a" * (shift + 30_000)
    with pytest.raises(InvalidRequestError, match="not valid base64"):
        read_data_url(f"data:image/png;base64,{text.encode()}".encode())
