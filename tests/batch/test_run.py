"""`tokenmill run-batch`, against the same requests over HTTP."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.support.server import running_server, wait_until
from tokenmill.batch import run, window
from tokenmill.cli.main import main
from tokenmill.engine.core import EngineCore
from tokenmill.errors import EngineStoppedError

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SMALL = ["--num-threads", "1", "--kv-cache-memory-bytes", "16M", "--served-model-name", "tiny"]


def request(custom_id, url=COMPLETE, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "tiny", **body}}


def completions(count, **body):
    body = {"max_tokens": 2} | body
    return [request(f"r{n}", prompt=f"Number {n}", seed=n, **body) for n in range(count)]


class Batch:
    def __init__(self, model, folder, capsys):
        self.source, self.target, self._capsys = folder / "in.jsonl", folder / "out.jsonl", capsys
        self.command = ["run-batch", "--model", model, *SMALL]
        self.command += ["-i", str(self.source), "-o", str(self.target)]

    def write(self, lines):
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        self.source.write_text("\n".join(texts) + "\n", errors="surrogateescape")

    def run(self, *flags):
        main([*self.command, *flags])
        return [json.loads(line) for line in self.target.read_text().splitlines()]

    def refusal(self, *flags):
        with pytest.raises(SystemExit) as exit_:
            self.run(*flags)
        assert exit_.value.code == 1
        return self._capsys.readouterr().err


@pytest.fixture
def batch(tiny_model, tmp_path, capsys):
    return Batch(tiny_model, tmp_path, capsys)


def answers(records):
    return [(record["custom_id"], record["response"]["body"]["choices"]) for record in records]


def test_records_hold_what_the_server_answers(batch, tiny_model):
    messages = [{"role": "user", "content": "Hello"}]
    choice = {"structured_outputs": {"choice": ["yes", "no"]}}
    requests = [
        request("long", CHAT, messages=messages, seed=1, max_tokens=30, logprobs=True),
        request(7, prompt=["One\u2028", "Two"], n=2, seed=2, echo=True, max_tokens=1),
        request("choice", CHAT, messages=messages, seed=3, **choice),
        request("refused", CHAT, messages=[{"role": "user", "content": 5}]),
    ]
    batch.write(requests)
    *records, refused = batch.run()
    with running_server(tiny_model) as server:
        assert answers(records) == [
            (each["custom_id"], server.post(each["url"], **each["body"])["choices"])
            for each in requests[:-1]
        ]
        assert refused["response"]["body"]["error"] == server.refusal(CHAT, **requests[-1]["body"])
    assert {(record["response"]["status_code"], record["error"]) for record in records} == {
        (200, None)
    }
    ChatCompletion.model_validate(records[0]["response"]["body"])
    Completion.model_validate(records[1]["response"]["body"])


def test_embeddings_and_scores_equal_the_servers(batch, tiny_model):
    requests = [
        request("e", "/v1/embeddings", input=["One", "Two"]),
        request("s", "/v1/score", text_1="One", text_2=["One", "Two"]),
    ]
    batch.write([*requests, *completions(1)])
    *records, refused = batch.run("--runner", "pooling")
    with running_server(tiny_model, runner="pooling") as server:
        expected = [server.post(each["url"], **each["body"])["data"] for each in requests]
    assert [record["response"]["body"]["data"] for record in records] == expected
    CreateEmbeddingResponse.model_validate(records[0]["response"]["body"])
    assert refused["response"]["status_code"] == 400


def test_a_text_that_is_too_long_is_cut_on_request(batch):
    batch.write([request("e", "/v1/embeddings", input="word " * 99)])
    flags = "--task", "embed", "--max-model-len", "16"
    assert "no request succeeded" in batch.refusal(*flags)
    (record,) = batch.run(*flags, "--auto-truncate", "--retry-failed")
    assert record["response"]["body"]["usage"]["prompt_tokens"] == 16


def test_each_bad_line_gets_a_record_and_the_rest_is_answered(batch, caplog):
    first, last = completions(2)
    bad = [
        ('{"custom_id": "torn", "url', None, 400, "not valid JSON"),
        ("[1]", None, 400, "must be a JSON object"),
        ("[" * 1000, None, 400, "not valid JSON"),
        ('{"custom_id": "caf\udce9"}', None, 400, "not Unicode text"),
        (request("big", prompt="x" * 30_000), None, 413, "more than 20000 characters"),
        (request(None, prompt="x"), None, 400, "custom_id is required"),
        (request(["x"], prompt="x"), None, 400, "custom_id should be a string"),
        (first, "r0", 400, "already used on line 1"),
        (request("url", "/v1/images"), "url", 404, "'/v1/images' is not supported"),
        (request("get") | {"method": "GET"}, "get", 405, "method should be"),
        (request("body") | {"body": "x"}, "body", 400, "body should be an object"),
        (request("none"), "none", 400, "prompt is required"),
        (request("long", prompt="word " * 3000), "long", 400, "2048"),
        (request("stream", prompt="x", stream=True), "stream", 400, "stream must be false"),
        (request("model", prompt="x", model="gpt-4o"), "model", 404, "does not exist"),
    ]
    batch.write([first, "", *(line for line, *_ in bad), last])
    head, *errors, tail = batch.run("--max-body-bytes", "20k")
    assert [(each["custom_id"], each["error"]) for each in (head, tail)] == [
        ("r0", None),
        ("r1", None),
    ]
    for number, (record, (_, custom_id, status, text)) in enumerate(
        zip(errors, bad, strict=True), 3
    ):
        assert (record["custom_id"], record["response"]["status_code"]) == (custom_id, status)
        assert record["error"]["line"] == number
        assert record["error"]["message"].startswith(f"line {number}: ")
        assert text in record["error"]["message"]
    assert batch.run("--max-body-bytes", "20k") == [head, *errors, tail]
    assert caplog.text.count("17 records, of which 15 are errors. The first is for line 3") == 2


def test_a_small_queue_refuses_only_what_it_could_never_hold(batch):
    batch.write([*completions(12, n=3), request("many", prompt="x", n=6)])
    *records, many = batch.run("--max-num-queued-reqs", "5")
    assert [len(choices) for _, choices in answers(records)] == [3] * 12
    assert "max_num_queued_reqs" in many["error"]["message"]


def test_a_slow_request_holds_back_only_a_bounded_number_of_records(batch, monkeypatch):
    started, seen_by_first = [], []

    async def answer(served, call):
        started.append(call)
        if len(started) == 1:
            await asyncio.sleep(0.3)
            seen_by_first.append(len(started))
        return {"choices": "x" * 10_000}

    monkeypatch.setattr(window, "answer", answer)
    monkeypatch.setattr(window, "MAX_BYTES", 100_000)
    batch.write(completions(100))
    assert [record["custom_id"] for record in batch.run()] == [f"r{n}" for n in range(100)]
    assert 1 < seen_by_first[0] <= 11


def test_a_killed_run_resumes_and_a_second_run_is_refused_meanwhile(batch):
    batch.write(completions(40))
    command = [sys.executable, "-m", "tokenmill", *batch.command, "--max-num-seqs", "1"]
    command[command.index("-i") + 1] = "/dev/stdin"  # It stays open, so the run cannot end.
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:
        try:
            process.stdin.write(batch.source.read_bytes())
            wait_until(lambda: batch.target.exists() and b"\n" in batch.target.read_bytes(), 200)
            assert "another run is writing" in batch.refusal()
        finally:
            process.kill()
    before = batch.target.read_bytes().rpartition(b"\n")[0]
    resumed = batch.run()
    assert batch.target.read_bytes().startswith(before)
    batch.target.unlink()
    assert answers(resumed) == answers(batch.run())


def test_a_pipe_that_stays_open_gets_its_answers(batch):
    reader, writer = os.pipe()

    def converse():
        with os.fdopen(writer, "w", buffering=1) as pipe:
            for count, line in enumerate(completions(3), 1):
                print(json.dumps(line), file=pipe)
                wait_until(lambda n=count: batch.target.read_bytes().count(b"\n") == n)

    batch.target.touch()
    with ThreadPoolExecutor() as pool, os.fdopen(reader):
        conversation = pool.submit(converse)
        assert len(batch.run("-i", f"/dev/fd/{reader}")) == 3
        conversation.result()


def test_a_run_resumes_from_a_record_torn_anywhere(batch, monkeypatch):
    batch.write(completions(3))
    expected, whole = answers(batch.run()), batch.target.read_bytes()
    second = whole.index(b"\n") + 1
    for torn in (whole[:5], whole[: second - 1], whole[: second + 90] + bytes(9), whole[:-1]):
        batch.target.write_bytes(torn)
        assert answers(batch.run()) == expected
    batch.write(completions(4))
    assert answers(batch.run())[:-1] == expected
    monkeypatch.delattr(run, "AsyncLLM")  # With nothing left to do, no model is loaded.
    batch.source.write_text(batch.source.read_text().replace("\n", "\r\n\r\n"), "utf-16")
    assert len(batch.run()) == 4


def test_records_from_before_images_were_taken_resume(batch, tiny_model):
    """Their ids knew of no processor settings, and of a long line only its start."""
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 900}}
    long = request("long", CHAT, messages=[{"role": "user", "content": [image]}])
    lines = [json.dumps(completions(1)[0]), "  " + json.dumps(long), json.dumps(completions(2)[1])]
    batch.write(lines)
    stored = ""
    for place, error in enumerate([None, {"message": "too long"}]):
        facts = f"{(tiny_model, None)!r}\n{place}\n{lines[place][:501].strip()}"
        digest = hashlib.sha256(facts.encode()).hexdigest()[:32]
        stored += f'{{"id":"batch_req_{digest}","error":{json.dumps(error)}}}\n'
    flags = "--max-body-bytes", "500", "--mm-processor-kwargs", '{"max_pixels": 9}'
    for output, more, cause in [
        (stored, (), "too long"),
        (stored[:-3], (), "takes no image"),
        (stored, ("--retry-failed",), "takes no image"),
    ]:
        batch.target.write_text(output)
        first, second, third = batch.run(*flags, *more)
        assert first == json.loads(stored.splitlines()[0])
        assert cause in second["error"]["message"]
        assert third["response"]["status_code"] == 200


def test_an_output_that_is_not_this_runs_is_left_as_it_is(batch):
    requests = completions(3)
    batch.write(requests)
    batch.run()
    whole = batch.target.read_bytes()
    first, second, third = whole.splitlines(keepends=True)
    for lines, output, flags, where in [
        (requests[:2], whole, (), 3),
        (completions(3, max_tokens=3), whole[:-9], (), 1),
        (requests, first, ("--revision", "other"), 1),
        (requests, first + third + first, (), 3),
        (requests[1:], first[:-1], (), 1),
        (requests[:2], whole, ("--retry-failed",), 3),
        (requests, first + second[:80] + b"\n" + third, (), 2),
        (requests, b"My only copy of some notes", (), 1),
    ]:
        batch.write(lines)
        batch.target.write_bytes(output)
        assert f"line {where} of {batch.target} is not" in batch.refusal(*flags)
        assert batch.target.read_bytes() == output


def test_bad_paths_are_refused_and_the_input_is_kept(batch):
    assert "cannot read" in batch.refusal()
    assert not batch.target.exists()
    batch.write(completions(1))
    before = batch.source.read_bytes()
    os.link(batch.source, batch.target)
    assert "both the input and the output" in batch.refusal()
    assert batch.source.read_bytes() == before
    batch.command[-1] = str(batch.source / "below")
    assert "cannot write" in batch.refusal()
    batch.command[-1] = "s3://bucket/out"
    assert "must be a path" in batch.refusal()


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_a_full_disk_stops_the_run(batch):
    batch.write(completions(30))
    batch.command[-1] = "/dev/full"
    assert "No space left on device; the same command resumes" in batch.refusal()


def test_a_failed_engine_leaves_its_requests_for_the_next_run(batch, monkeypatch):
    batch.write(completions(3))
    with monkeypatch.context() as patch:
        patch.setattr(EngineCore, "step", lambda self: 1 / 0)
        assert "engine" in batch.refusal()
    assert [record["error"] for record in batch.run()] == [None] * 3


def test_a_line_that_gets_a_503_is_left_for_the_next_run(batch, monkeypatch):
    unlucky, asked = {"Number 1", "Number 3"}, []

    async def answer(served, call):
        asked.append(call.body["prompt"])
        if call.body["prompt"] in unlucky:
            raise EngineStoppedError("its replica died")
        return {"choices": call.body["prompt"]}

    def stored():
        return [json.loads(line)["custom_id"] for line in batch.target.read_text().splitlines()]

    monkeypatch.setattr(window, "answer", answer)
    batch.write(completions(5))
    assert "could not serve 2 of the requests" in batch.refusal()
    assert stored() == ["r0", "r2", "r4"]

    unlucky.remove("Number 1")
    with monkeypatch.context() as patch:
        patch.setattr(run.Journal, "sort", lambda self: None)  # As if it were killed before that.
        assert "could not serve 1 of" in batch.refusal()
    assert stored() == ["r0", "r2", "r4", "r1"]

    unlucky.clear()
    asked.clear()
    batch.target.chmod(0o640)
    assert answers(batch.run()) == [(f"r{n}", f"Number {n}") for n in range(5)]
    assert asked == ["Number 3"]
    assert batch.target.stat().st_mode & 0o777 == 0o640
    assert sorted(batch.target.parent.iterdir()) == [batch.source, batch.target]


def test_a_run_in_which_nothing_succeeds_fails_and_can_be_retried(batch):
    batch.write(completions(2, model="gpt-4o"))
    assert "no request succeeded" in batch.refusal()
    assert "--retry-failed" in batch.refusal("--served-model-name", "gpt-4o")
    records = batch.run("--served-model-name", "gpt-4o", "--retry-failed")
    assert [(each["custom_id"], each["error"]) for each in records] == [("r0", None), ("r1", None)]


def test_mended_lines_are_retried_and_the_answers_kept(batch, tmp_path):
    batch.target.symlink_to(tmp_path / "elsewhere.jsonl")
    first, second, third = completions(3)
    batch.write([request("r0"), second, "{", third])
    _, kept, _, last = batch.run("--disable-log-requests", "--enable-auto-tool-choice")
    batch.write([first, second, "{", third])
    assert "--retry-failed drops it" in batch.refusal()
    mended, *rest = batch.run("--retry-failed")
    assert (mended["custom_id"], mended["error"]) == ("r0", None)
    assert (rest[0], rest[1]["error"]["line"], rest[2]) == (kept, 3, last)
    assert batch.target.is_symlink()


def test_a_terminal_gets_a_progress_bar(batch, monkeypatch, capsys):
    batch.write(completions(3))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    batch.run()
    assert "3/3" in capsys.readouterr().err
