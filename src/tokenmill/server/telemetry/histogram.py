"""A histogram that takes a whole step's values at once."""

import bisect
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class BatchHistogram(Collector):
    """The samples of the library's `Histogram`, whose `observe` is too slow for every token.

    One thread may observe while others collect.
    """

    def __init__(
        self, texts: Mapping[str, str], labels: Mapping[str, str], buckets: Sequence[float]
    ) -> None:
        """It appears under each name in `texts`, with that text as its help."""
        self._texts, self._labels = texts, dict(labels)
        self._bounds = [*map(float, buckets), float("inf")]
        self._totals = [0] * len(self._bounds), 0.0
        """The count up to each bound, and the sum. They are replaced together."""
        self._created = time.time()

    def observe(self, values: Sequence[float]) -> None:
        counts, total = self._totals
        added = map(bisect.bisect_right, itertools.repeat(sorted(values)), self._bounds)
        self._totals = list(map(int.__add__, counts, added)), total + sum(values)

    def collect(self) -> Iterator[Metric]:
        counts, total = self._totals
        buckets = list(zip(map(floatToGoString, self._bounds), counts, strict=True))
        for name, text in self._texts.items():
            family = HistogramMetricFamily(name, text, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), buckets, total)
            family.add_sample(f"{name}_created", self._labels, self._created)
            yield family
