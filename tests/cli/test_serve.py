"""`tokenmill serve` as a process."""

import contextlib
import re
import signal
import subprocess
import sys

import httpx
import openai
import pytest

FAILING_ENGINE = (
    "from tokenmill.engine.core import EngineCore\n"
    "EngineCore.step = lambda self: 1 / 0\n"
    "from tokenmill.cli.main import main\n"
    "main()"
)


@contextlib.contextmanager
def serving(model, launch=("-m", "tokenmill")):
    command = [sys.executable, *launch, "serve", model, "--port", "0", "--num-threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (match := re.search(r"at (http://\S+/v1)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield process, match[1], log
        finally:
            process.kill()


def test_the_openai_client_streams_a_chat_from_a_real_model(smol_model):
    with (
        serving(smol_model) as (process, url, log),
        openai.OpenAI(base_url=url, api_key="none") as client,
    ):
        stream = client.chat.completions.create(
            model=smol_model,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=16,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert url.startswith("http://127.0.0.1:")
        assert re.search(r"\d+ threads.*KV cache", log)

        process.send_signal(signal.SIGINT)
        rest = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGINT
    assert "/v1/chat/completions" in rest
    assert not re.search("Traceback|France", rest)


def test_sigterm_lets_a_running_reply_finish(tiny_model):
    body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
    with (
        serving(tiny_model) as (process, url, _),
        httpx.stream("POST", f"{url}/completions", json=body, timeout=60) as response,
    ):
        process.terminate()
        assert b'"finish_reason":"length"' in response.read()
        assert "Traceback" not in process.communicate(timeout=60)[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_engine_fails_its_requests_and_the_process(tiny_model, stream):
    with serving(tiny_model, ("-c", FAILING_ENGINE)) as (process, url, _):
        response = httpx.post(f"{url}/completions", json={"prompt": "a", "stream": stream})
        assert response.status_code == (200 if stream else 503)
        assert '"type":"server_error"' in response.text
        assert "the engine failed" in process.communicate(timeout=60)[1].splitlines()[-1]
    assert process.returncode == 1
