import random
import re

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from tokenmill.server.telemetry.histogram import BatchHistogram


def test_its_page_is_that_of_the_librarys_histogram():
    texts, labels, buckets = {"a:gap": "One.", "a:old": "Two."}, {"model": "m"}, (0.25, 0.5, 2, 10)
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    ours.register(batched := BatchHistogram(texts, labels, buckets))
    singles = [
        Histogram(name, text, labels, registry=theirs, buckets=buckets).labels(**labels)
        for name, text in texts.items()
    ]
    generator = random.Random(0)
    for size in (0, 1, 300, 7):
        values = [generator.randrange(48) / 4 for _ in range(size)]  # Some lie on a bound.
        batched.observe(values)
        for histogram in singles:
            for value in values:
                histogram.observe(value)

    def page(registry):
        return re.sub(r"(_created\{.*\}) .*", r"\1", generate_latest(registry).decode())

    assert page(ours) == page(theirs)
    assert 'a:old_count{model="m"} 308.0' in page(ours)
