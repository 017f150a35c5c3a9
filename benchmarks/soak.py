"""Many clients, mixed features and a tight cache: `python -m benchmarks.soak --help`."""

import asyncio
import json
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import httpx
import numpy as np
from cyclopts import App
from safetensors.numpy import save_file

from benchmarks.serving import Server, serving
from benchmarks.soak_faults import harm_replicas
from benchmarks.soak_traffic import (
    MAX_MODEL_LEN,
    Request,
    content_of,
    draw_request,
    fault_of,
    was_lost_twice,
)
from tokenmill import LLM

ADAPTERS = "first", "second", "third"
CACHE_TOKENS = 1280
LEAVING = 0.15
"""The share of requests whose client hangs up, if it has had no whole answer by then."""
SAMPLES_PER_KIND = 8
WARM_UP = 0.2
"""A share of the time."""
MAX_GROWTH = 0.05
WARM_UP_GRAMMARS = 100
"""More than the server caches."""
SECONDS_PER_REQUEST = 300
SECONDS_BETWEEN_FAULTS = 60

app = App(name="python -m benchmarks.soak", version_flags=())


@app.default
def soak(
    *,
    minutes: float = 15,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    clients: int = 200,
    replicas: int = 2,
    num_threads: int | None = None,
    seed: int = 0,
) -> None:
    """Load a server of its own, on loopback, and exit with status 1 if it breaks a promise.

    With several `replicas`, one of them is killed or stopped every minute.
    """
    with tempfile.TemporaryDirectory() as folder:
        cache_bytes, modules = measure_model(model)
        common = [f"--max-model-len={MAX_MODEL_LEN}", "--enable-lora", "--lora-modules"]
        common += [f"{name}={write_adapter(Path(folder, name), modules)}" for name in ADAPTERS]
        common += [f"--num-threads={num_threads}"] if num_threads else []
        places = max(clients * 9 // 10, 4)
        with serving(
            model,
            *common,
            f"--kv-cache-memory-bytes={cache_bytes}",
            f"--max-num-queued-reqs={places}",
            f"--data-parallel-size={replicas}",
            *["--max-replica-restarts=1000"] * (replicas > 1),
            f"--max-loras={len(ADAPTERS) - 1}",
            '--speculative-config={"method": "ngram", "num_speculative_tokens": 4}',
        ) as server:
            fill_grammar_cache(server, seed)
            load = Load(server, minutes * 60, seed)
            asyncio.run(load.run(clients, replicas))
            print("Requests:", ", ".join(f"{n} {outcome}" for outcome, n in load.outcomes.items()))
            faults = [*load.faults, *check_memory(load.memory), *check_rest(server, places)]
        with serving(model, *common, "--no-enable-prefix-caching") as server:
            faults += check_alone(server, [each for kind in load.samples.values() for each in kind])
    for fault in faults[:20]:
        print("VIOLATION:", fault)
    print(f"Failed, with {len(faults)} violations" if faults else "Passed")
    sys.exit(bool(faults))


def measure_model(model: str) -> tuple[int, Mapping[str, tuple[int, int]]]:
    """The bytes of a tight cache, and the shapes that an adapter must have."""
    probe = 2**28
    with LLM(model, max_model_len=MAX_MODEL_LEN, kv_cache_memory_bytes=probe) as llm:
        cache = llm.config.scheduler
        tokens = cache.num_blocks * cache.block_size
        return probe * CACHE_TOKENS // tokens, llm.model_config.linear_modules


def write_adapter(folder: Path, modules: Mapping[str, tuple[int, int]], rank: int = 8) -> Path:
    """A random one in PEFT's format, strong enough to change replies."""
    rng, tensors = np.random.default_rng(list(folder.name.encode())), {}
    targets = [name for name in modules if re.search(r"\.(q_proj|o_proj|c_proj)$", name)]
    for name in targets:
        outputs, inputs = modules[name]
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            weight = rng.normal(0, 0.05, shape).astype(np.float32)
            tensors[f"base_model.model.{name}.lora_{half}.weight"] = weight
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def fill_grammar_cache(server: Server, seed: int) -> None:
    """It is full at about 20 MiB. On a slow machine the clients would still be filling it after the
    warm-up, which would count as growth."""
    rng, count = random.Random(seed), 0
    with httpx.Client(base_url=server.url, timeout=SECONDS_PER_REQUEST, trust_env=False) as http:
        while count < WARM_UP_GRAMMARS:
            drawn = draw_request(rng, ()).body
            for key in drawn.keys() & {"structured_outputs", "guided_regex"}:
                body = {"prompt": "Hi", "max_tokens": 1, key: drawn[key]}
                http.post("/v1/completions", json=body).raise_for_status()
                count += 1


class Load:
    """Clients that each send one request after another until the time is up."""

    def __init__(self, server: Server, seconds: float, seed: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.samples: dict[str, list[tuple[Request, str]]] = defaultdict(list)
        """Of each kind of request, an even draw from all that were answered."""
        self.memory: list[float] = []
        """The HTTP process's resident bytes, from the end of the warm-up on."""
        self._answered: Counter[str] = Counter()
        self._server, self._seconds, self._seed = server, seconds, seed
        self._start = time.monotonic()

    @property
    def _progress(self) -> float:
        if self._server.process.poll() is not None:
            raise SystemExit(f"The server has died:\n{self._server.log.read_text()[-4000:]}")
        return (time.monotonic() - self._start) / self._seconds

    async def run(self, clients: int, replicas: int) -> None:
        harms: Counter[str] = Counter()
        pause = SECONDS_BETWEEN_FAULTS if replicas > 1 else math.inf
        async with asyncio.TaskGroup() as tasks:
            harming = tasks.create_task(harm_replicas(self._server, replicas, pause, harms))
            for number in range(clients):
                tasks.create_task(self._client(number))
            await self._watch()
            harming.cancel()
        print(f"Replicas: {harms['kills']} kills and {harms['stops']} stops")

    async def _watch(self) -> None:
        tenths = 0
        while (progress := self._progress) < 1:
            resident = (await asyncio.to_thread(self._server.metrics))[
                "process_resident_memory_bytes"
            ]
            if progress >= WARM_UP:
                self.memory.append(resident)
            if int(progress * 10) > tenths:
                tenths = int(progress * 10)
                print(f"{tenths}0%: {resident / 2**20:.0f} MiB, {dict(self.outcomes)}", flush=True)
            await asyncio.sleep(self._seconds / 100)

    async def _client(self, number: int) -> None:
        rng = random.Random(f"{self._seed} {number}")
        async with httpx.AsyncClient(
            base_url=self._server.url, timeout=None, trust_env=False, verify=False
        ) as http:
            while self._progress < 1:
                request = draw_request(rng, ADAPTERS)
                try:
                    outcome = await self._send(http, request, rng)
                except (httpx.HTTPError, TimeoutError) as error:
                    outcome = self._failed(request, repr(error))
                self.outcomes[outcome] += 1
                if outcome != "answered":
                    await asyncio.sleep(rng.uniform(1, 2))

    async def _send(self, http: httpx.AsyncClient, request: Request, rng: random.Random) -> str:
        leaves, text = rng.random() < LEAVING, ""
        # Some leave after a time, wherever the request then is, and some within their stream.
        patience = rng.expovariate(0.3) if leaves and rng.random() < 0.5 else SECONDS_PER_REQUEST
        try:
            async with (
                asyncio.timeout(patience),
                http.stream("POST", request.path, json=request.body) as response,
            ):
                async for piece in response.aiter_text():
                    text += piece
                    if leaves and text.startswith(("data:", "event:")) and rng.random() < 0.3:
                        return "left"
        except TimeoutError:
            if patience < SECONDS_PER_REQUEST:
                return "left"
            raise
        if was_lost_twice(text):
            return "failed with a second replica"
        if fault := fault_of(request, response, text):
            return self._failed(request, fault)
        if response.status_code != 200:
            return f"refused with {response.status_code}"
        self._answered[request.kind] += 1
        kept = self.samples[request.kind]
        if len(kept) < SAMPLES_PER_KIND:
            kept.append((request, text))
        elif (place := rng.randrange(self._answered[request.kind])) < SAMPLES_PER_KIND:
            kept[place] = request, text
        return "answered"

    def _failed(self, request: Request, fault: str) -> str:
        self.faults.append(f"{request} got {fault}")
        return "failed"


def check_memory(readings: Sequence[float]) -> Iterator[str]:
    if len(readings) < 2:
        yield "memory was not read after the warm-up"
        return
    first, growth = readings[0], max(readings) / readings[0] - 1
    print(f"Memory: {first / 2**20:.0f} MiB after the warm-up, and at most {growth:.1%} more")
    if growth >= MAX_GROWTH:
        yield f"memory grew by {growth:.1%}"


def check_rest(server: Server, places: int) -> Iterator[str]:
    """With the clients gone, the server must hold nothing, have logged no error, and stop."""
    held = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    deadline = time.monotonic() + 30
    while any((metrics := server.metrics())[name] for name in held):
        if time.monotonic() > deadline:
            yield f"at rest, the server has { ({name: metrics[name] for name in held}) }"
            break
        time.sleep(0.2)
    for name in (
        "generation_tokens",
        "num_preemptions",
        "prefix_cache_hits",
        "spec_decode_num_draft_tokens",
        "spec_decode_num_accepted_tokens",
    ):
        print(f"{name}: {metrics[f'{name}_total']:.0f}")
    print(f"Blocks in use at the end: {metrics['kv_cache_usage_perc']:.0%}")
    body = {"prompt": [[1]] * places, "max_tokens": 1}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120, trust_env=False)
    if reply.status_code != 200:
        yield f"at rest, a request for the whole queue got {reply.text}"
    if status := server.stop():
        yield f"the server stopped with status {status}"
    log = re.sub("(?m)^.*Out of service.*SIGKILL.*$", "", server.log.read_text())
    if error := re.search(r"( ERROR |Traceback).{0,2000}", log, re.DOTALL):
        yield f"the server logged {error[0]}"


def check_alone(server: Server, samples: Sequence[tuple[Request, str]]) -> Iterator[str]:
    """`server` has no other client, no prefix cache and no speculation."""
    equal = 0
    with httpx.Client(base_url=server.url, timeout=SECONDS_PER_REQUEST, trust_env=False) as http:
        for request, text in samples:
            loaded = content_of(text)
            alone = content_of(http.post(request.path, json=request.body).text)
            if loaded == alone:
                equal += 1
            else:
                field = min(key for key in loaded | alone if loaded.get(key) != alone.get(key))
                yield f"{request}: {field} was {loaded.get(field)!r}, alone {alone.get(field)!r}"
    print(f"Solo runs: {equal} of {len(samples)} sampled replies are equal")
    if not samples:
        yield "no request was answered"


if __name__ == "__main__":
    app()
