"""Compares rates within one run. Contenders take turns, so a busy host slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def take_turns(contenders: Mapping[str, Callable[[], float]], rounds: int, unit: str) -> None:
    """Each contender returns its rate. The first is held against each of the others."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            rates[name].append(measure())
    first, *_ = rates
    for name, measured in rates.items():
        rate = statistics.median(measured)
        line = f"{name:36}{rate:8.1f} {unit} ({min(measured):.1f} to {max(measured):.1f})"
        lead = statistics.median(rates[first]) / rate
        print(line if name == first else f"{line}; {first} runs at {lead:.2f} times that")
