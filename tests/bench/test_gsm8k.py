import json
from decimal import Decimal
from types import SimpleNamespace

import pytest

from tokenmill import CompletionOutput, RequestOutput
from tokenmill.bench import gsm8k
from tokenmill.bench.files import DataError
from tokenmill.cli.main import main


def write_problems(path, numbers) -> None:
    rows = ({"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in numbers)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("reply", "marked", "lenient"),
    [
        ("2 + 3 = 5\n#### 5", "5", "5"),
        ("#### $1,250.00.\nAnd 7 more\n#### 7", "1250", "1250"),
        ("####-3", "-3", "-3"),
        ("#### 0 of 4", "0", "0"),
        ("It takes 2, so 1,000.5 in all.", None, "1000.5"),
        ("She has 16-3", None, "3"),
        ("Either 1,2", None, "2"),
        ("No idea.", None, None),
    ],
)
def test_answers_are_read_as_numbers(reply, marked, lenient) -> None:
    assert gsm8k.marked_answer(reply) == (marked and Decimal(marked))
    assert gsm8k.lenient_answer(reply) == (lenient and Decimal(lenient))


@pytest.mark.parametrize(("correct", "total"), [(0, 20), (1, 29), (81, 263), (20, 20)])
def test_the_interval_ends_where_the_score_test_starts_to_reject(correct, total) -> None:
    low, high = gsm8k.wilson_interval(correct, total)
    assert 0 <= low < high <= 1
    for bound in (low, high):
        variance = bound * (1 - bound) / total
        assert (correct / total - bound) ** 2 == pytest.approx(1.959964**2 * variance, abs=1e-8)


def test_replies_are_scored() -> None:
    replies = [("#### 4", "stop"), ("It is 4", "length"), ("4\n#### 5", "stop"), ("", "stop")]
    outputs = [
        RequestOutput("", "", [], None, [CompletionOutput(0, text, [], None, None, reason)], True)
        for text, reason in replies
    ]
    llm = SimpleNamespace(generate=lambda *_, **__: outputs, model_config=SimpleNamespace(name="m"))
    report = gsm8k.evaluate(llm, [gsm8k.Problem("q", "", Decimal(4))] * 4, [], 9, False).to_json()
    assert (report["accuracy"], report["lenient_accuracy"], report["truncated"]) == (0.25, 0.5, 1)


@pytest.mark.parametrize(
    ("style", "ending"),
    [
        (
            "--no-apply-chat-template",
            "\nAnswer: Add.\n#### 5\n\nQuestion: What is 10 + 1?\nAnswer:",
        ),
        (
            "--apply-chat-template",
            "assistant\nAdd.\n#### 5<|im_end|>\n<|im_start|>user\n"
            "Question: What is 10 + 1?\nAnswer:<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_the_command_shares_five_examples(tiny_model, tmp_path, style, ending) -> None:
    write_problems(tmp_path / "train.jsonl", range(7))
    write_problems(tmp_path / "test.jsonl", [0, 10, 11, 12, 13])
    flags = f"--data {tmp_path}/test.jsonl --limit 3 --max-tokens 2 --output-json {tmp_path}/out"
    main(["eval", "gsm8k", tiny_model, style, *flags.split()])
    report = json.loads((tmp_path / "out").read_text())
    assert [reply["answer"] for reply in report["replies"]] == ["11", "12", "13"]
    assert report["prompt"].endswith(ending)
    assert report["prompt"].count("Question:") == 6
    assert report["total_cached_tokens"] >= 2 * 80


def test_faults_in_the_data_are_named(tmp_path) -> None:
    path = tmp_path / "test.jsonl"
    write_problems(path, [1])
    with pytest.raises(DataError, match="give --train-data"):
        gsm8k.read_examples(None, path, 5)
    with pytest.raises(DataError, match="too few for 5 shots"):
        gsm8k.read_examples(path, path, 5)
    path.write_text(path.read_text() + '{"question": "q", "answer": "3"}')
    with pytest.raises(DataError, match=r"test\.jsonl, line 2: .answer. must end"):
        gsm8k.read_problems(path)
