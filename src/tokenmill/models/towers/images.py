"""What the frontend asks of a family in order to put an image into a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tokenmill.messages.media import Media

if TYPE_CHECKING:
    from PIL.Image import Image


class ProcessedImage(NamedTuple):
    text: str
    """Replaces the image's marker before the prompt is tokenized."""
    pieces: Sequence[Media]
    """In order. For each, `text` has a run of `num_tokens` placeholder tokens."""


class ImageProcessor(Protocol):
    """Safe to use from several threads."""

    @property
    def marker(self) -> str:
        """What the chat template writes for a content part of type `image`, and what stands for
        an image in a plain prompt."""

    @property
    def placeholder_id(self) -> int:
        """The token whose embedding a row of the tower's output replaces."""

    def process(self, image: "Image", digest: bytes) -> ProcessedImage:
        """`image` is upright and in mode RGB, and `digest` a cryptographic hash of its content.

        Raises `InvalidRequestError` for an image that the model cannot take.
        """


@dataclass(frozen=True)
class SaltedProcessor:
    """For a tower whose weights the model's digest leaves out. With its own digest as the salt,
    what it gives is never stored under the keys of another tower's."""

    inner: ImageProcessor
    salt: bytes

    @property
    def marker(self) -> str:
        return self.inner.marker

    @property
    def placeholder_id(self) -> int:
        return self.inner.placeholder_id

    def process(self, image: "Image", digest: bytes) -> ProcessedImage:
        return self.inner.process(image, self.salt + digest)
