"""`bench serve` against a mock of an OpenAI-compatible server on loopback."""

import json
import random
import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tokenizers import Tokenizer

from tokenmill.bench.client import Client, Reply, ServerError
from tokenmill.bench.serving import Load, Run, run_load, summarize
from tokenmill.bench.workload import Request, Workload
from tokenmill.cli.main import main
from tokenmill.errors import ConfigError

CHAT = "/v1/chat/completions"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.respond(200, [json.dumps({"data": [{"id": "mock", "max_model_len": 500}]})])

    def do_POST(self) -> None:
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append((self.path, self.headers["Authorization"], body))
        if body["model"] != "mock":
            return self.respond(404, [json.dumps({"error": {"message": "no such model"}})])
        is_probe = len(server.seen) == 1
        if server.gate and not is_probe:
            server.gate.wait(10)
        if self.path == CHAT:
            choices = [{"delta": {"role": "assistant", "content": ""}}]
            choices += [{"delta": {"content": "é"}}] * body["max_tokens"]
        else:
            choices = [{"text": "é"}] * body["max_tokens"]
        events = [{"choices": [choice]} for choice in choices]
        if body["max_tokens"] == 13:
            events.append({"error": {"message": "unlucky"}})
        if body["max_tokens"] != 17:
            events.append({"choices": [{"finish_reason": "length"}]})
            usage = {"prompt_tokens": 11, "completion_tokens": body["max_tokens"]}
            events.append({"choices": [], "usage": usage})
        lines = [f"data: {json.dumps(event)}\r\n\r\n" for event in events]
        return self.respond(200, [": a comment\n\n", *lines])

    def respond(self, status: int, texts: list[str]) -> None:
        """Chunks of the transfer end in the middle of events."""
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        data = "".join(texts).encode()
        for chunk in [*(data[i : i + 29] for i in range(0, len(data), 29)), b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_: object) -> None:
        pass


@pytest.fixture
def server() -> Iterator[ThreadingHTTPServer]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.gate = [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # A client leaves as soon as it reads an error.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_command_reports_what_the_server_sent(server, tmp_path, capsys) -> None:
    result, plot = tmp_path / "result.json", tmp_path / "plot.png"
    flags = f"--base-url {server.url}/v1/ --num-prompts 4 --random-output-len 5 --api-key key"
    flags += f" --endpoint {CHAT} --temperature 0.7 --top-p 0.9 --request-rate inf"
    flags += f' --extra-body {{"top_k":3}} --output-json {result} --plot {plot}'
    main(["bench", "serve", *flags.split()])
    report = json.loads(result.read_text(), parse_constant=pytest.fail)
    counts = [report[key] for key in ("completed", "total_input_tokens", "total_output_tokens")]
    assert counts == [4, 44, 20]
    assert "Inter-token latency" in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")
    path, authorization, body = server.seen[-1]
    assert (path, authorization) == (CHAT, "Bearer key")
    assert (body["top_p"], body["top_k"], body["ignore_eos"]) == (0.9, 3, True)


@pytest.mark.parametrize("endpoint", ["/v1/completions", CHAT])
def test_only_chunks_with_text_are_timed(server, endpoint: str) -> None:
    body = Load(endpoint=endpoint).body("mock", "Hi", 3)
    assert len(Client(server.url, None, 10).stream(endpoint, body).chunk_times) == 3


def test_random_prompts_have_their_length_and_their_prefix(server, tiny_model: str) -> None:
    workload = Workload(num_prompts=5, input_len=200, prefix_len=50, output_len=1)
    run_load(Client(server.url, None, 10), None, workload, Load(), 0)
    tokenizer = Tokenizer.from_file(f"{tiny_model}/tokenizer.json")
    prompts = [tuple(tokenizer.encode(" " + body["prompt"]).ids) for *_, body in server.seen[1:]]
    assert {len(prompt) for prompt in prompts} == {250}
    assert (len({prompt[:50] for prompt in prompts}), len(set(prompts))) == (1, 5)


def test_concurrency_is_reached_and_never_passed(server) -> None:
    arrived = []
    server.gate = threading.Barrier(3, lambda: arrived.append(len(server.seen) - 1))
    workload = Workload(num_prompts=9, output_len=2)
    run = run_load(Client(server.url, None, 10), None, workload, Load(max_concurrency=3), 0)
    assert (arrived, run.errors) == ([3, 6, 9], {})


def test_failed_requests_are_counted_and_fail_the_command(server, tmp_path, capsys) -> None:
    trace, result = tmp_path / "trace.csv", tmp_path / "result.json"
    rows = (f"2024-01-01 00:00:00,8,{count}\n" for count in (4, 13, 600, 17, 13))
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))
    flags = f"--base-url {server.url} --dataset-path {trace} --output-json {result}"
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "serve", *flags.split()])
    assert "3 of 4 requests failed" in capsys.readouterr().err
    report = json.loads(result.read_text())
    assert (report["completed"], report["failed"], report["total_output_tokens"]) == (1, 3, 4)
    assert sorted(message.split()[-1] for message in report["errors"]) == ["early", "unlucky"]


def test_a_refusal_stops_the_run_at_once(server) -> None:
    with pytest.raises(ServerError, match="HTTP 404: no such model"):
        run_load(Client(server.url, None, 10), "other", Workload(), Load(), 0)
    assert len(server.seen) == 1


def test_a_server_that_is_down_is_named() -> None:
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ServerError, match=f"{url}/v1/models: .*refused"):
            Client(url, None, 10).models()


def test_the_figures_of_a_run() -> None:
    usage = {"prompt_tokens": 7, "completion_tokens": 5}
    replies = [
        Reply([0.1, 0.2, 0.5], 0.5, usage | {"prompt_tokens_details": {"cached_tokens": 4}}),
        ServerError("lost"),
        Reply([0.3], 0.4, {}),
    ]
    report = summarize(Run("m", [Request(None, 9, 5, None)] * 3, replies, 2.0)).to_json()
    expected = {
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 7 + 9,
        "total_cached_tokens": 4,
        "output_throughput": (5 + 1) / 2,
        "mean_ttft_ms": 200,
        "mean_tpot_ms": 400 / 4,
        "median_itl_ms": 200,
        "p90_itl_ms": 280,
        "mean_e2el_ms": 450,
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected)


def test_start_times_follow_the_rate_or_the_trace() -> None:
    trace, rng = [Request(None, 1, 1, 2.0 + i) for i in range(4000)], random.Random(0)
    assert Load(time_scale=3).start_times(trace, rng)[:3] == [0, 3, 6]
    assert Load(request_rate=8).start_times(trace, rng)[-1] == pytest.approx(500, rel=0.05)


@pytest.mark.parametrize(
    "options", [{"request_rate": 0}, {"max_concurrency": 0}, {"top_p": 0.5}, {"endpoint": "/x"}]
)
def test_impossible_loads_are_refused(options: dict) -> None:
    with pytest.raises(ConfigError, match=next(iter(options)).replace("_", "-")):
        Load(**options)
