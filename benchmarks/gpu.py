"""The CUDA backend beside its goals on an H100. It needs no network.

    PYTHONPATH=src python -m benchmarks.gpu [1B] [bf16] [fp8] [int4] [start] [--part K/N]

The weights are random, and the options are the defaults. Each engine has a process of its own, so a
fault in one does not cost the others their figures.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from benchmarks.gpu_job import Figures, Job, Llama, Load
from tokenmill.backends.torch.cuda.gpu import Gpu
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.errors import ConfigError

MODELS = {"1B": Llama(16, 2048, 8192, tied=True), "8B": Llama(32, 4096, 14336, tied=False)}
ONE_STREAM = Load(1, 128, 256)
LONG_PROMPTS = Load(32, 4096, 32, counts_prompts=True)
LONG_REPLIES = Load(128, 32, 2048, runs=1)
MOST_COST, START_SECONDS = 0.1, 10

_BITS = {None: (16, 16), "fp8": (8, 8.25), "int8": (8.25, 8.25), "int4": (5, 8.25)}
"""Of a weight in the layers, and in the head."""
_BYTES_TO_COMPILE = 8 << 30
"""The device memory of a process that only compiles."""
_JOB_COMMAND = (sys.executable, "-m", "benchmarks.gpu_job")
_JOB_SECONDS = 600


class Group(NamedTuple):
    """What one engine is measured on."""

    title: str
    job: Job
    goals: Mapping[Load, int]
    """In tokens per second. Without any, the start is measured."""


GROUPS = {
    "bf16": Group(
        "8B, bf16", Job(MODELS["8B"]), {ONE_STREAM: 170, LONG_PROMPTS: 35_000, LONG_REPLIES: 7_300}
    ),
    "fp8": Group("8B, FP8", Job(MODELS["8B"], "fp8"), {ONE_STREAM: 280, LONG_PROMPTS: 50_000}),
    "start": Group("8B, bf16", Job(MODELS["8B"]), {}),
    "int4": Group("8B, 4-bit", Job(MODELS["8B"], "int4"), {ONE_STREAM: 350}),
    "1B": Group("1B, bf16", Job(MODELS["1B"]), {ONE_STREAM: 850}),
}


class Limits(NamedTuple):
    bandwidth: float
    """Bytes read and written per second by a copy."""
    rate: float
    """Operations per second of a bfloat16 matmul."""

    @classmethod
    def of(cls, gpu: Gpu, copy_bytes: int = 1 << 30, side: int = 8192) -> "Limits":
        def seconds(work: Callable[[], object]) -> float:
            work()
            return gpu.time(work)

        source, target = torch.ones(2, copy_bytes, dtype=torch.uint8, device=gpu.place)
        a, b, out = torch.randn(3, side, side, dtype=torch.bfloat16, device=gpu.place)
        copy = seconds(lambda: target.copy_(source))
        return cls(2 * copy_bytes / copy, 2 * side**3 / seconds(lambda: torch.mm(a, b.T, out=out)))

    def share(self, job: Job, load: Load, speed: float) -> str:
        """Long prompts are bound by arithmetic. Decoding reads the weights and the KV cache."""
        model, (layer_bits, head_bits) = job.model, _BITS[job.quantization]
        if load.counts_prompts:  # The layers' matmuls, and the causal half of attention.
            operations = 2 * (model.layer_weights + model.layers * load.prompt * model.width)
            return f"{speed * operations / self.rate:.0%} of the matmul"
        weights = layer_bits * model.layer_weights + head_bits * model.vocabulary * model.width
        per_token = 4 * model.layers * model.kv_heads * model.width / model.heads
        read = weights / 8 / load.requests + per_token * (load.prompt + load.reply / 2)
        return f"{speed * read / self.bandwidth:.0%} of the copy"


class Table:
    """Runs the groups, and gives a line of Markdown for each goal as soon as it is known."""

    def __init__(self, limits: Limits, command: Sequence[str] = _JOB_COMMAND) -> None:
        self._limits, self._command = limits, command
        self.has_failures = False

    def compile(self, groups: Sequence[Group], free_bytes: int) -> None:
        """Triton compiles one kernel at a time, so two layers of each engine start side by side."""
        jobs = [
            dataclasses.replace(
                job, model=job.model._replace(layers=2), loads=(), kv_cache_bytes=2 << 30
            )
            for group in groups
            for job in _jobs(group)
        ]
        with ThreadPoolExecutor(max(1, free_bytes // _BYTES_TO_COMPILE)) as threads:
            list(threads.map(self._run, dict.fromkeys(jobs)))

    def lines(self, groups: Sequence[Group]) -> Iterator[str]:
        yield "| Model | Case | Measured | Goal | Met | Share | `deterministic` | Its cost | Met |"
        yield "|---|---|---|---|---|---|---|---|---|"
        for group in groups:
            for cells in self._speeds(group) if group.goals else [self._start(group.job)]:
                yield f"| {' | '.join([group.title, *cells, *[''] * (8 - len(cells))])} |"

    def _speeds(self, group: Group) -> Iterator[list[str]]:
        fast, exact = map(self._figures, _jobs(group))
        for index, (load, goal) in enumerate(group.goals.items()):
            cells = [_title(load), "failed", f"{goal:,}", "no"]
            if fast:
                speed = fast.speeds[index]
                cells[1::2] = f"{speed:,.0f} tokens/s", _met(speed >= goal)
                cells += [self._limits.share(group.job, load, speed), "failed", "", "no"]
                if exact:
                    cost = 1 - exact.speeds[index] / speed
                    cells[-3:] = (
                        f"{exact.speeds[index]:,.0f}",
                        f"{cost:.1%}",
                        _met(cost < MOST_COST),
                    )
            yield cells

    def _start(self, job: Job) -> list[str]:
        """From the launch of a new process. The one before it fills the caches on disk."""
        case, goal = "warm start to the first token", f"{START_SECONDS}"
        self._figures(job)
        launched_at = time.monotonic()
        if (figures := self._figures(job)) is None:
            return [case, "failed", goal, "no"]
        seconds = figures.first_token_at - launched_at
        return [case, f"{seconds:.1f} s", goal, _met(seconds <= START_SECONDS)]

    def _figures(self, job: Job) -> Figures | None:
        if isinstance(result := self._run(job), Figures):
            return result
        print(f"{job} failed:\n{result}", file=sys.stderr)
        self.has_failures = True
        return None

    def _run(self, job: Job) -> Figures | str:
        """Its figures, or why it has none."""
        command = [*self._command, job.as_json()]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=_JOB_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return f"it took over {_JOB_SECONDS} s"
        if done.returncode:
            return done.stderr[-3000:] or f"its exit status is {done.returncode}"
        return Figures(*json.loads(done.stdout.splitlines()[-1]))


def _jobs(group: Group) -> list[Job]:
    job = dataclasses.replace(group.job, loads=tuple(group.goals))
    return [job, dataclasses.replace(job, deterministic=True)] if group.goals else [job]


def _title(load: Load) -> str:
    if load.is_one_stream:
        return "one stream"
    counted = "all tokens" if load.counts_prompts else "output tokens"
    return f"{load.requests} of {load.prompt:,} in and {load.reply:,} out, {counted}"


def _met(is_met: bool) -> str:
    return "yes" if is_met else "no"


def choose_groups(arguments: Sequence[str]) -> list[Group]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), metavar="|".join(GROUPS))
    parser.add_argument("--part", default="1/1", metavar="K/N", help="every Nth group from the Kth")
    options = parser.parse_args(arguments)
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    part = re.fullmatch(r"(\d+)/(\d+)", options.part)
    if not part or not 1 <= int(part[1]) <= int(part[2]):
        parser.error("--part must be K/N, with K from 1 to N")
    return [GROUPS[name] for name in options.groups[int(part[1]) - 1 :: int(part[2])]]


def main() -> None:
    groups = choose_groups(sys.argv[1:])
    try:
        gpu = CUDA.open(0)
    except ConfigError as error:
        sys.exit(str(error))
    limits = Limits.of(gpu)
    print(
        f"{gpu.name} copies {limits.bandwidth / 1e9:,.0f} GB/s, and multiplies bfloat16 at "
        f"{limits.rate / 1e12:,.0f} TFLOP/s. The goals are for an H100, where `deterministic` "
        f"should cost under {MOST_COST:.0%}.\n",
        flush=True,
    )
    table = Table(limits)
    table.compile(groups, gpu.memory().free)
    for line in table.lines(groups):
        print(line, flush=True)
    sys.exit(table.has_failures)


if __name__ == "__main__":
    main()
