"""Gemma 4's image processor, which keeps an image's proportions within a budget of tokens."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.checkpoints.settings import Settings
from tokenmill.config.json import JsonObject
from tokenmill.messages.media import Media
from tokenmill.models.towers.images import ProcessedImage
from tokenmill.models.towers.pixels import Pixels, digest_of, processor_settings, token_text

if TYPE_CHECKING:
    from PIL.Image import Image

_TOKENS = {"boi_token_id": 255_999, "image_token_id": 258_880, "eoi_token_id": 258_882}
_DEFAULTS: JsonObject = {"resample": 3, "do_normalize": False, "image_mean": 0, "image_std": 1}
_BUDGETS = (280, 70, 140, 560, 1120)
"""Those that the models were trained with. The first is the default."""


@dataclass(frozen=True)
class Gemma4Images:
    marker: str
    placeholder_id: int
    start: str
    end: str
    pixels: Pixels
    max_tokens: int
    patch_size: int
    merge: int
    """So many patches along each side become one token."""

    @classmethod
    def read(cls, checkpoint: Checkpoint, config: Settings, *, has_encoder: bool) -> "Gemma4Images":
        """Without an encoder, all the pixels of a token are one patch."""
        vision = config.section("vision_config")
        size, merge = vision.count("patch_size", 16), vision.count("pooling_kernel_size", 3)
        settings = processor_settings(checkpoint, _DEFAULTS, ["max_soft_tokens"])
        settings.require("patch_size", size)
        settings.require("pooling_kernel_size", merge)
        settings.require("max_soft_tokens", *_BUDGETS)
        ids = [config.count(key, default, least=0) for key, default in _TOKENS.items()]
        start, marker, end = (token_text(checkpoint, token) for token in ids)
        budget = settings.count("max_soft_tokens", _BUDGETS[0])
        patches = (size, merge) if has_encoder else (size * merge, 1)
        return cls(marker, ids[1], start, end, Pixels.read(settings), budget, *patches)

    def process(self, image: "Image", digest: bytes) -> ProcessedImage:
        unit, grid = self.patch_size * self.merge, self._grid(image.height, image.width)
        data = np.asarray(self.pixels.resized(image, grid[0] * unit, grid[1] * unit))
        count = math.prod(grid)
        media = Media(digest_of(digest, self), count * self.merge**2, count, grid, data)
        return ProcessedImage(self.start + self.marker * count + self.end, [media])

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns of tokens. A small image grows. The rounding is that of training."""
        unit, most = self.patch_size * self.merge, self.max_tokens
        factor = math.sqrt(most * unit**2 / (height * width))
        rows, columns = (math.floor(factor * edge / unit) for edge in (height, width))
        if not rows:
            return 1, min(width // height, most)
        return (rows, columns) if columns else (min(height // width, most), 1)
