import contextlib

import pytest

from tests.support.server import HeldEngine, running_server, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(tiny_model):
    """A server with a key that runs one sequence, and needs many steps for a prompt."""
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "enable_prefix_caching": False}
    with running_server(tiny_model, {"api_key": ("key",)}, **limits) as server:
        yield server


def is_empty(server):
    stats = server.llm.stats()
    return (stats.num_running, stats.num_waiting, stats.num_free_blocks) == (0, 0, stats.num_blocks)


def steps_until(engine, condition):
    before = len(engine.outputs)
    engine.step_until(condition)
    return len(engine.outputs) - before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 200}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/responses", {"input": "Hello", "max_tokens": None}),
        ("/v1/messages", {"messages": HELLO}),
    ],
)
def test_a_client_that_leaves_stops_its_work(server, caplog, path, body, stream):
    with HeldEngine() as engine:
        connection = server.send(path, **ENDLESS | body, stream=stream)
        engine.step_until(lambda: any(engine.outputs))
        connection.close()
        wait_until(lambda: server.llm.num_unfinished == 0)
        assert steps_until(engine, lambda: is_empty(server)) <= 2
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prompt", "decoding"])
def test_a_client_with_a_key_leaves_in_any_phase(narrow, phase, stream):
    with HeldEngine() as engine:
        connection = narrow.send("/v1/completions", prompt=[5] * 160, **ENDLESS, stream=stream)
        engine.step_until(lambda: len(engine.outputs) >= (2 if phase == "prompt" else 12))
        assert any(engine.outputs) == (phase == "decoding")
        connection.close()
        wait_until(lambda: narrow.llm.num_unfinished == 0)
        assert steps_until(engine, lambda: is_empty(narrow)) <= 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_never_runs(narrow, stream):
    llm = narrow.llm
    with (
        HeldEngine() as engine,
        contextlib.closing(narrow.send("/v1/completions", prompt="a", **ENDLESS)),
    ):
        engine.step_until(lambda: any(engine.outputs))
        queued = narrow.send("/v1/completions", prompt="b", **ENDLESS, stream=stream)
        wait_until(lambda: llm.num_unfinished == 2)
        engine.step_until(lambda: llm.stats().num_waiting)
        queued.close()
        wait_until(lambda: llm.num_unfinished == 1)
        assert steps_until(engine, lambda: not llm.stats().num_waiting) <= 2
        assert llm.stats().num_running == 1
    wait_until(lambda: is_empty(narrow))
