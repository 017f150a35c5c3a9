"""What the image processors of all families share: their settings, resizing and patches."""

import functools
import hashlib
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import Floats
from tokenmill.backends.ops import Projection
from tokenmill.checkpoints import views
from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.modules import read_settings
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.messages.media import MediaDigest
from tokenmill.models.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_COMMON_KEYS = (
    "resample",
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "image_mean",
    "image_std",
)
_KEYS_OF_FAMILIES = re.compile(
    r"m(in|ax)_(pixels|dynamic_patch)|max_soft_tokens|num_crops|dynamic_hd|do_image_splitting"
    r"|do_pan_and_scan|pan_and_scan_\w+"
)
"""A processor that lacks one of these ignores it in vLLM too, so scripts give them to any model."""
_NUM_FILTERS = 6

_warn_once = functools.lru_cache(16)(logging.getLogger(__name__).warning)


def processor_settings(
    checkpoint: Checkpoint, defaults: JsonObject, adjustable: Collection[str]
) -> Settings:
    """The files of Transformers' processor or an mmproj file, and over them `mm_processor_kwargs`.

    Those may set the keys of `Pixels`, and the `adjustable` ones.
    """
    whole = Settings(checkpoint.name, read_settings(checkpoint, "processor_config.json"))
    own = whole.section("image_processor").values or read_settings(
        checkpoint, "preprocessor_config.json"
    )
    of_mmproj = checkpoint.projector.processor_settings if checkpoint.projector else {}
    values, known = {**defaults, **whole.values, **own, **of_mmproj}, [*adjustable, *_COMMON_KEYS]
    for key, value in checkpoint.media.processor_kwargs.items():
        complaint = (
            f"mm_processor_kwargs has {key!r}, but the image processor of {checkpoint.name} "
            f"takes only {', '.join(known)}"
        )
        if key in known:
            values[key] = value
        elif _KEYS_OF_FAMILIES.fullmatch(key):
            _warn_once("%s; it has no effect", complaint)
        elif value != values.get(key):
            raise ConfigError(complaint)
    return Settings(checkpoint.name, values, "the image processor's settings")


def token_text(checkpoint: Checkpoint, token_id: int) -> str:
    """Without a tokenizer, prompts are ids, and the text is not needed."""
    tokenizer = checkpoint.text.tokenizer
    text = tokenizer.id_to_token(token_id)
    if text is None and tokenizer.get_vocab_size() and not checkpoint.invent:
        raise CheckpointError(
            f"{checkpoint.name}: its config marks images with the token {token_id}, which its "
            "tokenizer lacks. With language_model_only=True it runs without images."
        )
    return text or ""


def digest_of(image_digest: bytes, processor: object, piece: int = 0) -> MediaDigest:
    """`processor` shows all its settings in its `repr`, since stored KV entries depend on them."""
    data = image_digest + f"{piece} {processor!r}".encode()
    return MediaDigest(hashlib.blake2b(data, digest_size=32).digest())


@dataclass(frozen=True)
class Pixels:
    """How an image is resized, and how its bytes become the numbers that a tower takes."""

    resample: int
    """One of Pillow's filters."""
    factor: float
    mean: Sequence[float]
    deviation: Sequence[float]

    @classmethod
    def read(cls, settings: Settings) -> "Pixels":
        def channels(key: str, neutral: float) -> list[float]:
            if not settings.flag("do_normalize", True):
                return [neutral] * 3
            given = settings.get(key)
            values = given if isinstance(given, list) else [given] * 3
            if len(values) != 3:
                raise settings.refuse(key, "a number for each of red, green and blue")
            read = Settings.number if neutral else lambda each, key: each.scalar(key, float)
            return [read(settings.with_values({key: value}), key) for value in values]

        settings.require("do_resize", True)
        if (resample := settings.count("resample", least=0)) >= _NUM_FILTERS:
            raise settings.refuse("resample", f"a filter of Pillow's, from 0 to {_NUM_FILTERS - 1}")
        rescales = settings.flag("do_rescale", True)
        factor = settings.number("rescale_factor", 1 / 255) if rescales else 1.0
        return cls(resample, factor, channels("image_mean", 0), channels("image_std", 1))

    def resized(self, image: "Image", height: int, width: int) -> "Image":
        return image.resize((width, height), self.resample)

    def patches(self, pixels: NDArray[np.uint8 | np.float32], size: int, merge: int) -> Floats:
        """From [height, width, 3] to a row for each patch, in the order of `patch_places`.

        A row is [3, size, size], as a convolution's weights are.
        """
        shades = (np.arange(256) * self.factor).astype(np.float32)
        mean, deviation = (np.array(x, np.float32)[:, None] for x in (self.mean, self.deviation))
        height, width, _ = pixels.shape
        cut = pixels.reshape(height // size // merge, merge, size, -1, merge, size, 3)
        codes = cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, size * size).astype(np.uint8)
        table = (shades - mean) / deviation
        rows = np.stack([table[channel].take(codes[:, channel]) for channel in range(3)], axis=1)
        return rows.reshape(height * width // size**2, -1)


def patch_places(rows: int, columns: int, merge: int) -> NDArray[np.int32]:
    """[2, patches], the row and the column of each. Squares of `merge` by `merge` patches go in
    reading order, and so do the patches within each."""
    grid = np.indices((rows, columns), np.int32).reshape(2, rows // merge, merge, -1, merge)
    return grid.transpose(0, 1, 3, 2, 4).reshape(2, -1)


def patch_projection(parent: Weights, module: str, width: int, size: int, bias: bool) -> Projection:
    """A convolution whose stride is its size is a matmul over `Pixels.patches`."""
    weight = parent.tensor(f"{module}.weight", width, 3, size, size)
    return Projection(
        views.reshaped(weight, width, 3 * size * size), parent.bias(module, width, bias)
    )
