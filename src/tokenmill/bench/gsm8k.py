"""`tokenmill eval gsm8k`: grade-school word problems (Cobbe et al. 2021), few-shot and greedy."""

import math
import re
import statistics
import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from tokenmill import LLM, ChatPrompt, SamplingParams
from tokenmill.bench.files import DataError, json_records, read_text
from tokenmill.bench.report import Figure, Report
from tokenmill.config.json import Json

_NUMBER = r"(?<![\d.])(-?\$?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|\.\d+))"
_MARKED_NUMBER = re.compile(rf"####\s*{_NUMBER}")
_Z_95 = statistics.NormalDist().inv_cdf(0.975)


class Problem(NamedTuple):
    question: str
    solution: str
    answer: Decimal


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for fields, where in json_records(read_text(path), path):
        question, solution = fields.get("question"), fields.get("answer")
        if not (isinstance(question, str) and question.strip() and isinstance(solution, str)):
            raise DataError(f'{where}: a problem needs "question" and "answer" as strings')
        answer = marked_answer(solution)
        if answer is None:
            raise DataError(f'{where}: "answer" must end with "#### " and a number')
        problems.append(Problem(question.strip(), solution.strip(), answer))
    if not problems:
        raise DataError(f"{path} holds no problems")
    return problems


def read_examples(path: Path | None, beside: Path, count: int) -> list[Problem]:
    """The first problems of `path`, or else of the training file that lies beside the test set."""
    if count == 0:
        return []
    path = path or min(beside.parent.glob("train*.jsonl"), default=None)
    if path is None:
        raise DataError(f"there is no train*.jsonl beside {beside}; give --train-data")
    examples = read_problems(path)[:count]
    if len(examples) < count:
        raise DataError(f"{path} has {len(examples)} problems, too few for {count} shots")
    return examples


def marked_answer(text: str) -> Decimal | None:
    """The number after the first `####`, which is how the data set gives its answers."""
    match = _MARKED_NUMBER.search(text)
    return _value(match[1]) if match else None


def lenient_answer(text: str) -> Decimal | None:
    """The marked answer if there is one, or else the last number."""
    marked, numbers = marked_answer(text), re.findall(_NUMBER, text)
    return _value(numbers[-1]) if marked is None and numbers else marked


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% interval of a proportion. It holds near 0, unlike the normal approximation."""
    centre = correct + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(correct * (total - correct) / total + _Z_95**2 / 4)
    scale = total + _Z_95**2
    return max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)


def text_prompt(examples: Sequence[Problem], question: str) -> str:
    """The examples come first and never change, so the prefix cache computes them once."""
    shots = (f"Question: {shot.question}\nAnswer: {shot.solution}\n\n" for shot in examples)
    return f"{''.join(shots)}Question: {question}\nAnswer:"


def chat_prompt(examples: Sequence[Problem], question: str) -> ChatPrompt:
    messages = []
    for shot in examples:
        messages.append({"role": "user", "content": f"Question: {shot.question}\nAnswer:"})
        messages.append({"role": "assistant", "content": shot.solution})
    return ChatPrompt([*messages, {"role": "user", "content": f"Question: {question}\nAnswer:"}])


def evaluate(
    llm: LLM, problems: Sequence[Problem], examples: Sequence[Problem], max_tokens: int, chat: bool
) -> Report:
    build_prompt = chat_prompt if chat else text_prompt
    outputs = llm.generate(
        [build_prompt(examples, problem.question) for problem in problems],
        SamplingParams(temperature=0, max_tokens=max_tokens, stop=["Question:"]),
        use_tqdm=sys.stderr.isatty(),
    )
    replies = [output.outputs[0] for output in outputs]
    figures = [
        Figure("problems", "Problems", len(problems), ","),
        Figure(
            "truncated", "Replies cut off", sum(r.finish_reason == "length" for r in replies), ","
        ),
    ]
    for key, label, extract in (
        ("accuracy", "Accuracy, by the number after ####", marked_answer),
        ("lenient_accuracy", "Accuracy, or else by the last number", lenient_answer),
    ):
        correct = sum(extract(r.text) == p.answer for r, p in zip(replies, problems, strict=True))
        low, high = wilson_interval(correct, len(problems))
        figures += (
            Figure(key, label, correct / len(problems), ".2%"),
            Figure(f"{key}_low", "  95% interval, from", low, ".2%"),
            Figure(f"{key}_high", "  to", high, ".2%"),
        )
    transcript: list[Json] = [
        {"question": problem.question, "answer": str(problem.answer), "reply": reply.text}
        for problem, reply in zip(problems, replies, strict=True)
    ]
    cached = sum(output.num_cached_tokens for output in outputs)
    return Report(
        f"GSM8K, {len(examples)}-shot{', as a chat' if chat else ''}: {llm.model_config.name}",
        figures,
        details={"total_cached_tokens": cached, "prompt": outputs[0].prompt, "replies": transcript},
    )


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))
