"""Puts processed images into a prompt, finds their places among its ids, and cuts around them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.errors import ContextLengthError, InvalidRequestError
from tokenmill.frontend.chat.image_marks import MARK
from tokenmill.frontend.text.special_tokens import NO_SPECIAL_TOKENS, SpecialTokens
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.messages.media import PlacedMedia
from tokenmill.models.towers.images import ImageProcessor, ProcessedImage

Images = Sequence[ProcessedImage]


class PlacedImage(NamedTuple):
    image: ProcessedImage
    pieces: list[PlacedMedia]


class ImagePlacer:
    def __init__(self, tokenizer: Tokenizer, processor: ImageProcessor) -> None:
        self._tokenizer = tokenizer
        self._marker, self._placeholder_id = processor.marker, processor.placeholder_id

    def fill_text(self, text: str, images: Images, *, is_chat: bool) -> tuple[str, Images]:
        """A chat has marks, and other text markers. The images return in the text's order."""
        if not is_chat:
            first, *rest = text.split(self._marker)
            self._check_markers(len(rest), images)
            pairs = zip(images, rest, strict=True)
            return first + "".join(image.text + each for image, each in pairs), images
        order = [int(number) for number in MARK.findall(text)]
        if sorted(order) != list(range(len(images))):
            raise InvalidRequestError(
                f"the chat template shows {len(order)} images in place of {len(images)}", "messages"
            )
        return MARK.sub(lambda m: images[int(m[1])].text, text), [images[i] for i in order]

    def with_markers(self, text: str) -> str:
        return MARK.sub(lambda _: self._marker, text)

    def fill_ids(self, ids: list[int], images: Images) -> list[int]:
        """Ids that have all their placeholders already, as an output's do, return as they are."""
        if ids.count(self._placeholder_id) == _num_tokens(images) > len(images):
            return ids
        if self._tokenizer.is_skipped:  # No marker can be filled, so `place` says what is missing.
            return ids
        marker = self._encode(self._marker)
        starts = [
            at
            for at, id_ in enumerate(ids)
            if id_ == marker[0] and ids[at : at + len(marker)] == marker
        ]
        self._check_markers(len(starts), images)
        filled = ids[: starts[0]]
        for image, start, end in zip(images, starts, [*starts[1:], len(ids)], strict=True):
            text, rest = image.text, ids[start + len(marker) : end]
            # Gemma's text for an image has line breaks at its ends, which join those beside it.
            if text.startswith("\n") and filled and self._is_line_breaks(filled[-1]):
                text = self._tokenizer.token_text(filled.pop()) + text
            if text.endswith("\n") and rest and self._is_line_breaks(rest[0]):
                text += self._tokenizer.token_text(rest.pop(0))
            filled += self._encode(text) + rest
        return filled

    def place(self, ids: list[int], images: Images, param: str) -> list[PlacedImage]:
        positions = np.flatnonzero(np.array(ids) == self._placeholder_id)
        placed, used = [], 0
        if len(positions) != _num_tokens(images):
            raise InvalidRequestError(
                f"the prompt has {len(positions)} placeholder tokens (id {self._placeholder_id}), "
                f"but its images take {_num_tokens(images)}",
                param,
            )
        for image in images:
            placed.append(PlacedImage(image, []))
            for piece in image.pieces:
                run = PlacedMedia(int(positions[used]), piece)
                used += piece.num_tokens
                if positions[used - 1] != run.end - 1:
                    raise InvalidRequestError(
                        f"the placeholder tokens from position {run.start} on must be a run of "
                        f"{piece.num_tokens}",
                        param,
                    )
                placed[-1].pieces.append(run)
        return placed

    def cut(
        self,
        ids: list[int],
        placed: Sequence[PlacedImage],
        count: int,
        added: SpecialTokens,
        *,
        keep_start: bool,
    ) -> tuple[list[int], list[PlacedMedia]]:
        """As `added.cut`, but an image that the cut would pass through goes whole."""
        pieces = [piece for image in placed for piece in image.pieces]
        if (excess := len(ids) - count) <= 0:
            return ids, pieces
        added = added if count >= added.size else NO_SPECIAL_TOKENS
        start = len(ids) - len(added.after) - excess if keep_start else len(added.before)
        end = start + excess
        for first, last in map(self._extent, placed):
            if keep_start and first < start < last:
                start = max(first, len(added.before))
            elif not keep_start and first < end < last:
                end = min(last, len(ids) - len(added.after))
        moved = [PlacedMedia(at - (end - start), media) for at, media in pieces if at >= end]
        return ids[:start] + ids[end:], [piece for piece in pieces if piece.end <= start] + moved

    def _extent(self, placed: PlacedImage) -> tuple[int, int]:
        """Its positions, with those of the tokens that frame it."""
        own = [] if self._tokenizer.is_skipped else self._encode(placed.image.text)
        own = own or [self._placeholder_id]
        lead, trail = own.index(self._placeholder_id), own[::-1].index(self._placeholder_id)
        return placed.pieces[0].start - lead, placed.pieces[-1].end + trail

    def _check_markers(self, count: int, images: Images) -> None:
        if count != len(images):
            raise InvalidRequestError(
                f"the prompt must have {self._marker} once for each of its {len(images)} images, "
                f"but has it {count} times",
                "prompt",
            )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _is_line_breaks(self, token_id: int) -> bool:
        return set(self._tokenizer.token_text(token_id)) == {"\n"}


def check_has_data(media: Sequence[PlacedMedia], limit: int, param: str) -> None:
    """The loader drops the data of images that it expects to be cut off. A template that puts
    messages in another order can prove it wrong."""
    if not all(placed.media.data.size for placed in media):
        raise ContextLengthError.of(limit, "the prompt's images take more than that", param)


def _num_tokens(images: Images) -> int:
    return sum(piece.num_tokens for image in images for piece in image.pieces)
