import gzip
import json
import random
from pathlib import Path

import pytest

from tokenmill.bench.datasets import Sample, read_samples
from tokenmill.bench.files import DataError
from tokenmill.bench.workload import Request, Workload
from tokenmill.errors import ConfigError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TRACE = HEADER + "2023-11-16 23:59:59.5000000,1200,10\n2023-11-17 00:00:01.7500000,34,7\n"
TRACE_SAMPLES = [Sample(1200, 10, 0.0), Sample(34, 7, 2.25)]
QUESTIONS = '{"turns": ["Caf\u00e9?\u2028Yes", "more"]}\n{"turns": ["Why?"]}\n'


def conversation(*turns: tuple[str, str]) -> dict:
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


SHAREGPT = [
    conversation(("system", "s"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")),
    conversation(),
    conversation(("human", "unanswered")),
    conversation(("gpt", "a split conversation"), (" User", "e"), ("gpt", "f")),
]
FILES = {
    "azure": (TRACE, TRACE_SAMPLES),
    "mt-bench": (QUESTIONS, [Sample("Caf\u00e9?\u2028Yes"), Sample("Why?")]),
    "sharegpt": (json.dumps(SHAREGPT, indent=1), [Sample("a", "b"), Sample("e", "f")]),
    "sharegpt-lines": ("\n".join(map(json.dumps, SHAREGPT)), [Sample("a", "b"), Sample("e", "f")]),
}


def write(folder: Path, content: str | bytes) -> Path:
    path = folder / "data"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, kind, encoding, newline) -> None:
    text, expected = FILES[kind]
    assert read_samples(write(tmp_path, text.replace("\n", newline).encode(encoding))) == expected


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\n" + TRACE.replace(",", ";").replace(".", ",") + ";;\n",
        "My trace\n\n" + TRACE.replace(",", "\t"),
        TRACE.replace("1200", '"1,200"').replace(",10", ", 10.0"),
        TRACE.replace("1200", "1.2E+03").replace("-", "/"),
        TRACE + HEADER,
        '"Generated Tokens",id,timestamp,context_tokens\n'
        "7,b,2023-11-17T01:00:01.75+01:00,34\n10,a,2023-11-16T23:59:59.5Z,1200\n",
    ],
)
def test_a_trace_from_a_spreadsheet(tmp_path: Path, text: str) -> None:
    assert read_samples(write(tmp_path, text)) == TRACE_SAMPLES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("[]", "holds no requests"),
        (HEADER, "holds no requests"),
        ("a,b\n1,2\n", "has no header"),
        (gzip.compress(b"x", mtime=0), "gzip"),
        (QUESTIONS.encode() + b'{"turns": ["\xe9"]}', "line 3: not Unicode"),
        (QUESTIONS + '\n{"turns": ["x"\n', "line 4: not valid JSON"),
        (QUESTIONS + '{"turns": []}', 'line 3: "turns" must'),
        (QUESTIONS + "7", "line 3: expected a JSON object"),
        ('{"text": "x"}', "line 1: expected"),
        ('[\n{"conversations": []},\n{"conversations": [1]}]', "line 3: each message"),
        ('[\n{"conversations": []},', "line 2: the JSON list has no end"),
        (TRACE + "\n11/12/2023 10:00,1,1", "line 5: TIMESTAMP must"),
        (TRACE + "2023-11-17,1.200,1", "line 4: ContextTokens must be a whole number"),
        (TRACE + "2023-11-17,1,-1", "line 4: GeneratedTokens must be a whole number"),
        (TRACE + "2023-11-17,1,200,1", "line 4: expected 3 columns, found 4"),
        (TRACE + "2023-11-17,1", "line 4: expected 3 columns, found 2"),
    ],
)
def test_errors_name_the_file_and_the_line(tmp_path: Path, content, message: str) -> None:
    path = write(tmp_path, content)
    with pytest.raises(DataError, match=message) as caught:
        read_samples(path)
    assert str(path) in str(caught.value)


def test_skipped_conversations_are_reported(tmp_path: Path, caplog) -> None:
    read_samples(write(tmp_path, FILES["sharegpt-lines"][0]))
    assert "Skipped 2 conversations" in caplog.text
    assert "line 2" in caplog.text


def test_the_published_files() -> None:
    data = Path(__file__).parents[3] / "shared" / "data"
    if not data.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    trace = read_samples(data / "azure_trace" / "AzureLLMInferenceTrace_code.csv")
    assert (len(trace), trace[1]) == (8819, Sample(3180, 8, 0.052))
    assert len(read_samples(data / "mt_bench" / "question.jsonl")) == 80


def test_requests_that_do_not_fit_are_skipped_and_none_repeats(caplog) -> None:
    samples = [Sample("abcdef", "abcde"), Sample("abc", "ab"), Sample(4, 6, 1.5)]
    assert Workload().choose(samples, len, 10) == [
        Request("abc", 3, 2, None),
        Request(None, 4, 6, 1.5),
    ]
    assert "Skipped 1" in caplog.text
    with pytest.raises(DataError, match="no request fits"):
        Workload(output_len=8).choose(samples, len, 10)


def test_a_trace_keeps_its_order(tmp_path: Path) -> None:
    workload = Workload(dataset_path=write(tmp_path, TRACE))
    assert all(workload.samples(random.Random(seed)) == TRACE_SAMPLES for seed in range(9))


@pytest.mark.parametrize(
    "options",
    [{"num_prompts": 0}, {"dataset_name": "azure"}, {"dataset_path": Path("x"), "input_len": 5}],
)
def test_options_that_cannot_apply_are_refused(options: dict) -> None:
    with pytest.raises(ConfigError, match=next(iter(options)).replace("_", "-")):
        Workload(**options)
