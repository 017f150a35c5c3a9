"""A chat model, an embedder and a reranker in one server, against a server for each.

`python -m benchmarks.several_models`
"""

import contextlib
import functools
import itertools
import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import cyclopts
import httpx

from benchmarks.serving import Server, serving
from benchmarks.turns import seconds

_SENTENCE = "The river leaves the hills here, and the old road follows it down to the harbour. "
_TEXTS = [_SENTENCE * (1 + index % 6) for index in range(32)]
_REPLY_TOKENS = 64
_SETTLING_SECONDS = 2.5
"""A server returns its free pages every two seconds."""
_numbers = itertools.count()


def _post(client: httpx.Client, path: str, **body: object) -> None:
    reply = client.post(path, json=body).raise_for_status()
    assert b'data: {"error"' not in reply.content, reply.text  # A stream fails with status 200.


def _chat(client: httpx.Client, model: str) -> float:
    """One stream, whose short steps suffer most from the way to the worker and back."""
    messages = [{"role": "user", "content": f"{next(_numbers):06} Tell me a story."}]
    body = {"messages": messages, "max_tokens": _REPLY_TOKENS, "ignore_eos": True, "stream": True}
    return _REPLY_TOKENS / seconds(
        lambda: _post(client, "/v1/chat/completions", model=model, **body)
    )


def _embed(client: httpx.Client, model: str) -> float:
    return len(_TEXTS) / seconds(lambda: _post(client, "/v1/embeddings", model=model, input=_TEXTS))


def _rerank(client: httpx.Client, model: str) -> float:
    body = {"model": model, "query": "Where does the road go?", "documents": _TEXTS}
    return len(_TEXTS) / seconds(lambda: _post(client, "/v1/rerank", **body))


def _memory(servers: Sequence[Server]) -> Mapping[str, float]:
    """In MiB, with the workers. RSS counts a shared library again for each process."""
    time.sleep(_SETTLING_SECONDS)
    pids = [str(server.process.pid) for server in servers]
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # Another program has just ended.
            if path.read_text().rpartition(")")[2].split()[1] in pids:
                pids.append(path.parent.name)
    text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return {
        kind.upper(): sum(map(int, re.findall(rf"^{kind}: +(\d+)", text, re.MULTILINE))) / 1024
        for kind in ("Rss", "Pss")
    }


def _compare(what: str, base: Mapping[str, float], other: Mapping[str, float]) -> None:
    for kind in base:
        ratio = other[kind] / base[kind]
        print(f"{what}, {kind}: {base[kind]:.0f} and {other[kind]:.0f} MiB, ratio {ratio:.3f}")


def _rates(model: str, runs: Sequence[Callable[[], float]], rounds: int) -> None:
    """The two take turns in going first, and the ratio is the median of the rounds'."""
    rates: list[list[float]] = [[], []]
    for index in range(rounds):
        for side in (index % 2, 1 - index % 2):
            rates[side].append(runs[side]())
    alone, together = map(statistics.median, rates)
    ratio = statistics.median(b / a for a, b in zip(*rates, strict=True))
    print(f"{model}: {alone:.1f}/s alone, {together:.1f}/s in one server, ratio {ratio:.3f}")


def _unload(client: httpx.Client, model: str) -> None:
    _post(client, "/api/generate", model=model, keep_alive=0)
    while client.get("/health").json()["models"][model] != "unloaded":
        time.sleep(0.02)


def _cycle(server: Server, client: httpx.Client, model: str, cycles: int) -> None:
    loaded, unloaded, loads = [], [], []
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    for index in range(cycles):
        is_measured = index in (0, cycles - 1)
        loads.append(seconds(lambda: _post(client, "/v1/chat/completions", **body)))
        loaded += [_memory([server])] if is_measured else []
        _unload(client, model)
        unloaded += [_memory([server])] if is_measured else []
    assert server.metrics()["tokenmill:model_loads_total"] == cycles
    _compare(f"Loaded, first and {cycles}th time", loaded[0], loaded[-1])
    _compare(f"Unloaded, first and {cycles}th time", unloaded[0], unloaded[-1])
    print(f"A first request takes {statistics.median(loads):.2f} s with its load")


def main(
    *,
    chat: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
    rounds: int = 24,
    cycles: int = 50,
) -> None:
    """Compare memory and rates, then load and unload `chat` in a fresh server `cycles` times.

    Rates are in tokens for the chat model, and in texts for the others.
    """
    work = {chat: _chat, embedder: _embed, reranker: _rerank}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as clients:

        def connect(server: Server) -> httpx.Client:
            client = httpx.Client(base_url=server.url, timeout=600, trust_env=False)
            return clients.enter_context(client)

        listed = Path(folder, "models.yaml")
        items = [{"model": model} for model in work]
        listed.write_text(json.dumps(items))
        with contextlib.ExitStack() as servers:
            three = [servers.enter_context(serving(model)) for model in work]
            one = servers.enter_context(serving(f"--models={listed}"))
            runs = {
                model: [functools.partial(run, connect(server), model) for server in (own, one)]
                for (model, run), own in zip(work.items(), three, strict=True)
            }
            for run in itertools.chain(*runs.values()):
                run()
            for model, pair in runs.items():
                _rates(model, pair, rounds)
            assert set(connect(one).get("/health").json()["models"].values()) == {"loaded"}
            _compare("Three servers and one", _memory(three), _memory([one]))
        if cycles:
            with serving(f"--models={listed}") as server:
                _cycle(server, connect(server), chat, cycles)


if __name__ == "__main__":
    cyclopts.run(main)
