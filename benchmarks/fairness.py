"""What a costly request does to its neighbours: `python -m benchmarks.fairness --help`."""

import asyncio
import contextlib
import itertools
import random
import statistics
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import httpx
from cyclopts import App, Parameter

from benchmarks.serving import serving
from tokenmill.config.choices import Quantization

Case = Literal["prompt", "sequences", "grammars"]

LONG_PROMPT = 7000
NUM_STREAMS = 16
SECONDS_PER_RATE = 10
GRAMMARS: Mapping[str, Mapping[str, object]] = {
    "a costly regex": {"regex": r"(\w+\s?){1,200}\."},
    "an ambiguous grammar": {"grammar": "start: e\ne: e e | /[a-z ]/"},
}

app = App(
    name="python -m benchmarks.fairness",
    default_parameter=Parameter(consume_multiple=True),
    version_flags=(),
)


@app.default
def fairness(
    *,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    quantization: Quantization = "int8",
    cases: tuple[Case, ...] = ("prompt", "sequences", "grammars"),
    baseline: Path | None = None,
    rounds: int = 2,
) -> None:
    """Measure on a server of its own, through HTTP on loopback.

    Args:
        model: The model.
        quantization: Its weight width.
        cases: What to run beside.
        baseline: The Python of another install, which also computes the long prompt alone.
        rounds: How often each side computes it alone.
    """
    flags = model, f"--quantization={quantization}"
    with contextlib.ExitStack() as servers:
        ours = Client(servers.enter_context(serving(*flags)).url)
        if "prompt" in cases:
            other = baseline and servers.enter_context(serving(*flags, python=baseline))
            asyncio.run(beside_a_prompt(ours, Client(other.url) if other else None, rounds))
        if "sequences" in cases:
            asyncio.run(beside_many_sequences(ours))
        if "grammars" in cases:
            asyncio.run(beside_grammars(ours))


class Client:
    """Every request has a salt of its own, so that none is a cache hit."""

    def __init__(self, url: str) -> None:
        self._url = f"{url}/v1/completions"
        self._rng = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(100, 30_000), k=length)

    async def seconds(self, **fields: object) -> float:
        async with _http() as http:
            started = time.perf_counter()
            body = {"max_tokens": 1, "cache_salt": uuid.uuid4().hex, **fields}
            (await http.post(self._url, json=body)).raise_for_status()
            return time.perf_counter() - started

    @contextlib.asynccontextmanager
    async def streaming(self, count: int = 1, **fields: object) -> AsyncIterator[list[float]]:
        """Keeps `count` streams going. It gives the times at which their chunks come."""
        times: list[float] = []

        async def read(seed: int) -> None:
            body = {"prompt": "Once upon a time", "max_tokens": 2000, "stream": True, "seed": seed}
            while True:
                async with http.stream("POST", self._url, json=body | fields) as response:
                    async for line in response.raise_for_status().aiter_lines():
                        times.extend([time.perf_counter()] * line.startswith("data: {"))

        async with _http() as http, asyncio.TaskGroup() as group:
            tasks = [group.create_task(read(seed)) for seed in range(count)]
            await asyncio.sleep(2)
            yield times
            for task in tasks:
                task.cancel()

    async def probe(self, big: Awaitable[float]) -> tuple[float, Sequence[float]]:
        """The big request's seconds, and those of short ones that come at random meanwhile."""
        task, waits = asyncio.ensure_future(big), list[float]()
        while not (await asyncio.wait([task], timeout=self._rng.uniform(0.5, 3)))[0]:
            waits.append(await self.seconds(prompt=self.prompt(5)))
        return task.result(), waits


def _http() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=1800, trust_env=False, verify=False)


async def beside_a_prompt(ours: Client, other: Client | None, rounds: int) -> None:
    prompt = ours.prompt(LONG_PROMPT)
    times: dict[Client, list[float]] = {side: [] for side in (ours, other) if side}
    for turn in range(rounds):
        for side in list(times)[:: (-1) ** turn]:
            times[side].append(await side.seconds(prompt=prompt))
    alone = statistics.mean(times[ours])
    print(f"A prompt of {LONG_PROMPT} tokens takes {alone:.1f} s alone")
    if other:
        print(f"  {alone / statistics.mean(times[other]) - 1:+.1%} on the baseline's time")

    short = statistics.median([await ours.seconds(prompt=ours.prompt(5)) for _ in range(5)])
    seconds, waits = await ours.probe(ours.seconds(prompt=prompt))
    loss = (seconds - len(waits) * short) / alone - 1
    print(f"  {_waits(waits, alone)}; it takes {loss:+.1%}, apart from their work")

    async with ours.streaming(ignore_eos=True) as chunks:
        ordinary, before = statistics.median(_gaps(chunks)), len(chunks)
        seconds = await ours.seconds(prompt=prompt)
        gaps = _gaps(chunks[before - 1 :])
    loss = (seconds - len(gaps) * ordinary) / alone - 1
    print(
        f"  a stream's longest gap is {max(gaps) / ordinary:.1f} and its median gap "
        f"{statistics.median(gaps) / ordinary:.1f} steps of {ordinary * 1000:.1f} ms; "
        f"it takes {loss:+.1%}, apart from that stream's work"
    )


async def beside_many_sequences(ours: Client) -> None:
    requests: Mapping[str, Mapping[str, object]] = {
        "n: 1024": {"prompt": ours.prompt(5), "n": 1024, "max_tokens": 16, "ignore_eos": True},
        "2,000 prompts": {"prompt": [ours.prompt(8) for _ in range(2000)]},
    }
    for name, fields in requests.items():
        seconds, waits = await ours.probe(ours.seconds(**fields))
        print(f"{name} takes {seconds:.1f} s; {_waits(waits, seconds)}")


async def beside_grammars(ours: Client) -> None:
    async def rate(**fields: object) -> float:
        async with (
            ours.streaming(NUM_STREAMS, **fields),
            ours.streaming(ignore_eos=True) as chunks,
        ):
            before = len(chunks)
            await asyncio.sleep(SECONDS_PER_RATE)
            return (len(chunks) - before) / SECONDS_PER_RATE

    plain = await rate(ignore_eos=True)
    print(f"Beside {NUM_STREAMS} plain streams, a stream gets {plain:.1f} tokens/s")
    for name, grammar in GRAMMARS.items():
        print(f"  {await rate(structured_outputs=grammar) / plain:.2f} times that under {name}")


def _gaps(times: Sequence[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def _waits(waits: Sequence[float], seconds: float) -> str:
    return (
        f"{len(waits)} short requests wait for {statistics.median(waits) / seconds:.1%} of that "
        f"at the median, and {max(waits) / seconds:.1%} at most"
    )


if __name__ == "__main__":
    app()
