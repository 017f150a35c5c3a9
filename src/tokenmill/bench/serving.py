"""`tokenmill bench serve`: load on a running server, and the latencies that its users would see."""

import itertools
import logging
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.bench.client import Client, Reply, ServerError
from tokenmill.bench.report import Distribution, Figure, Report, progress_bar, throughput_figures
from tokenmill.bench.workload import Request, Workload, require_at_least
from tokenmill.config.json import Json
from tokenmill.errors import ConfigError

# After a space, each is one token in the common vocabularies, so the client needs no tokenizer.
_WORDS = """
    time year people way day man thing life world school state family group country problem hand
    part place case week company system program question work night point home water room mother
    area money story fact month book eye job word business side kind head house service friend
    father power hour game line end member law car city name team idea body back face door
""".split()  # noqa: SIM905
_CHARACTERS_PER_TOKEN = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Load:
    """How requests are sent."""

    endpoint: str = "/v1/completions"
    """A path that ends in /completions. With /chat/completions, a prompt is a user's message."""

    max_concurrency: int | None = None
    """The most requests in flight. Without a rate, the next starts as soon as one ends."""

    request_rate: float | None = None
    """Requests per second, as a Poisson process. By default all at once, or as in the trace."""

    time_scale: float = 1.0
    """Multiplies a trace's gaps between requests: 10 is ten times slower."""

    temperature: float = 0.0
    """The sampling temperature. 0 is greedy."""

    top_p: float | None = None
    """Nucleus sampling, at a temperature above 0."""

    ignore_eos: bool = True
    """Ask for replies of exactly the planned length. Turn it off if a server refuses the field."""

    extra_body: Mapping[str, object] | None = None
    """Further fields for each request, as a JSON object."""

    def __post_init__(self) -> None:
        require_at_least(1, max_concurrency=self.max_concurrency)
        if self.request_rate is not None and not self.request_rate > 0:
            raise ConfigError(f"--request-rate must be above 0, got {self.request_rate}")
        if not 0 <= self.time_scale < math.inf:
            raise ConfigError(f"--time-scale must be finite and 0 or more, got {self.time_scale}")
        if not (self.endpoint.startswith("/") and self.endpoint.endswith("/completions")):
            raise ConfigError(
                f"--endpoint must be like /v1/completions or /v1/chat/completions, "
                f"got {self.endpoint!r}"
            )
        if self.top_p is not None and self.temperature == 0:
            raise ConfigError("--top-p has no effect on greedy sampling; add --temperature")

    def body(self, model: str, prompt: str, max_tokens: int) -> Mapping[str, object]:
        body: dict[str, Json] = {
            "model": model,
            "max_tokens": max_tokens,
            "temperature": self.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.endpoint.endswith("/chat/completions"):
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        if self.top_p is not None:
            body["top_p"] = self.top_p
        if self.ignore_eos:
            body["ignore_eos"] = True
        return {**body, **(self.extra_body or {})}

    def start_times(self, requests: Sequence[Request], rng: random.Random) -> list[float]:
        """When each request is due, in seconds after the first."""
        if self.request_rate is not None:
            gaps = (rng.expovariate(self.request_rate) for _ in requests[1:])
            return list(itertools.accumulate(gaps, initial=0.0))
        first = requests[0].arrival or 0.0
        return [((request.arrival or 0.0) - first) * self.time_scale for request in requests]


class Run(NamedTuple):
    model: str
    requests: Sequence[Request]
    outcomes: Sequence[Reply | ServerError]
    """One per request."""
    duration: float

    @property
    def errors(self) -> Counter[str]:
        return Counter(str(item) for item in self.outcomes if isinstance(item, ServerError))


def run_load(client: Client, model: str | None, workload: Workload, load: Load, seed: int) -> Run:
    """Send the workload, after one small request to check that the server accepts it."""
    rng = random.Random(seed)
    samples = workload.samples(rng)
    name, context = _find_model(client, model)
    requests = workload.choose(samples, lambda text: len(text) // _CHARACTERS_PER_TOKEN, context)
    prefix = rng.choices(_WORDS, k=workload.prefix_len)
    bodies = []
    for text, input_len, output_len, _ in requests:
        prompt = text or " ".join(prefix + rng.choices(_WORDS, k=input_len - len(prefix)))
        bodies.append(load.body(name, prompt, output_len))

    if not client.stream(load.endpoint, load.body(name, "Hello", 2)).usage:
        _log.warning("The server reports no usage, so token counts are estimates")
    start = time.perf_counter()
    outcomes = _send_all(
        lambda index: client.stream(load.endpoint, bodies[index]),
        load.start_times(requests, rng),
        min(load.max_concurrency or len(requests), len(requests)),
    )
    return Run(name, requests, outcomes, time.perf_counter() - start)


def _find_model(client: Client, model: str | None) -> tuple[str, int | None]:
    try:
        models = client.models()
    except ServerError:
        if model is None:
            raise
        models = {}  # Not every server has the list, and it is not needed.
    name = model or next(iter(models), None)
    if name is None:
        raise ConfigError("the server lists no models; name one with --model")
    return name, models.get(name)


def _send_all(
    send: Callable[[int], Reply], start_times: Sequence[float], concurrency: int
) -> list[Reply | ServerError]:
    outcomes: dict[int, Reply | ServerError] = {}
    slots = threading.Semaphore(concurrency)

    def run_request(index: int) -> None:
        try:
            outcomes[index] = send(index)
        except ServerError as error:
            outcomes[index] = error
        finally:
            slots.release()
            progress.advance(task)

    with progress_bar() as progress:
        task = progress.add_task("Requests", total=len(start_times))
        start = time.perf_counter()
        for index, due in enumerate(start_times):
            time.sleep(max(start + due - time.perf_counter(), 0))
            slots.acquire()
            # A daemon, so that Ctrl-C does not wait for the reply.
            threading.Thread(target=run_request, args=(index,), daemon=True).start()
        for _ in range(concurrency):
            slots.acquire()
    return [outcomes[index] for index in range(len(start_times))]


def summarize(run: Run) -> Report:
    """Rates count completed requests only. A server's own token counts are used if it has them."""
    ttft: list[float] = []
    tpot: list[float] = []
    itl: list[float] = []
    e2el: list[float] = []
    input_tokens = output_tokens = cached_tokens = 0
    for request, reply in zip(run.requests, run.outcomes, strict=True):
        if isinstance(reply, ServerError):
            continue
        times = [1000 * seconds for seconds in reply.chunk_times]
        count = _integer(reply.usage, "completion_tokens", len(times))
        output_tokens += count
        input_tokens += _integer(reply.usage, "prompt_tokens", request.input_len)
        cached_tokens += _integer(reply.usage.get("prompt_tokens_details"), "cached_tokens", 0)
        ttft.append(times[0])
        e2el.append(1000 * reply.duration)
        itl += (later - earlier for earlier, later in itertools.pairwise(times))
        if count > 1:
            tpot.append((e2el[-1] - times[0]) / (count - 1))

    distributions = [
        Distribution("ttft_ms", "Time to first token (ms)", ttft),
        Distribution("tpot_ms", "Time per output token (ms)", tpot),
        Distribution("itl_ms", "Inter-token latency (ms)", itl),
        Distribution("e2el_ms", "Whole request (ms)", e2el),
    ]
    return Report(
        f"Serving {run.model}",
        [
            Figure("failed", "Failed requests", run.errors.total(), ","),
            *throughput_figures(
                len(ttft), input_tokens, output_tokens, cached_tokens, run.duration
            ),
        ],
        [distribution for distribution in distributions if distribution.values],
        {"model": run.model, "errors": run.errors},
    )


def _integer(usage: Json, key: str, default: int) -> int:
    value = usage.get(key) if isinstance(usage, dict) else None
    return value if isinstance(value, int) else default
