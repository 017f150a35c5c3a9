"""Which images are encoded in which step, and which of their embeddings the workers keep."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from tokenmill.config.sections import MediaRules
from tokenmill.messages.media import Media, MediaDigest, PlacedMedia, overlapping


class Fit(NamedTuple):
    """How far a span gets, and what that takes."""

    end: int
    used: list[Media]
    work: float


class EncoderCache:
    """The scheduler's record of what the first stage's workers hold, least recently used first.

    Nothing is encoded for positions that the prefix cache supplies.
    """

    def __init__(self, rules: MediaRules, totals: Counter[str]) -> None:
        self._rules, self._totals = rules, totals
        self._sizes: OrderedDict[MediaDigest, int] = OrderedDict()
        self._num_tokens = 0
        self._used: set[MediaDigest] = set()
        self._encodes: list[Media] = []

    def fit(self, media: Iterable[PlacedMedia], span: range, furthest: int, work: float) -> Fit:
        """The span ends before the first image that the step has no room for.

        An image cannot be encoded in parts, so a step's first may exceed `work`. If an image's
        tokens see each other, the span goes on to its end, provided that is within `furthest`.
        """
        end, spent = span.stop, 0.0
        used: list[Media] = []
        for placed in overlapping(media, span.start, span.stop):
            is_new = placed.media.digest not in self._sizes and placed.media not in used
            cost = placed.media.num_patches * self._rules.patch_cost * is_new
            is_late = is_new and bool(self._encodes or spent) and spent + cost > work
            if is_late or (self._rules.whole_tokens and placed.end > furthest):
                return Fit(max(span.start, placed.start), used, spent)
            if self._rules.whole_tokens:
                end = max(end, placed.end)
            used.append(placed.media)
            spent += cost
        return Fit(end, used, spent)

    def use(self, used: Iterable[Media]) -> None:
        for media in used:
            if media.digest not in self._sizes:
                self._encodes.append(media)
                self._sizes[media.digest] = media.num_tokens
                self._num_tokens += media.num_tokens
                self._totals["encoded"] += 1
            self._sizes.move_to_end(media.digest)
            self._used.add(media.digest)

    def end_plan(
        self, begun: Iterable[PlacedMedia]
    ) -> tuple[tuple[MediaDigest, ...], tuple[Media, ...]]:
        """What the workers drop, and what they encode. Prompts are partway through `begun`.

        Those and what the plan uses stay, even beyond the capacity.
        """
        evictions = []
        if self._num_tokens > self._rules.cache_tokens:
            kept = self._used.union(placed.media.digest for placed in begun)
            for digest in [digest for digest in self._sizes if digest not in kept]:
                if self._num_tokens <= self._rules.cache_tokens:
                    break
                self._num_tokens -= self._sizes.pop(digest)
                evictions.append(digest)
        encodes, self._encodes, self._used = self._encodes, [], set()
        return tuple(evictions), tuple(encodes)

    def forget_all(self) -> None:
        self._sizes.clear()
        self._num_tokens = 0
