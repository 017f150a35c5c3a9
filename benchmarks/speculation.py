"""Speculation on against off: `python -m benchmarks.speculation CASE... --mt-bench F --gsm8k F`.

Both engines are loaded side by side, and take turns on each group of prompts. The time runs from
the call to the last token, prompts included, and end-of-sequence tokens are honoured.
"""

import inspect
import textwrap
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, assert_never

import cyclopts

from tokenmill import LLM, SamplingParams
from tokenmill.bench.datasets import read_samples
from tokenmill.bench.gsm8k import read_problems
from tokenmill.config.choices import Quantization

CaseName: TypeAlias = Literal["edit", "gsm8k", "mt-bench", "unpredictable", "crowd"]

_SETTINGS = "\n".join(
    f"{name}:\n  port: {8000 + 7 * index}\n  replicas: {index % 3 + 1}\n  owner: team-{name[0]}"
    for index, name in enumerate(["billing", "search", "gateway", "mailer", "reports", "archive"])
)
_PROSE = (
    "The lighthouse stands on a rock two miles from the harbour. It was built in 1871, after three "
    "ships were lost in one winter, and its lamp burned oil untill the cable came. The last keeper "
    "left in 1962. Since then a boat has called twice a year to clean the lens, paint the rails "
    "and chase the gulls from the gallery. Visitors may land in summer when the sea is calm, but "
    "they must climb all ninety steps, and there is nothing to eat or drink at the top."
)


@dataclass(frozen=True)
class Case:
    groups: Sequence[Sequence[str]]
    """The prompts of a group run together."""
    params: SamplingParams


def build(name: CaseName, mt_bench: Path, problems: Path, count: int) -> Case:
    samples = read_samples(mt_bench, "mt-bench")
    questions = [str(samples[11 * index % len(samples)].prompt) for index in range(32)]
    greedy = SamplingParams(temperature=0, max_tokens=192)
    match name:
        case "edit":
            code = inspect.getsource(textwrap.indent)
            edits = [
                f"Rename `prefix` to `margin` in this function. Reply with all the code.\n\n{code}",
                f"Correct the spelling in this text, and change nothing else.\n\n{_PROSE}",
                f"Set the port of search to 9000. Reply with the whole file.\n\n{_SETTINGS}",
            ]
            return Case([[edit] for edit in edits], SamplingParams(temperature=0, max_tokens=256))
        case "gsm8k":
            return Case([[p.question] for p in read_problems(problems)[:count]], greedy)
        case "mt-bench":
            return Case([[question] for question in questions[:count]], greedy)
        case "unpredictable":
            hot = SamplingParams(temperature=2, seed=0, max_tokens=96)
            return Case([[question] for question in questions[:count]], hot)
        case "crowd":
            return Case([questions], SamplingParams(temperature=0, max_tokens=64))
        case _:
            assert_never(name)


def compare(plain: LLM, drafting: LLM, case: Case) -> str:
    seconds, tokens, before = {plain: 0.0, drafting: 0.0}, 0, drafting.stats()
    for index, group in enumerate(case.groups):
        chats = [[{"role": "user", "content": prompt}] for prompt in group]
        replies = []
        for llm in (plain, drafting)[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            outputs = llm.chat(chats, case.params, use_tqdm=False)
            seconds[llm] += time.perf_counter() - start
            replies.append([output.outputs[0].token_ids for output in outputs])
        if replies[0] != replies[1]:
            raise SystemExit("speculation changed a reply")
        tokens += sum(map(len, replies[0]))
    after = drafting.stats()
    return (
        f"{tokens} tokens at {tokens / seconds[plain]:.1f} and {tokens / seconds[drafting]:.1f} a "
        f"second: {seconds[plain] / seconds[drafting]:.2f}x, with "
        f"{after.num_accepted_tokens - before.num_accepted_tokens} of "
        f"{after.num_draft_tokens - before.num_draft_tokens} drafted tokens accepted"
    )


def main(
    *cases: CaseName,
    mt_bench: Path,
    gsm8k: Path,
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    quantization: Quantization | None = None,
    draft: str | None = None,
    length: int = 8,
    count: int = 6,
) -> None:
    """Time each case with n-gram lookup, or with `draft` at int8."""
    config: Mapping[str, object] = (
        {"model": draft, "quantization": "int8"} if draft else {"method": "ngram"}
    )
    speculation = {**config, "num_speculative_tokens": length}
    with (
        LLM(model, quantization=quantization, enable_prefix_caching=False) as plain,
        LLM(
            model,
            quantization=quantization,
            enable_prefix_caching=False,
            speculative_config=speculation,
        ) as drafting,
    ):
        for llm in (plain, drafting):
            llm.generate("Hello", SamplingParams(max_tokens=2), use_tqdm=False)
        for name in cases:
            result = compare(plain, drafting, build(name, mt_bench, gsm8k, count))
            print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
