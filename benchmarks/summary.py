"""From single runs to medians, and to ratios against the best peer."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

from rich import box
from rich.table import Column, Table

from benchmarks.job import Engine, Width

_WIDTHS = get_args(Width)
_OURS = "tokenmill"
_LAUNCH = "launch (s)"


@dataclass(frozen=True)
class Run:
    """One process."""

    width: Width
    workload: str
    engine: Engine
    version: str
    launch_seconds: float
    peak_bytes: int
    rates: dict[str, float]


@dataclass(frozen=True)
class Row:
    width: Width
    figure: str
    medians: dict[str, float]
    """By engine. llama.cpp has the better of its cache modes."""
    ratio: float | None
    """How many times better tokenmill is than the best peer; below 1 it is behind."""


def summarize(runs: Iterable[Run]) -> list[Row]:
    """For each width: the rates, then launch to first token, then peak memory by workload."""
    values: defaultdict[tuple[Width, int, str], defaultdict[Engine, list[float]]]
    values = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for batch, rate in run.rates.items():
            values[run.width, 0, f"{batch} (tokens/s)"][run.engine].append(rate)
        values[run.width, 1, _LAUNCH][run.engine].append(run.launch_seconds)
        values[run.width, 2, f"{run.workload} peak (MB)"][run.engine].append(run.peak_bytes / 1e6)

    rows = []
    for width, section, figure in sorted(values, key=lambda key: (_WIDTHS.index(key[0]), key[1])):
        best = min if section else max
        medians: dict[str, float] = {}
        for engine, samples in values[width, section, figure].items():
            name, median = engine.removesuffix("-unified"), statistics.median(samples)
            medians[name] = best(medians.get(name, median), median)
        peers = [value for name, value in medians.items() if name != _OURS]
        ratio = None
        if peers and _OURS in medians:
            ratio = best(peers) / medians[_OURS] if section else medians[_OURS] / best(peers)
        rows.append(Row(width, figure, medians, ratio))
    return rows


def as_table(rows: Sequence[Row]) -> Table:
    engines = sorted({name for row in rows for name in row.medians}, key=lambda n: (n != _OURS, n))
    numbers = (Column(name, justify="right") for name in (*engines, "Lead"))
    table = Table("Weights", "Figure", *numbers, box=box.MARKDOWN)
    for row in rows:
        digits = 2 if row.figure == _LAUNCH else 1
        cells = [f"{row.medians[n]:,.{digits}f}" if n in row.medians else "" for n in engines]
        table.add_row(row.width, row.figure, *cells, f"{row.ratio:.2f}" if row.ratio else "")
    return table
