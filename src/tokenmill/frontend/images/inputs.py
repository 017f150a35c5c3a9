"""Takes the images out of a prompt of any form, without reading them."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tokenmill.config.images import image_settings
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.chat.image_marks import with_image_marks
from tokenmill.frontend.types.prompts import ChatPrompt

_PROMPT_KEYS = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")
_SOURCE_KEYS = ("image_url", "image_pil", "image", "url", "path")
_DETAILS = (None, "auto", "low", "high", "original")


class ImageInput(NamedTuple):
    source: object
    """A URL, the bytes of a file, a Pillow image or an array; not yet checked."""
    name: str
    """What errors call it, such as `messages[0].content[1]`."""
    low_detail: bool = False


def split_images(
    prompt: object, most: int, excess: str, processor_kwargs: Mapping[str, object] | None = None
) -> tuple[object, list[ImageInput]]:
    """The prompt without its images, and those. A chat has marks in their places.

    More than `most` are refused with the words `excess`. A `uuid` is never read: any client could
    claim another's, so an image is known by its content.
    """
    images: list[ImageInput] = []

    def add(image: ImageInput) -> None:
        if len(images) == most:
            raise InvalidRequestError(f"{image.name}: {excess}", image.name)
        if image.source is None or (isinstance(image.source, str) and not image.source):
            raise InvalidRequestError(
                f"{image.name}: the image is missing; send it each time, as no uuid or file id "
                "can stand for it",
                image.name,
            )
        images.append(image)

    if isinstance(prompt, ChatPrompt):
        messages = with_image_marks(
            prompt.messages, lambda part, at: add(_from_part(part, at)), with_breaks=most > 0
        )
        return replace(prompt, messages=messages) if most else prompt, images
    if not isinstance(prompt, Mapping):
        return prompt, images
    for index, source in enumerate(_listed(prompt.get("multi_modal_data"))):
        add(ImageInput(source, f"multi_modal_data['image'][{index}]"))
    if images:
        check_processor_kwargs(prompt.get("mm_processor_kwargs"), processor_kwargs)
    return {key: value for key, value in prompt.items() if key not in _PROMPT_KEYS}, images


def check_processor_kwargs(given: object, own: Mapping[str, object] | None) -> None:
    """A request may only repeat the engine's, since the tower's buffers are sized by those."""
    if given and not (
        isinstance(given, Mapping) and image_settings(given).items() <= image_settings(own).items()
    ):
        raise InvalidRequestError(
            "mm_processor_kwargs cannot change with a request; give it when loading the model",
            "mm_processor_kwargs",
        )


def _from_part(part: Mapping[str, object], where: str) -> ImageInput:
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    name, detail = str(part.get("label") or where)[:200], part.get("detail")
    if isinstance(source, Mapping):
        detail = source.get("detail", detail)
        source = source.get("url")
    if detail not in _DETAILS:
        raise InvalidRequestError(
            f"{name}: detail must be auto, low, high or original, got {reprlib.repr(detail)}", name
        )
    return ImageInput(source, name, detail == "low")


def _listed(data: object) -> list[object]:
    if data is None:
        return []
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        got = list(data) if isinstance(data, Mapping) else data
        raise InvalidRequestError(
            f"multi_modal_data must have only the key 'image', got {reprlib.repr(got)}",
            "multi_modal_data",
        )
    images = data.get("image", ())
    is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4
    return list(images) if is_batch else [images]
