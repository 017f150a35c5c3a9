"""Qwen's image processor. An image keeps about its own size, and is encoded in one piece."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.errors import InvalidRequestError
from tokenmill.messages.media import Media
from tokenmill.models.towers.images import ProcessedImage
from tokenmill.models.towers.pixels import Pixels, digest_of, processor_settings, token_text

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_ELONGATED = 200
_TOKENS = ("vision_start_token_id", "image_token_id", "vision_end_token_id")


@dataclass(frozen=True)
class SmartResizer:
    tokens: tuple[str, ...]
    """What opens an image, its placeholder, and what closes it."""
    placeholder_id: int
    pixels: Pixels
    patch_size: int
    merge: int
    """So many patches along each side become one token."""
    min_pixels: int
    max_pixels: int

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, config: Settings, defaults: JsonObject, size: int, merge: int
    ) -> "SmartResizer":
        """`config` is the whole model's, and `defaults` are for the processor's files."""
        settings = processor_settings(checkpoint, defaults, ("min_pixels", "max_pixels", "size"))
        settings.require("patch_size", size)
        settings.require("merge_size", merge)
        asked = checkpoint.media.processor_kwargs

        def area(key: str, key_in_size: str) -> int:
            """The older spelling wins, unless only the files have it and `size` is asked for."""
            if settings.get(key) is not None and (key in asked or "size" not in asked):
                return settings.count(key)
            return settings.section("size").count(key_in_size)

        ids = [config.count(key, least=0) for key in _TOKENS]
        texts = tuple(token_text(checkpoint, token) for token in ids)
        areas = area("min_pixels", "shortest_edge"), area("max_pixels", "longest_edge")
        return cls(texts, ids[1], Pixels.read(settings), size, merge, *areas)

    @property
    def marker(self) -> str:
        return "".join(self.tokens)

    @property
    def max_tokens(self) -> int:
        """Rounding the sides of a long image up can take it past either area."""
        least, most = (area / self._unit**2 for area in (self.min_pixels, self.max_pixels))
        grown = least + math.sqrt(least * _MOST_ELONGATED) + math.sqrt(least / _MOST_ELONGATED) + 1
        return math.ceil(max(grown, most, math.sqrt(most * _MOST_ELONGATED)))

    def process(self, image: "Image", digest: bytes) -> ProcessedImage:
        rows, columns = grid = self.grid(image.height, image.width)
        data = np.asarray(self.pixels.resized(image, rows * self._unit, columns * self._unit))
        count, (opening, placeholder, closing) = rows * columns, self.tokens
        media = Media(digest_of(digest, self), count * self.merge**2, count, grid, data)
        return ProcessedImage(opening + placeholder * count + closing, [media])

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """An image's rows and columns of tokens. The rounding is that of the model's training."""
        sides, unit = (height, width), self._unit
        if max(sides) > _MOST_ELONGATED * min(sides):
            raise InvalidRequestError(
                f"an image of {width} by {height} pixels is too narrow for this model: one side "
                f"may be at most {_MOST_ELONGATED} times the other"
            )
        rows, columns = (round(side / unit) for side in sides)
        if rows * columns * unit**2 > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / excess / unit)) for side in sides)
        elif rows * columns * unit**2 < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * lack / unit) for side in sides)
        return rows, columns

    @property
    def _unit(self) -> int:
        """The side of a token's square, in pixels."""
        return self.patch_size * self.merge
