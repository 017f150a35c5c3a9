"""Images and recordings, as the frontend hands them to the engine."""

from collections.abc import Iterable, Iterator, Sequence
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

    @property
    def mrope_lag(self) -> int:
        """How far it makes M-RoPE's positions fall behind the cache's, for all that follows."""
        return self.num_tokens - max(self.grid)

    def without_data(self) -> "Media":
        return replace(self, data=_NO_DATA)


class PlacedMedia(NamedTuple):
    """The positions `start <= p < end` of a prompt, whose tokens only hold the place."""

    start: int
    media: Media

    @property
    def end(self) -> int:
        return self.start + self.media.num_tokens


def overlapping(media: Iterable[PlacedMedia], start: int, end: int) -> Iterator[PlacedMedia]:
    """Those that have any of the positions `start <= p < end`."""
    return (placed for placed in media if placed.start < end and start < placed.end)


def cache_keys(prompt: Sequence[int], media: Iterable[PlacedMedia]) -> list[int]:
    """What tells a prompt's positions from another's: token ids, except where media lie.

    All images have the same placeholder tokens. So each of their positions has a key that holds 128
    bits of the digest, and that is larger than any token id.
    """
    keys = list(prompt)
    for placed in media:
        first = int.from_bytes(b"\1" + placed.media.digest[:16], "big") << 32
        keys[placed.start : placed.end] = range(first, first + placed.media.num_tokens)
    return keys
