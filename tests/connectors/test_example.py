"""examples/prompt_decode_router.py as a process, between two real servers."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.connectors import transfer_config
from tests.support.server import RunningServer, running_server

EXAMPLE = Path(__file__).parents[2] / "examples/prompt_decode_router.py"
CHAT = {
    "model": "tiny",
    "messages": [{"role": "user", "content": "Tell me more about mills. " * 20}],
    "max_completion_tokens": 8,
    "seed": 3,
}


@contextlib.contextmanager
def routing(prompt, decode):
    command = [sys.executable, EXAMPLE, "--prompt", prompt.url, "--decode", decode.url, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (match := re.search(r"running on (http://\S+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            with httpx.Client(base_url=match[1], timeout=120, trust_env=False) as http:
                yield RunningServer(match[1], None, http, None)
        finally:
            process.kill()


def test_the_router_splits_requests_and_outlives_the_prompt_server(tiny_model, tmp_path):
    def serve(role):
        connector = transfer_config("disk", role, path=str(tmp_path))
        return running_server(tiny_model, kv_transfer_config=connector)

    with running_server(tiny_model) as plain:
        expected = plain.post("/v1/chat/completions", **CHAT)["choices"]
    with serve("kv_consumer") as decode, contextlib.ExitStack() as stack:
        prompt = stack.enter_context(serve("kv_producer"))
        with routing(prompt, decode) as router:
            *chunks, last = router.events(
                "/v1/chat/completions", stream_options={"include_usage": True}, **CHAT
            )
            text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
            assert text == expected[0]["message"]["content"]
            cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert cached == (last["usage"]["prompt_tokens"] - 1) // 16 * 16 > 100
            assert router.http.get("/v1/models").json()["data"][0]["id"] == "tiny"
            assert "messages" in router.refusal("/v1/chat/completions", model="tiny")["message"]

            stack.close()
            assert router.post("/v1/chat/completions", **CHAT)["choices"] == expected
