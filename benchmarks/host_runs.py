"""Timed runs of a model so small that only the host counts, offline and streamed."""

import contextlib
import hashlib
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.light_client import encode_post, event_data, exchange
from benchmarks.serving import serving
from tokenmill.errors import TokenmillError


class Case(NamedTuple):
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


Side: TypeAlias = Callable[[Case, Sequence[list[int]]], Run]

ROOT = Path(__file__).resolve().parent.parent
CHAT = "/v1/chat/completions"
LENGTH = 128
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
    tokenizer.train([str(ROOT / "LICENSE")], trainer)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(f"{folder}/tokenizer.json")
        settings = {"eos_token": "</s>", "chat_template": _TEMPLATE}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        yield TinyModel(folder, tokenizer)


def random_prompts(generator: random.Random, count: int) -> list[list[int]]:
    """Draw new ones for each run, so that none hits the prefix cache."""
    return [generator.choices(range(1, _VOCABULARY), k=LENGTH) for _ in range(count)]


def _settings(case: Case) -> dict[str, object]:
    return {"max_tokens": LENGTH, "ignore_eos": True, **case.settings}


@contextlib.contextmanager
def offline(model: TinyModel, python: Path, concurrency: int, **more: str) -> Iterator[Side]:
    def run(case: Case, prompts: Sequence[list[int]]) -> Run:
        print(json.dumps([prompts, _settings(case)]), file=process.stdin, flush=True)
        assert process.stdout is not None
        if not (line := process.stdout.readline()):
            raise TokenmillError(f"{python} ended with status {process.wait()}")
        return Run(*json.loads(line))

    options = json.dumps(_OPTIONS | more | {"max_num_seqs": concurrency})
    command = [str(python), "-m", "benchmarks.host_worker", model.folder, options]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT) as process:
        yield run


@contextlib.contextmanager
def streamed(model: TinyModel, python: Path, concurrency: int, **more: str) -> Iterator[Side]:
    def request(case: Case, seed: int, prompt: list[int]) -> bytes:
        body = _settings(case)
        body |= {"seed": seed, "stream": True, "stream_options": {"include_usage": True}}
        if case.path == CHAT:  # With the template, it comes to about as many tokens.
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

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (_OPTIONS | more).items()]
    with serving(model.folder, *flags, f"--max-num-seqs={concurrency}", python=python) as server:
        yield run


def _text_pieces(reply: bytearray) -> list[str]:
    """It raises unless the stream is whole."""
    *events, last, done = event_data(reply)
    usage = json.loads(last).get("usage", {})
    if done != b"[DONE]" or usage.get("completion_tokens") != LENGTH:
        raise TokenmillError(f"a stream ended early, with {last!r}")
    choices = [json.loads(event)["choices"][0] for event in events]
    texts = (each["text"] if "text" in each else each["delta"].get("content") for each in choices)
    return list(filter(None, texts))
