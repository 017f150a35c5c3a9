"""The result of a run, as a table, as JSON and as a plot."""

import importlib.util
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from tokenmill.config.json import Json, JsonObject
from tokenmill.errors import ConfigError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Figure(NamedTuple):
    key: str
    label: str
    value: float
    format: str = ",.2f"


class Distribution(NamedTuple):
    key: str
    label: str
    values: Sequence[float]

    def summary(self) -> dict[str, float]:
        median, p90, p99 = np.percentile(self.values, [50, 90, 99]).tolist()
        return {"mean": float(np.mean(self.values)), "median": median, "p90": p90, "p99": p99}


@dataclass(frozen=True)
class Report:
    title: str
    figures: Sequence[Figure]
    distributions: Sequence[Distribution] = ()
    """Each has at least one value."""
    details: JsonObject = field(default_factory=dict)
    """For the JSON file alone."""

    def to_json(self) -> dict[str, Json]:
        result: dict[str, Json] = {figure.key: figure.value for figure in self.figures}
        for dist in self.distributions:
            result |= {f"{name}_{dist.key}": value for name, value in dist.summary().items()}
        return {**result, **self.details}


def throughput_figures(
    requests: int, input_tokens: int, output_tokens: int, cached_tokens: int, seconds: float
) -> list[Figure]:
    all_tokens = input_tokens + output_tokens
    return [
        Figure("completed", "Completed requests", requests, ","),
        Figure("duration", "Duration (s)", seconds),
        Figure("total_input_tokens", "Input tokens", input_tokens, ","),
        Figure("total_cached_tokens", "  from the prefix cache", cached_tokens, ","),
        Figure("total_output_tokens", "Output tokens", output_tokens, ","),
        Figure("request_throughput", "Requests per second", requests / seconds),
        Figure("output_throughput", "Output tokens per second", output_tokens / seconds),
        Figure("total_token_throughput", "All tokens per second", all_tokens / seconds),
    ]


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """Where a report goes, besides the terminal. The paths are checked before the run starts."""

    output_json: Path | None = None
    """Also write the results to this JSON file."""

    plot: Path | None = None
    """Also draw the distributions to this PNG, SVG or PDF file. Needs the extra `plot`."""

    def __post_init__(self) -> None:
        for path in filter(None, (self.output_json, self.plot)):
            if not path.parent.is_dir():
                raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")
            if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
                raise ConfigError(f"cannot write {path}: it is a folder, or read-only")
        if self.plot and self.plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise ConfigError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}, got {self.plot}")
        if self.plot and importlib.util.find_spec("matplotlib") is None:
            raise ConfigError("--plot needs matplotlib: pip install 'tokenmill[plot]'")

    def write(self, report: Report, settings: Mapping[str, object]) -> None:
        try:
            _print_tables(report)
        finally:  # Write the files even if the output pipe was closed.
            if self.output_json:
                plain = {name: _as_json(value) for name, value in settings.items()}
                document = {**report.to_json(), "settings": plain}
                self.output_json.write_text(json.dumps(document, indent=2) + "\n")
            if self.plot:
                _draw(report, self.plot)


def progress_bar() -> Progress:
    """Drawn on a terminal only, and seldom: it shares the cores with what is measured."""
    return Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=2,
        transient=True,
        disable=not sys.stderr.isatty(),
    )


def _as_json(setting: object) -> object:
    return str(setting) if isinstance(setting, Path) or setting == math.inf else setting


def _print_tables(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(report.title, style="bold", soft_wrap=True)
    table = Table("", Column(justify="right"), box=None, show_header=False)
    for figure in report.figures:
        table.add_row(figure.label, format(figure.value, figure.format))
    console.print(table)
    if report.distributions:
        names = report.distributions[0].summary()
        table = Table("", *(Column(name, justify="right") for name in names), box=box.SIMPLE_HEAD)
        for dist in report.distributions:
            table.add_row(dist.label, *(f"{value:,.2f}" for value in dist.summary().values()))
        console.print(table)


def _draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    count = len(report.distributions)
    canvas = Canvas(figsize=(max(3.6 * count, 6), 3.6), layout="constrained")
    canvas.suptitle(report.title, parse_math=False)
    for index, dist in enumerate(report.distributions, 1):
        axes = canvas.add_subplot(1, count, index)
        axes.ecdf(dist.values)
        axes.set_xlabel(dist.label)
        axes.grid(alpha=0.3)
        if index == 1:
            axes.set_ylabel("Share at or below")
    canvas.savefig(path, dpi=150)
