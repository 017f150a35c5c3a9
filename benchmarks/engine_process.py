"""A server in one process or two: `python -m benchmarks.engine_process --help`.

The device is a stand-in, so this shows how far the event loop keeps the engine from feeding it.
"""

import contextlib
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from unittest import mock

from cyclopts import App, Parameter

from benchmarks.host_runs import (
    CHAT,
    LENGTH,
    ROOT,
    Case,
    Run,
    offline,
    random_prompts,
    streamed,
    tiny_model,
)

_ENTRY_POINTS = """[tokenmill.platforms]
8B = benchmarks.stand_in_gpu:LARGE
1B = benchmarks.stand_in_gpu:SMALL
"""
_SERVERS = {
    "one process": {"engine_process": "false"},
    "worker's": {"engine_process": "false", "distributed_executor_backend": "mp"},
    "engine's": {"engine_process": "true"},
}
_WAVES = 3

app = App(
    name="python -m benchmarks.engine_process",
    default_parameter=Parameter(negative=(), consume_multiple=True),
    version_flags=(),
)


@app.default
def compare(
    *,
    devices: tuple[Literal["8B", "1B", "cpu"], ...] = ("8B", "1B"),
    concurrencies: tuple[int, ...] = (1, 256),
    rounds: int = 3,
) -> None:
    """Print the output tokens per second offline, and of chats streamed from each kind of server.

    Args:
        devices: Stand-ins for an H100 with a model of that size, or the tiny model on the CPU.
        concurrencies: How many requests run at once.
        rounds: Runs of each side, taken in turn.
    """
    python, generator, median = Path(sys.executable), random.Random(0), statistics.median
    with _stand_ins(), tiny_model() as model:
        for device, count in ((device, count) for device in devices for count in concurrencies):
            with contextlib.ExitStack() as stack:
                sides = {
                    "offline": stack.enter_context(offline(model, python, count, device=device))
                }
                for name, own in _SERVERS.items():
                    options = {"device": device, **own}
                    sides[name] = stack.enter_context(streamed(model, python, count, **options))
                runs: dict[str, list[Run]] = {name: [] for name in sides}
                for size in [1] + [_WAVES * count] * rounds:
                    prompts = random_prompts(generator, size)
                    for name, side in sides.items():
                        runs[name].append(side(Case({}, CHAT), prompts))
            print(f"{device}, {count} at once")
            for name, (_, *timed) in runs.items():
                tokens = _WAVES * count * LENGTH
                line = f"  {name:12}{median(tokens / run.seconds for run in timed):9,.0f} tokens/s"
                line += f"{median(run.cpu_seconds for run in timed):7.2f} CPU s"
                if timed[0].events:
                    line += f"{median(tokens / run.events for run in timed):7.2f} tokens an event"
                print(line, flush=True)


@contextlib.contextmanager
def _stand_ins() -> Iterator[None]:
    """Installs them as device plug-ins, for the processes that start within the block."""
    with tempfile.TemporaryDirectory() as folder:
        (package := Path(folder, "stand_ins-1.dist-info")).mkdir()
        (package / "METADATA").write_text("Name: stand-ins\nVersion: 1\n")
        (package / "entry_points.txt").write_text(_ENTRY_POINTS)
        with mock.patch.dict(os.environ, PYTHONPATH=f"{folder}{os.pathsep}{ROOT}"):
            yield


if __name__ == "__main__":
    app()
