"""A server whose engine has a process of its own, which `HeldEngine` cannot reach."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from tests.compat.checkpoint import write_checkpoint
from tests.compat.stored import SMALL_ENGINE
from tests.support.server import running_server, wait_until
from tokenmill.backends import platforms
from tokenmill.frontend.multiprocess import MultiprocessLLM

PLACES = 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its device poses as an accelerator. Only the child may look it up, which can take seconds."""
    model = write_checkpoint(tmp_path_factory.mktemp("model") / "llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "compat" / "site")
        patch.delattr(platforms, "_plugged_in")
        options = SMALL_ENGINE | {"device": "numpy", "max_num_queued_reqs": PLACES}
        with running_server(model, kind=MultiprocessLLM, **options) as running:
            yield running


def test_the_engine_tells_the_server_its_device(server):
    (running,) = server.http.get("/api/ps").json()["models"]
    assert running["size_vram"] == running["size"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_clients_fill_the_queue_and_leave_it(server, stream):
    llm, body = server.llm, {"prompt": "a", "max_tokens": 2, "stream": stream}
    queries = llm.stats().prefix_cache_queries
    asyncio.run(llm.pause_generation(mode="keep"))
    with contextlib.ExitStack() as clients:
        for fields in ({}, {"guided_regex": "[a-f]+"}):
            clients.callback(server.send("/v1/completions", **body | fields).close)
        wait_until(lambda: llm._client.stats().num_waiting == PLACES)
        assert server.refusal("/v1/completions", 503, **body)["code"] == "server_overloaded"
        assert server.http.get("/health").status_code == 200
    wait_until(lambda: llm.num_unfinished == llm._client.stats().num_waiting == 0)
    asyncio.run(llm.resume_generation())
    usage = server.post("/v1/completions", prompt="a", max_tokens=2, temperature=0)["usage"]
    assert llm.stats().prefix_cache_queries == queries + usage["prompt_tokens"]
