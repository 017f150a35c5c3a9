"""The Python around a step, beside another install's: `python -m benchmarks.host --help`.

The model is so small that its kernels cost little, as a large one's cost the host on a GPU.
"""

import contextlib
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cyclopts import App, Parameter

from benchmarks.host_runs import (
    CHAT,
    LENGTH,
    Case,
    Run,
    offline,
    random_prompts,
    streamed,
    tiny_model,
)
from tokenmill.errors import TokenmillError

CaseName = Literal["offline", "logprobs", "penalty", "completions", "chat", "chat-logprobs"]


_CASES: dict[CaseName, Case] = {
    "offline": Case({}),
    "logprobs": Case({"logprobs": 5}),
    "penalty": Case({"repetition_penalty": 1.1}),
    "completions": Case({}, "/v1/completions"),
    "chat": Case({}, CHAT),
    "chat-logprobs": Case({"logprobs": True, "top_logprobs": 5}, CHAT),
}
_GOALS: dict[CaseName, float] = {"offline": 2, "logprobs": 3, "completions": 2, "chat": 2}
"""The least ratios to the rates of release 0.1.0."""

app = App(
    name="python -m benchmarks.host",
    default_parameter=Parameter(negative=(), consume_multiple=True),
    version_flags=(),
)


@app.default
def host(
    baseline: Path,
    *,
    cases: tuple[CaseName, ...] = ("offline", "logprobs", "penalty", "completions", "chat"),
    rounds: int = 3,
    requests: int = 1024,
    concurrency: int = 256,
) -> None:
    """Print the output tokens per second of two installs, and the median of their ratios.

    Args:
        baseline: The Python of an environment with the other tokenmill.
        cases: What to time. `completions` and the chats are streamed over HTTP.
        rounds: Pairs of runs. The two sides take turns to go first.
        requests: In each run, with 128 tokens in and 128 out.
        concurrency: How many run at once.
    """
    pythons, generator = (Path(sys.executable), baseline.absolute()), random.Random(0)

    with tiny_model() as model:
        for name in cases:
            case = _CASES[name]
            start = streamed if case.path else offline
            with contextlib.ExitStack() as stack:
                sides = [stack.enter_context(start(model, each, concurrency)) for each in pythons]
                warm_up, pairs = random_prompts(generator, min(requests, 16)), []
                for side in sides:
                    side(case, warm_up)
                for turn in range(rounds):
                    batch = random_prompts(generator, requests)
                    runs = {side: side(case, batch) for side in sides[:: (-1) ** turn]}
                    pairs.append((runs[sides[0]], runs[sides[1]]))
            _report(name, pairs, requests * LENGTH)


def _report(name: CaseName, pairs: Sequence[tuple[Run, Run]], tokens: int) -> None:
    median, goal = statistics.median, _GOALS.get(name)
    ratios = [theirs.seconds / ours.seconds for ours, theirs in pairs]
    cpu_ratio = median(theirs.cpu_seconds / ours.cpu_seconds for ours, theirs in pairs)
    verdict = f"goal {goal}: {'met' if median(ratios) >= goal else 'MISSED'}" if goal else "no goal"
    same = all(ours.digest == theirs.digest for ours, theirs in pairs)
    print(
        f"{name}: {median(ratios):.2f} times the baseline's rate ({min(ratios):.2f} to "
        f"{max(ratios):.2f}), {verdict}; {cpu_ratio:.2f} times by CPU time; "
        f"{'same' if same else 'OTHER'} replies"
    )
    for label, runs in zip(("this", "baseline"), zip(*pairs, strict=True), strict=True):
        line = f"  {label:9}{median(tokens / run.seconds for run in runs):9,.0f} tokens/s"
        line += f"{median(run.cpu_seconds for run in runs):7.2f} CPU s"
        if runs[0].events:
            line += f"{median(tokens / run.events for run in runs):7.2f} tokens an event"
            line += f"{median(run.client_cpu_seconds for run in runs):7.2f} CPU s in the client"
        print(line, flush=True)


if __name__ == "__main__":
    try:
        app()
    except TokenmillError as error:
        sys.exit(f"error: {error}")
