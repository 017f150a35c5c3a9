"""Finds stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Callable, Iterable, Iterator


class StopScanner:
    """Passes text on, except for an end that may yet turn out to begin a stop string.

    The stop string that is completed first wins, and the longest among those that end together,
    so the result does not depend on where the pieces are cut.
    """

    __slots__ = ("_initials", "_keep_stop", "_may_cut", "_stops", "held")

    def __init__(
        self,
        stops: Iterable[str],
        *,
        keep_stop: bool,
        may_cut: Callable[[str], bool],
    ) -> None:
        """`may_cut` gets the end of the text that a match would cut off, and can veto the match."""
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in self._stops}
        self._keep_stop = keep_stop
        self._may_cut = may_cut
        self.held = ""
        """The longest end of the text that begins a stop string. Release it when the text ends."""

    def push(self, piece: str, *, armed: bool = True) -> tuple[str, str | None]:
        """Return the text that is now safe to show, and the stop string that ended it, if any.

        A stop string that is completed while not `armed` is ordinary text.
        """
        if not self._stops or (not self.held and self._initials.isdisjoint(piece)):
            return piece, None
        window = self.held + piece
        for end, start, stop in sorted(self._matches(window)) if armed else ():
            cut = end if self._keep_stop else start
            if self._may_cut(window[cut:]):
                self.held = ""
                return window[:cut], stop
        safe = next((at for at in range(len(window)) if self._may_stop(window, at)), len(window))
        self.held = window[safe:]
        return window[:safe], None

    def _matches(self, window: str) -> Iterator[tuple[int, int, str]]:
        """(end, start, stop string) of each match that ends in the new piece."""
        for stop in self._stops:
            start = window.find(stop, max(len(self.held) - len(stop) + 1, 0))
            while start >= 0:
                yield start + len(stop), start, stop
                start = window.find(stop, start + 1)

    def _may_stop(self, window: str, at: int) -> bool:
        """Whether more text could make `window[at:]` a stop string."""
        if window[at] not in self._initials:
            return False
        rest = window[at:]
        following = bisect.bisect_right(self._stops, rest)
        return following < len(self._stops) and self._stops[following].startswith(rest)
