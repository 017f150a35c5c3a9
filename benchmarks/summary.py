"""From single runs to medians with their spread, and to ratios against the best peer."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, get_args

from rich import box
from rich.table import Column, Table

from benchmarks.job import Engine, Product, Weights, product_of
from benchmarks.roofline import Bound

_OURS = "tokenmill"


@dataclass(frozen=True)
class Run:
    """One process."""

    width: Weights
    workload: str
    engine: Engine
    version: str
    launch_seconds: float
    peak_bytes: int
    rates: dict[str, float]
    prompt_tokens: dict[str, int]


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        return cls(statistics.median(samples), min(samples), max(samples), len(samples))

    def __str__(self) -> str:
        """Two significant digits, or three if half the range is less than a unit of the second."""
        second_digit = math.floor(math.log10(self.median)) - 1
        is_steady = self.count > 2 and (self.high - self.low) / 2 < 10**second_digit
        places = is_steady - second_digit
        median, low, high = (
            f"{round(value, places):,.{max(places, 0)}f}"
            for value in (self.median, self.low, self.high)
        )
        return f"{median} ({low} to {high})" if self.count > 1 else f"{median} (one run)"


@dataclass(frozen=True)
class Row:
    width: Weights
    figure: str
    values: dict[str, Spread]
    """By product. Each llama.cpp has the better of its cache modes."""
    lead: Spread | None
    """How many times better tokenmill's median is than the best peer's; below 1 it is behind.
    The range is that of the same ratio within each turn."""
    bound: Bound | None


def summarize(
    runs: Iterable[Run], bounds: Mapping[tuple[Weights, str], Bound] | None = None
) -> list[Row]:
    """For each width: the rates, then launch to first token, then peak memory by workload."""
    cells: defaultdict[tuple[Weights, int, str], defaultdict[Engine, list[float]]]
    cells = defaultdict(lambda: defaultdict(list))
    first_workloads: dict[Weights, str] = {}
    for run in runs:
        for batch, rate in run.rates.items():
            cells[run.width, 0, batch][run.engine].append(rate)
        # From one workload, so that every engine has one sample a turn.
        if first_workloads.setdefault(run.width, run.workload) == run.workload:
            cells[run.width, 1, "launch"][run.engine].append(run.launch_seconds)
        cells[run.width, 2, f"{run.workload} peak"][run.engine].append(run.peak_bytes / 1e6)

    rows, widths = [], [width for width, _, _ in cells]
    for width, section, name in sorted(cells, key=lambda key: (widths.index(key[0]), key[1])):
        best = min if section else max
        samples: dict[str, list[float]] = {}
        for engine, own in cells[width, section, name].items():
            product = product_of(engine)
            samples[product] = best(samples.get(product, own), own, key=statistics.median)
        lead = None
        if _OURS in samples and (peers := [s for each, s in samples.items() if each != _OURS]):
            pair = samples[_OURS], best(peers, key=statistics.median)
            lead = _ratio(*(reversed(pair) if section else pair))
        figure = f"{name} ({('tokens/s', 's', 'MB')[section]})"
        values = {product: Spread.of(own) for product, own in samples.items()}
        rows.append(Row(width, figure, values, lead, (bounds or {}).get((width, name))))
    return rows


def _ratio(above: Sequence[float], below: Sequence[float]) -> Spread:
    ratio = statistics.median(above) / statistics.median(below)
    turns = [a / b for a, b in zip(above, below, strict=False)]
    return Spread(ratio, min(ratio, *turns), max(ratio, *turns), len(turns))


def as_table(rows: Sequence[Row]) -> Table:
    products = [name for name in get_args(Product) if any(name in row.values for row in rows)]
    has_limits = any(row.bound for row in rows)
    names = *products, "Lead", *(("Limit", "Share", "Bandwidth") if has_limits else ())
    numbers = (Column(name, justify="right") for name in names)
    table = Table("Weights", "Figure", *numbers, box=box.MARKDOWN)
    for row in rows:
        cells = [str(row.values.get(name, "")) for name in products] + [str(row.lead or "")]
        if row.bound:
            cells.append(f"{float(f'{row.bound.limit:.2g}'):,g}")
            if ours := row.values.get(_OURS):
                limits = row.bound.limit, row.bound.bandwidth_limit
                cells += [f"{ours.median / limit:.0%}" for limit in limits if limit]
        table.add_row(row.width, row.figure, *cells)
    return table
