"""The workloads, built from public data as token ids, so that every engine does the same work."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, assert_never

from benchmarks.job import Batch
from tokenmill.bench import gsm8k
from tokenmill.bench.datasets import read_samples
from tokenmill.bench.files import DataError, read_text
from tokenmill.frontend.text.tokenizer import Tokenizer

WorkloadName: TypeAlias = Literal["decode", "prefill", "batch", "shared", "stream", "long", "agent"]


@dataclass(frozen=True, kw_only=True)
class Data:
    """Only the files that the chosen workloads use are needed."""

    mt_bench: Path | None = None
    """MT-Bench's question.jsonl, for `decode` and `batch`."""

    text: Path | None = None
    """WikiText-2's test.txt, for `prefill`, `long` and `agent`."""

    gsm8k: Path | None = None
    """GSM8K's test.jsonl, with train*.jsonl beside it, for `shared`."""


def build(name: WorkloadName, data: Data, tokenizer: Tokenizer) -> list[Batch]:
    def given(path: Path | None, flag: str) -> Path:
        if path is None:
            raise DataError(f"the workload {name} needs --{flag}")
        return path

    def questions(count: int) -> list[list[int]]:
        # Steps of 7 reach every category of MT-Bench, whose file is sorted by them.
        samples = read_samples(given(data.mt_bench, "mt-bench"), "mt-bench")
        texts = [samples[7 * i % len(samples)].prompt for i in range(count)]
        if len(set(texts)) < count:
            raise DataError(f"{data.mt_bench} does not give {count} different questions")
        chats = ([{"role": "user", "content": text}] for text in texts)
        return [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]

    def article(length: int) -> list[int]:
        text = read_text(given(data.text, "text"))[: 16 * length]
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) < length:
            raise DataError(f"{data.text} has fewer than {length} tokens")
        return ids[:length]

    match name:
        case "decode":
            return [Batch(name, questions(1), [128])]
        case "prefill":
            return [Batch(name, [article(1024)], [1])]
        case "batch":
            return [Batch(name, questions(32), [48 + 16 * (i % 5) for i in range(32)])]
        case "shared":
            path = given(data.gsm8k, "gsm8k")
            problems, examples = gsm8k.read_problems(path)[:16], gsm8k.read_examples(None, path, 5)
            texts = [gsm8k.text_prompt(examples, problem.question) for problem in problems]
            prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            return [Batch(name, prompts, [48] * len(prompts))]
        case "stream":
            # With a prompt of one token, every step is a decode step.
            return [Batch(name, [tokenizer.encode("The", add_special_tokens=False)[:1]], [128])]
        case "long":
            # The second batch finds all but its last token cached, so it times decoding alone.
            ids = article(7001)
            return [Batch("long prefill", [ids[:-1]], [1]), Batch("long decode", [ids], [128])]
        case "agent":
            # Every passage is another part of the text, as the results of an agent's tools differ.
            ids = article(2000 + 8 * 4 * 500)
            system, passages = ids[:2000], [ids[i : i + 500] for i in range(2000, len(ids), 500)]
            first, *later = [passages[i : i + 4] for i in range(0, len(passages), 4)]
            return [Batch(name, [system + passage for passage in first], [40] * 4, later)]
        case _:
            assert_never(name)
