"""`tokenmill serve` as a process."""

import contextlib
import os
import queue
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai
import pytest

from tests.support.processes import assert_all_end, descendants

FAILING = "EngineCore.step = lambda self: 1 / 0"
SLOW = "step = EngineCore.step; EngineCore.step = lambda self: time.sleep(0.02) or step(self)"
STUCK = "EngineCore.step = lambda self: time.sleep(600); single.LAST_STEP_SECONDS = 0.1"
ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}


class Served:
    def __init__(self, process):
        self.process, self.log = process, ""

    def wait_for(self, pattern):
        while not (match := re.search(pattern, self.log)):
            self.log += (line := self.process.stderr.readline())
            assert line, self.log
        return match

    @property
    def url(self):
        return self.wait_for(r"at (https?://\S+/v1)")[1]

    def streaming(self, **changes):
        return httpx.stream("POST", f"{self.url}/completions", json=ENDLESS | changes, timeout=60)

    def exit_status(self):
        self.log += self.process.stderr.read()
        return self.process.wait(60)


@contextlib.contextmanager
def serving(model, *flags, patch="", **variables):
    """`patch` is code that runs first, to make an engine in the same process misbehave."""
    flags += ("--engine-process=false",) if patch else ()
    script = (
        "import time; from tokenmill.engine.core import EngineCore\n"
        f"from tokenmill.server.process import run\nfrom tokenmill.server.pool import single\n"
        f"{patch}\n"
        "from tokenmill.cli.main import main; main()"
    )
    launch = ("-c", script) if patch else ("-m", "tokenmill")
    command = [sys.executable, *launch, "serve", model, "--port=0", "--num-threads=1", *flags]
    env = os.environ | variables
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield Served(process)
        finally:
            process.kill()


def test_the_openai_client_streams_a_chat_from_a_real_model(smol_model):
    quick_status = "run._TICKS_PER_STATUS = 2"
    with (
        serving(smol_model, patch=quick_status, TOKENMILL_API_KEY="sk-secret\n") as server,
        openai.OpenAI(base_url=server.url, api_key="sk-secret") as client,
    ):
        stream = client.chat.completions.create(
            model=smol_model,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=16,
            stream=True,
            extra_headers={"X-Request-Id": "mine"},
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert server.url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{server.url}/models").status_code == 401
        server.wait_for(r"\d+ threads.*KV cache")
        server.wait_for(r"INFO [\d.]+ prompt and [\d.]+ generated tokens/s")

        server.process.send_signal(signal.SIGINT)
        assert server.exit_status() == 128 + signal.SIGINT
    assert "[mine] 127.0.0.1 POST /v1/chat/completions 200" in server.log
    assert not re.search("Traceback|WARNING|France|Paris|secret", server.log)


def test_sigterm_closes_the_port_and_lets_a_running_reply_finish(tiny_model):
    with serving(tiny_model, patch=SLOW) as server, server.streaming(max_tokens=50) as response:
        server.process.terminate()
        server.wait_for("Stopping")
        assert b'"finish_reason":"length"' in response.read()
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{server.url}/models")
        assert server.exit_status() == 0
    assert not re.search("Traceback|WARNING", server.log)


@pytest.mark.parametrize("patch", [SLOW, STUCK], ids=["slow", "stuck"])
def test_a_reply_that_outlasts_the_timeout_ends_with_an_error(tiny_model, patch):
    with (
        serving(tiny_model, "--shutdown-timeout=0.2", patch=patch) as server,
        server.streaming() as response,
    ):
        server.process.terminate()
        assert re.search(rb'"the engine was shut down".*\s+data: \[DONE\]\s+$', response.read())
        assert server.exit_status() == 0
    assert "Giving up on 1 " in server.log
    assert "Traceback" not in server.log


def test_a_second_signal_stops_at_once(tiny_model):
    with serving(tiny_model, "--shutdown-timeout=600", patch=STUCK) as server, server.streaming():
        server.process.send_signal(signal.SIGINT)
        server.wait_for("Stopping")
        server.process.terminate()
        assert server.exit_status() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_while_loading_ends_the_process_quietly(tiny_model, number):
    patch = "EngineCore.__init__ = lambda *_, **__: run.logger.info('Loading') or time.sleep(600)"
    with serving(tiny_model, patch=patch) as server:
        server.wait_for("INFO Loading\n")
        server.process.send_signal(number)
        assert server.exit_status() == 128 + number
    assert not re.search("Traceback|Serving", server.log)


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_failed_engine_fails_its_requests_and_the_process(tiny_model, stream):
    with serving(tiny_model, patch=FAILING) as server, server.streaming(stream=stream) as response:
        assert response.status_code == (200 if stream else 503)
        assert re.search(b'"the engine failed.*"type":"server_error"', response.read())
        assert server.exit_status() == 1
    assert "the engine failed: ZeroDivisionError" in server.log.splitlines()[-1]


def test_an_engines_process_logs_and_outlasts_a_sigterm_to_the_whole_job(tiny_model):
    with (
        serving(tiny_model, "--engine-process") as server,
        server.streaming(max_tokens=500) as reply,
    ):
        (child,) = descendants(server.process.pid)
        child.terminate()
        server.process.terminate()
        assert b'"finish_reason":"length"' in reply.read()
        assert server.exit_status() == 0
        assert_all_end([child], seconds=0)
    assert len(re.findall(r"INFO Loaded .*KV cache", server.log)) == 1
    assert not re.search("Traceback|WARNING", server.log)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server", "engine"])
def test_a_killed_process_takes_all_the_others_with_it(tiny_model, victim):
    flags = "--engine-process", "--distributed-executor-backend=mp"
    with serving(tiny_model, *flags) as server, server.streaming():
        engine, worker = descendants(server.process.pid)
        (server.process if victim == "server" else engine).kill()
        assert server.exit_status() == (-signal.SIGKILL if victim == "server" else 1)
        assert_all_end([engine, worker])
    assert victim == "server" or "was killed by SIGKILL" in server.log.splitlines()[-1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes its certificate with openssl")
def test_tls_with_clients_certificates(tiny_model, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True)
    flags = f"--ssl-certfile={cert}", f"--ssl-keyfile={key}", f"--ssl-ca-certs={cert}"
    with serving(tiny_model, *flags, "--ssl-cert-reqs=2", "--shutdown-timeout=600") as server:
        assert server.url.startswith("https://")
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/models", verify=ssl.create_default_context(cafile=cert))
        context = ssl.create_default_context(cafile=cert)
        context.load_cert_chain(cert, key)
        with httpx.Client(verify=context) as client:
            assert client.get(f"{server.url}/models").status_code == 200
            server.process.terminate()  # The idle connection must not hold it up.
            assert server.exit_status() == 0
    assert "Traceback" not in server.log


def test_traces_reach_a_collector_under_the_callers_span(tiny_model):
    otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    exports = queue.SimpleQueue()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exports.put((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    trace, parent = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    headers = {"traceparent": f"00-{trace}-{parent}-01", "x-request-id": "mine"}
    body = {"prompt": "A private prompt", "max_tokens": 5, "ignore_eos": True}
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        flag = f"--otlp-traces-endpoint=http://127.0.0.1:{collector.server_port}"
        with serving(tiny_model, flag) as server:
            reply = httpx.post(f"{server.url}/completions", json=body, headers=headers, timeout=60)
            server.process.terminate()
            assert server.exit_status() == 0
    path, data = exports.get_nowait()
    [span] = otlp.ExportTraceServiceRequest.FromString(data).resource_spans[0].scope_spans[0].spans
    values = {each.key: each.value.ListFields()[0][1] for each in span.attributes}
    assert (path, span.name) == ("/v1/traces", "llm_request")
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (trace, parent)
    assert values["gen_ai.request.id"] == "mine"
    assert values["gen_ai.usage.prompt_tokens"] == reply.json()["usage"]["prompt_tokens"]
    assert values["gen_ai.usage.completion_tokens"] == 5
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert 0 < values["gen_ai.latency.time_to_first_token"] < values["gen_ai.latency.e2e"] < seconds
    assert b"private" not in data
