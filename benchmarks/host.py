"""The Python around a step, beside another install's: `python -m benchmarks.host --help`.

The model is so small that its kernels cost little, as a large one's cost the host on a GPU.
"""

import contextlib
import hashlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import psutil
from cyclopts import App, Parameter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.light_client import encode_post, event_data, exchange
from benchmarks.serving import serving
from tokenmill.errors import TokenmillError

CaseName = Literal["offline", "logprobs", "penalty", "completions", "chat", "chat-logprobs"]


class Case(NamedTuple):
    goal: float | None
    """The least ratio to the rate of release 0.1.0."""
    settings: Mapping[str, object]
    path: str | None = None
    """None runs it offline."""


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of the engine's or the server's processes."""
    digest: str
    events: int = 0
    """Those with text."""
    client_cpu_seconds: float = 0


_Side: TypeAlias = Callable[[Case, Sequence[list[int]]], Run]

_ROOT = Path(__file__).resolve().parent.parent
_CHAT = "/v1/chat/completions"
_CASES: dict[CaseName, Case] = {
    "offline": Case(2, {}),
    "logprobs": Case(3, {"logprobs": 5}),
    "penalty": Case(None, {"repetition_penalty": 1.1}),
    "completions": Case(2, {}, "/v1/completions"),
    "chat": Case(2, {}, _CHAT),
    "chat-logprobs": Case(None, {"logprobs": True, "top_logprobs": 5}, _CHAT),
}
_LENGTH = 128
_VOCABULARY = 512
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 512,
    "eos_token_id": 0,
}
_OPTIONS = {"load_format": "dummy", "num_threads": 1, "dtype": "float16"}
"""With that type the KV cache is float16 in every release, so the bits can be compared."""
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"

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

    def prompts(count: int) -> list[list[int]]:
        """New ones, so that no run hits the prefix cache."""
        return [generator.choices(range(1, _VOCABULARY), k=_LENGTH) for _ in range(count)]

    with tiny_model() as model:
        for name in cases:
            case = _CASES[name]
            start = _streamed if case.path else _offline
            with contextlib.ExitStack() as stack:
                sides = [stack.enter_context(start(model, each, concurrency)) for each in pythons]
                warm_up, pairs = prompts(min(requests, 16)), []
                for side in sides:
                    side(case, warm_up)
                for turn in range(rounds):
                    batch = prompts(requests)
                    runs = {side: side(case, batch) for side in sides[:: (-1) ** turn]}
                    pairs.append((runs[sides[0]], runs[sides[1]]))
            _report(name, pairs, requests * _LENGTH)


def _report(name: CaseName, pairs: Sequence[tuple[Run, Run]], tokens: int) -> None:
    median, goal = statistics.median, _CASES[name].goal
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


@dataclass(frozen=True)
class TinyModel:
    folder: str
    tokenizer: Tokenizer


@contextlib.contextmanager
def tiny_model() -> Iterator[TinyModel]:
    """For dummy weights. Its tokens are whole characters, so each one can make an event."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY, special_tokens=["</s>"], show_progress=False
    )
    tokenizer.train([str(_ROOT / "LICENSE")], trainer)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        settings = {"eos_token": "</s>", "chat_template": _TEMPLATE}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        yield TinyModel(folder, tokenizer)


def _settings(case: Case) -> dict[str, object]:
    return {"max_tokens": _LENGTH, "ignore_eos": True, **case.settings}


@contextlib.contextmanager
def _offline(model: TinyModel, python: Path, concurrency: int) -> Iterator[_Side]:
    def run(case: Case, prompts: Sequence[list[int]]) -> Run:
        print(json.dumps([prompts, _settings(case)]), file=process.stdin, flush=True)
        assert process.stdout is not None
        if not (line := process.stdout.readline()):
            raise TokenmillError(f"{python} ended with status {process.wait()}")
        return Run(*json.loads(line))

    options = json.dumps(_OPTIONS | {"max_num_seqs": concurrency})
    command = [str(python), "-m", "benchmarks.host_worker", model.folder, options]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=_ROOT) as process:
        yield run


@contextlib.contextmanager
def _streamed(model: TinyModel, python: Path, concurrency: int) -> Iterator[_Side]:
    def request(case: Case, seed: int, prompt: list[int]) -> bytes:
        body = _settings(case)
        body |= {"seed": seed, "stream": True, "stream_options": {"include_usage": True}}
        if case.path == _CHAT:  # With the template, it comes to about as many tokens.
            body["messages"] = [{"role": "user", "content": model.tokenizer.decode(prompt[:-20])}]
        else:
            body["prompt"] = prompt
        return encode_post(str(case.path), body)

    def cpu_seconds() -> float:
        parent = psutil.Process(server.process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in [parent, *parent.children(True)])

    def run(case: Case, prompts: Sequence[list[int]]) -> Run:
        requests = [request(case, *each) for each in enumerate(prompts)]
        cpu_began, client_began, began = cpu_seconds(), time.process_time(), time.perf_counter()
        replies = exchange(server.url, requests, concurrency)
        seconds, client = time.perf_counter() - began, time.process_time() - client_began
        cpu, pieces = cpu_seconds() - cpu_began, list(map(_text_pieces, replies))
        digest = hashlib.sha256(json.dumps(list(map("".join, pieces))).encode())
        return Run(seconds, cpu, digest.hexdigest(), sum(map(len, pieces)), client)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _OPTIONS.items()]
    with serving(model.folder, *flags, f"--max-num-seqs={concurrency}", python=python) as server:
        yield run


def _text_pieces(reply: bytearray) -> list[str]:
    """It raises unless the stream is whole."""
    *events, last, done = event_data(reply)
    usage = json.loads(last).get("usage", {})
    if done != b"[DONE]" or usage.get("completion_tokens") != _LENGTH:
        raise TokenmillError(f"a stream ended early, with {last!r}")
    choices = [json.loads(event)["choices"][0] for event in events]
    texts = (each["text"] if "text" in each else each["delta"].get("content") for each in choices)
    return list(filter(None, texts))


if __name__ == "__main__":
    try:
        app()
    except TokenmillError as error:
        sys.exit(f"error: {error}")
