"""The text of one reply: its tokens, detokenized and cut at the first stop string."""

import functools
from collections.abc import Iterable

from tokenmill.frontend.generate.completeness import CompletenessCheck
from tokenmill.frontend.text.detokenizer import Detokenizer
from tokenmill.frontend.text.stop_strings import StopScanner
from tokenmill.frontend.types.sampling_params import SamplingParams


class ReplyText:
    __slots__ = ("_check", "_detokenizer", "_scanner", "has_stops", "length")

    def __init__(
        self, detokenizer: Detokenizer, params: SamplingParams, check: CompletenessCheck | None
    ) -> None:
        """With a `check`, a stop string counts only if it leaves a complete structure."""
        self._detokenizer = detokenizer
        self._check = check
        self.has_stops = bool(params.stop_strings)
        self.length = 0
        """Characters so far, including any that are held back or cut off."""
        self._scanner = StopScanner(
            params.stop_strings,
            keep_stop=params.include_stop_str_in_output,
            may_cut=functools.partial(_may_cut, detokenizer, check),
        )

    def end(self) -> str:
        """The text that was held back, as it might have begun a stop string."""
        if self._check is not None:
            self._check.rewind()
        return self._scanner.held

    def extend(self, token_ids: Iterable[int]) -> str:
        """`push` for each, if there are no stop strings."""
        text = self._detokenizer.extend(token_ids)
        self.length += len(text)
        return text

    def push(self, token_id: int, *, may_stop: bool) -> tuple[str, str | None]:
        """Return the text that is now safe to show, and the stop string that ended it, if any."""
        if self._check is not None:
            self._check.append(token_id, hidden=token_id in self._detokenizer.hidden)
        piece = self._detokenizer.push(token_id)
        self.length += len(piece)
        return self._scanner.push(piece, armed=may_stop)


def _may_cut(detokenizer: Detokenizer, check: CompletenessCheck | None, end: str) -> bool:
    return check is None or check.is_complete_without(len(end.encode() + detokenizer.pending))
