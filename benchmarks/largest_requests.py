"""The largest legal requests under a cap on memory: `python -m benchmarks.largest_requests --help`.

The model is a toy, so this shows what a request costs the server, and not what it costs a model.
"""

import json
import re
import resource
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import httpx
from cyclopts import App

from benchmarks.serving import Server, serving, toy_model

CONTEXT, VOCABULARY = 2**14, 49152
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ONE_TOKEN = {"max_tokens": 1}
POOLING = ("--runner=pooling",)

app = App(name="python -m benchmarks.largest_requests", version_flags=())


class Case(NamedTuple):
    path: str
    body: Callable[[], Mapping[str, object]]
    flags: tuple[str, ...] = ()


def words(count: int) -> list[str]:
    return [f"w{number * 7919:x}" for number in range(count)]


def tool(name: str) -> Mapping[str, object]:
    fields = {key: {"type": "string"} for key in "abc"}
    function = {"name": name, "parameters": {"type": "object", "properties": fields}}
    return {"type": "function", "function": function}


def many(**fields: object) -> Mapping[str, object]:
    """As many prompts as a request may have."""
    return {"prompt": words(4096), **ONE_TOKEN, **fields}


def choices(**fields: object) -> Mapping[str, object]:
    return {"prompt": list("abcd"), "n": 1024, **ONE_TOKEN, **fields}


def chat(text: str, **fields: object) -> Mapping[str, object]:
    return {"messages": [{"role": "user", "content": text}], **ONE_TOKEN, **fields}


def every_token() -> list[int]:
    return list(range(VOCABULARY))


CASES = {
    "choices": Case(COMPLETIONS, lambda: {"prompt": "a", "n": 1024, "ignore_eos": True}),
    "prompts": Case(COMPLETIONS, lambda: {"prompt": words(2000), "ignore_eos": True}),
    "tokenize": Case("/tokenize", lambda: {"prompt": "1," * 8_000_000, "return_token_strs": True}),
    "count_tokens": Case(
        "/v1/messages/count_tokens",
        lambda: {"messages": [{"role": "user", "content": "1," * 2_000_000}]},
    ),
    "detokenize": Case("/detokenize", lambda: {"tokens": every_token() * 21}),
    "echo": Case(
        COMPLETIONS, lambda: choices(prompt=[500] * (CONTEXT - 1), echo=True, return_token_ids=True)
    ),
    "echo_logprobs": Case(
        COMPLETIONS, lambda: choices(prompt=[500] * 1000, n=99, echo=True, logprobs=20)
    ),
    "prompt_logprobs": Case(
        COMPLETIONS,
        lambda: many(prompt=[[500] * 990] * 100, echo=True, logprobs=20, prompt_logprobs=20),
    ),
    "chat_logprobs": Case(
        CHAT,
        lambda: {"messages": HELLO, "n": 1024, "logprobs": True, "top_logprobs": 20},
    ),
    "logit_bias": Case(COMPLETIONS, lambda: many(logit_bias=dict.fromkeys(every_token(), 1))),
    "allowed_token_ids": Case(COMPLETIONS, lambda: many(allowed_token_ids=every_token() * 10)),
    "stop_token_ids": Case(COMPLETIONS, lambda: many(stop_token_ids=every_token(), min_tokens=1)),
    "logprob_token_ids": Case(
        COMPLETIONS, lambda: many(logprobs=0, logprob_token_ids=every_token()[-256:] * 2000)
    ),
    "beam_search": Case(
        COMPLETIONS, lambda: many(prompt=words(204), n=20, use_beam_search=True, max_tokens=3)
    ),
    "stop": Case(COMPLETIONS, lambda: many(stop=[each.ljust(4096) for each in words(256)])),
    "bad_words": Case(COMPLETIONS, lambda: many(bad_words=words(2**14))),
    "choice": Case(
        COMPLETIONS, lambda: choices(guided_choice=words(20_000), stop="0", max_tokens=3)
    ),
    "choice_prompts": Case(COMPLETIONS, lambda: many(guided_choice=words(20_000))),
    "tools": Case(
        CHAT, lambda: chat("a", n=1024, tools=list(map(tool, words(200))), tool_choice="required")
    ),
    "chat_choices": Case(CHAT, lambda: chat("a " * 16_000, n=1024, repetition_penalty=1.1)),
    "messages": Case("/tokenize", lambda: {"messages": HELLO * 32_000}),
    "documents": Case(CHAT, lambda: chat("a", n=1024, documents=[{"text": "a" * 400}] * 32_000)),
    "embeddings": Case("/v1/embeddings", lambda: {"input": words(4096)}, POOLING),
    "rerank": Case("/v1/rerank", lambda: {"query": "a " * 8000, "documents": words(4095)}, POOLING),
}


@app.default
def run(*names: str, cap_bytes: int = 3 * 10**9) -> None:
    """Send each request to a new server, and meanwhile one short request after another.

    Exits with status 1 unless each is served or refused, and every short request is served.

    Args:
        names: The cases to run. By default, all.
        cap_bytes: The limit on the server's address space.
    """
    failed = False
    print("case               status  seconds  reply MB  peak MB  longest short request, s")
    with toy_model(max_position_embeddings=CONTEXT) as folder:
        for name in names or CASES:
            flags = "--load-format=dummy", "--num-threads=1", "--kv-cache-memory-bytes=64M"
            with serving(folder, *flags, *CASES[name].flags) as server:
                resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap_bytes, cap_bytes))
                print(f"{name:18} ", end="", flush=True)
                try:
                    failed |= measure(server, CASES[name]) >= 500
                except httpx.HTTPError as error:
                    print(f"{error!r}\n{server.log.read_text()[-2000:]}")
                    failed = True
    sys.exit(failed)


def measure(server: Server, case: Case) -> int:
    """Print the rest of a row, and return the status."""
    data, headers = json.dumps(case.body()), {"content-type": "application/json"}
    short = "/v1/embeddings" if case.flags == POOLING else COMPLETIONS
    with (
        httpx.Client(base_url=server.url, headers=headers, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(1) as sender,
    ):

        def time_short_request() -> float:
            reply = http.post(short, json={"prompt": "a", "input": "a", **ONE_TOKEN})
            return reply.raise_for_status().elapsed.total_seconds()

        waits = [time_short_request()]
        large = sender.submit(http.post, case.path, content=data)
        while not wait([large], timeout=0.05).done:
            waits.append(time_short_request())
        reply = large.result()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    print(
        f"{reply.status_code:6}  {reply.elapsed.total_seconds():7.1f}  "
        f"{len(reply.content) / 1e6:8.1f}  {int(peak[0]) * 1024 / 1e6:7.0f}  {max(waits):6.2f}",
        "" if reply.is_success else reply.text[:200],
    )
    return reply.status_code


if __name__ == "__main__":
    app()
