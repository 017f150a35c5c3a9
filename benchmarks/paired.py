"""This checkout beside another install: `python -m benchmarks.paired --help`."""

import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from benchmarks.job import Job, Width
from benchmarks.workloads import Data, WorkloadName, build
from tokenmill.config.machine import Machine
from tokenmill.errors import TokenmillError
from tokenmill.frontend.text.tokenizer import Tokenizer
from tokenmill.models.registry import open_supported

app = App(
    name="python -m benchmarks.paired",
    default_parameter=Parameter(negative=(), consume_multiple=True),
    version_flags=(),
)


@app.default
def paired(
    baseline: Path,
    *,
    data: Annotated[Data | None, Parameter(name="*")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    widths: tuple[Width, ...] = ("16-bit", "int8", "int4"),
    workloads: tuple[WorkloadName, ...] = ("decode", "prefill", "batch", "shared"),
    rounds: int = 5,
) -> None:
    """Print whether two installs give the same bits, and the ratio of their rates.

    Args:
        baseline: The Python of an environment with the other tokenmill.
        model: The model.
        widths: Weight widths.
        workloads: What to time.
        rounds: Pairs of runs. The two sides take turns to go first.
    """
    tokenizer = Tokenizer(open_supported(model).text)
    batches = [batch for name in workloads for batch in build(name, data or Data(), tokenizer)]
    for width in widths:
        options = json.dumps({"quantization": None if width == "16-bit" else width})
        job = Job("tokenmill", model, Machine().num_threads(), batches, options)
        with contextlib.ExitStack() as processes:
            sides = [_Side(python, job, processes) for python in (Path(sys.executable), baseline)]
            for batch in batches:
                digests = {side.run(batch.name, logprobs=5)[1] for side in sides}
                ratios = []
                for turn in range(rounds):
                    rates = {side: side.run(batch.name)[0] for side in sides[:: (-1) ** turn]}
                    ratios.append(rates[sides[0]] / rates[sides[1]])
                print(
                    f"{width:7}{batch.name:14}{'same' if len(digests) == 1 else 'OTHER'} bits, "
                    f"{statistics.median(ratios):.2f} times the baseline's rate "
                    f"({min(ratios):.2f} to {max(ratios):.2f})",
                    flush=True,
                )


class _Side:
    def __init__(self, python: Path, job: Job, processes: contextlib.ExitStack) -> None:
        command = [str(python.absolute()), "-m", "benchmarks.paired_worker"]
        pipe, root = subprocess.PIPE, Path(__file__).resolve().parent.parent
        self._python = python
        self._process = processes.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root)
        )
        print(job.to_json(), file=self._process.stdin, flush=True)

    def run(self, batch: str, logprobs: int | None = None) -> tuple[float, str]:
        print(json.dumps([batch, logprobs]), file=self._process.stdin, flush=True)
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise TokenmillError(f"{self._python} ended with status {self._process.wait()}")
        rate, digest = json.loads(line)
        return float(rate), str(digest)


if __name__ == "__main__":
    try:
        app()
    except TokenmillError as error:
        sys.exit(f"error: {error}")
