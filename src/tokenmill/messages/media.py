"""Images and recordings, as the frontend hands them to the engine."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, NewType

import numpy as np
from numpy.typing import NDArray

MediaDigest = NewType("MediaDigest", bytes)
"""A cryptographic hash of at least 16 bytes. Media with one digest have the same embeddings."""

_NO_DATA = np.zeros(0, np.uint8)


@dataclass(frozen=True)
class Media:
    """What a model's tower encodes in one pass: an image, a tile of one, or a stretch of sound."""

    digest: MediaDigest
    num_patches: int
    """The rows that the tower computes."""
    num_tokens: int
    """The rows that it gives. Each takes a position of the prompt."""
    grid: tuple[int, int] = (0, 0)
    """The rows and columns in which an image's tokens lie."""
    data: NDArray[np.uint8 | np.float32] = field(
        default_factory=lambda: _NO_DATA, compare=False, repr=False
    )
    """Such as resized pixels. Only the tower knows its layout."""

    def without_data(self) -> "Media":
        return replace(self, data=_NO_DATA)


class PlacedMedia(NamedTuple):
    """The positions `start <= p < end` of a prompt, whose tokens only hold the place."""

    start: int
    media: Media

    @property
    def end(self) -> int:
        return self.start + self.media.num_tokens
