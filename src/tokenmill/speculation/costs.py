"""How long a step takes for a number of tokens, learnt from the steps that ran."""

import bisect
import statistics

_SAMPLES = 5
_REFIT_EVERY = 8
_EXACT_BITS = 4


class StepCosts:
    """A small step is memory-bound and a large one compute-bound, so its cost is convex in tokens.

    The estimate is the lower convex hull of the recent medians. A size that was slow by accident
    lies above the hull and is ignored. One that was fast by accident gets used, and so corrected.
    """

    def __init__(self) -> None:
        self._samples: dict[int, tuple[float, ...]] = {}
        """Recent step times by rounded token count, in seconds scaled to that count."""
        self._hull: list[tuple[int, float]] = []
        """Sizes and their seconds, ascending."""
        self._num_steps = 0

    def record(self, num_tokens: int, seconds: float) -> None:
        spare_bits = max(0, num_tokens.bit_length() - _EXACT_BITS)
        size = num_tokens >> spare_bits << spare_bits
        # The costs outlive an interrupt, so they are never left half updated.
        scaled = seconds * size / num_tokens
        samples = self._samples[size] = (*self._samples.get(size, ()), scaled)[-_SAMPLES:]
        self._num_steps += 1
        if len(samples) < _SAMPLES or self._num_steps % _REFIT_EVERY == 0:
            self._fit()

    def __call__(self, num_tokens: int) -> float:
        """The estimated seconds of a step. 0 before any step has run."""
        hull = self._hull
        if not hull:
            return 0.0
        right = bisect.bisect_left(hull, (num_tokens,))
        size, seconds = left = hull[max(0, right - 1)]
        if right in (0, len(hull)):  # Halfway between flat and proportional, until it is tried.
            return seconds * (1 + num_tokens / size) / 2
        return seconds + (num_tokens - size) * _slope(left, hull[right])

    def is_untried(self, num_tokens: int) -> bool:
        """Whether this is a small size that has never run, whose estimate may be far too high."""
        return num_tokens < 2**_EXACT_BITS and num_tokens not in self._samples

    def _fit(self) -> None:
        hull: list[tuple[int, float]] = []
        for size in sorted(self._samples, reverse=True):
            cost = statistics.median_low(self._samples[size])
            point = size, min(cost, hull[-1][1]) if hull else cost
            while len(hull) > 1 and _slope(point, hull[-1]) >= _slope(hull[-1], hull[-2]):
                hull.pop()
            hull.append(point)
        self._hull = hull[::-1]


def _slope(left: tuple[int, float], right: tuple[int, float]) -> float:
    return (right[1] - left[1]) / (right[0] - left[0])
