import http.client
import json
import time

import pytest

from tests.support.server import wait_until
from tokenmill.engine.core import EngineCore

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2000}),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 200, "max_tokens": 2000}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/responses", {"input": "Hello"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2000}),
    ],
)
def test_a_client_that_leaves_stops_its_work(server, monkeypatch, caplog, path, body, stream):
    finished, step = [], EngineCore.step

    def slow_step(engine):
        time.sleep(0.01)
        outputs = step(engine)
        finished.extend(output for output in outputs if output.finish_reason)
        return outputs

    monkeypatch.setattr(EngineCore, "step", slow_step)
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    data = json.dumps(body | {"stream": stream, "ignore_eos": True})
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    wait_until(lambda: server.llm.stats().num_running)
    connection.close()

    wait_until(lambda: server.llm.stats().num_running + server.llm.stats().num_waiting == 0)
    stats = server.llm.stats()
    assert finished == []
    assert stats.num_free_blocks == stats.num_blocks
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
