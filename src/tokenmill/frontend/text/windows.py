"""Tokenizes a long text in overlapping windows, and joins them where they agree.

In one call, the tokenizer takes hundreds of bytes for each character, and cannot be stopped.
"""

import tokenizers

from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.cancellation import check_cancelled

_WINDOW = 2**16
_MARGIN = 2**10
"""A generous bound on how far from a cut the tokens change. Like the window, in characters."""


class _Window:
    def __init__(
        self, backend: tokenizers.Tokenizer, text: str, start: int, size: int, special: bool
    ) -> None:
        check_cancelled()
        self.start, self.end = start, start + size
        (encoding,) = backend.encode_batch([text[start : self.end]], add_special_tokens=special)
        self.ids: list[int] = encoding.ids
        self.positions: list[int] = [start + offset for offset, _ in encoding.offsets]
        """Where each token begins in the text. Those that `special` adds have `start`."""
        self._words = encoding.word_ids
        self._is_bpe = isinstance(backend.model, tokenizers.models.BPE)

    def tokens_from(self, position: int) -> list[int]:
        """The indices of the tokens that begin within a margin from `position` on."""
        stop = position + _MARGIN
        return [index for index, at in enumerate(self.positions) if position <= at < stop]

    def cut_near(self, position: int) -> int | None:
        """The start of a word. Only BPE can also be cut within one, where no merge crosses."""
        indices = self.tokens_from(position)
        words = [i for i in indices if self._words[i] != self._words[i - 1]]
        cuts = words or (indices if self._is_bpe else [])
        return self.positions[cuts[0]] if cuts else None

    def describe(self, indices: list[int]) -> list[tuple[int, int]]:
        return [(self.ids[index], self.positions[index]) for index in indices]


def encode_in_windows(
    backend: tokenizers.Tokenizer, text: str, special: bool, max_window: int
) -> list[int]:
    """The ids that one call would give. A window doubles until the next one agrees with its end."""
    ids: list[int] = []
    window, first = _Window(backend, text, 0, _WINDOW, special), 0
    while window.end < len(text):
        restart = window.cut_near(window.end - 5 * _MARGIN)
        seam = window.cut_near(window.end - 3 * _MARGIN)
        if restart is not None and seam is not None:
            following = _Window(backend, text, restart, _WINDOW, special)
            ours, theirs = window.tokens_from(seam), following.tokens_from(seam)
            if window.describe(ours) == following.describe(theirs):
                ids += window.ids[first : ours[0]]
                window, first = following, theirs[0]
                continue
        size = window.end - window.start
        if size >= max_window:
            raise InvalidRequestError(
                f"the text cannot be cut for the tokenizer in the {size} characters from character "
                f"{window.start} on, and max_tokenizer_window is {max_window}",
                "prompt",
            )
        window = _Window(backend, text, window.start, min(2 * size, max_window), special)
    ids += window.ids[first:]
    return ids
