"""Pauses, sleep and updates while requests run, on `AsyncLLM` and over HTTP."""

import asyncio
import threading

import pytest

from tests.support.connectors import transfer_config
from tests.support.live import PARAMS, PROMPT, SMALL, open_llm, run
from tests.support.server import running_server
from tokenmill import AsyncLLM, SamplingParams
from tokenmill.backends.weights import WeightTable
from tokenmill.errors import EnginePausedError

LONG = SamplingParams(max_tokens=1500, logprobs=0, seed=1, ignore_eos=True)


async def last_of(stream):
    return [output async for output in stream][-1].outputs[0]


async def begun(llm, params=LONG):
    stream = llm.generate(PROMPT, params)
    await anext(stream)
    return asyncio.create_task(last_of(stream))


def scenario(model, play, **options):
    with AsyncLLM(model, enable_sleep_mode=True, **SMALL | options) as llm:
        return asyncio.run(asyncio.wait_for(play(llm), 300))


@pytest.mark.parametrize("case", ["update", "sleep", "connector"])
def test_a_reply_goes_on_as_if_its_start_were_a_prompt(pair, tmp_path, case):
    async def play(llm):
        running = await begun(llm)
        if case == "sleep":
            await llm.sleep(2, mode="keep")
            await llm.wake_up()
            with pytest.raises(EnginePausedError, match="lacks weights"):
                await last_of(llm.generate(PROMPT, PARAMS))
        await llm.update_weights(pair.new_tensors, weight_version="new")
        return await running

    connector = transfer_config("disk", path=str(tmp_path)) if case == "connector" else None
    reply = scenario(pair.old, play, kv_transfer_config=connector, async_scheduling=True)
    old, new = reply.weight_versions
    assert (old.version, old.start, new.version, new.end) == ("default", 0, "new", 1500)
    whole = {"prompt_token_ids": PROMPT["prompt_token_ids"] + reply.token_ids}
    for model, span in (pair.old, old), (pair.new, new):
        with open_llm(model) as llm:
            scores = run(llm, whole, SamplingParams(max_tokens=0, prompt_logprobs=0))
        part = slice(span.start, span.end)
        assert scores.prompt_logprobs[-1500:][part] == reply.logprobs[part]


def test_the_tensors_are_free_once_a_cancelled_update_has_returned(pair, monkeypatch):
    lent = {name: tensor.copy() for name, tensor in pair.new_tensors.items()}
    has_begun, has_returned, update = threading.Event(), threading.Event(), WeightTable.update

    def slowly(*args):
        has_begun.set()
        has_returned.wait(0.3)
        update(*args)

    async def play(llm):
        updating = asyncio.create_task(llm.update_weights(lent))
        await asyncio.to_thread(has_begun.wait, 60)
        updating.cancel()
        with pytest.raises(asyncio.CancelledError):
            await updating
        for tensor in lent.values():
            tensor *= 2
        has_returned.set()
        return await last_of(llm.generate(PROMPT, PARAMS))

    monkeypatch.setattr(WeightTable, "update", slowly)
    assert scenario(pair.old, play) == pair.new_bits


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_each_way_to_pause(pair, mode):
    async def play(llm):
        running = await begun(llm)
        await llm.pause_generation(mode=mode)
        assert await llm.is_paused()
        late = asyncio.create_task(last_of(llm.generate(PROMPT, PARAMS)))
        if mode == "keep":
            while llm.stats().num_waiting < 2:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            assert (running.done(), late.done(), llm.stats().num_running) == (False, False, 0)
        else:
            with pytest.raises(EnginePausedError, match="paused"):
                await late
            await running
        await llm.resume_generation()
        assert await (late if mode == "keep" else last_of(llm.generate(PROMPT, PARAMS))) == expected
        return (await running).finish_reason

    expected = pair.old_bits
    assert scenario(pair.old, play) == ("abort" if mode == "abort" else "length")


def test_the_routes(pair):
    body = {"prompt": PROMPT["prompt_token_ids"], "max_tokens": 6, "seed": 1, "ignore_eos": True}
    body |= {"return_token_ids": True, "return_weight_versions": True}
    with running_server(pair.old) as server:
        for path in ("/sleep", "/pause", "/update_weights"):
            assert server.http.post(path).status_code == 404
    options = {"enable_sleep_mode": True, "chat_template": "{{ messages }}"}
    with running_server(pair.old, {"allow_runtime_weight_updating": True}, **options) as server:
        first = server.post("/v1/completions", **body)
        assert first["choices"][0]["token_ids"] == pair.old_bits.token_ids
        assert "level" in server.refusal("/sleep?level=3")["message"]
        assert server.refusal("/pause?mode=never")["param"] == "mode"
        server.post("/sleep?level=2")
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert server.http.get("/health").status_code == 200
        assert server.post("/wake_up?tags=weights")["status"] == "sleeping"
        assert server.post("/wake_up?tags=kv_cache&tags=scheduling")["status"] == "awake"
        assert "lacks weights" in server.refusal("/v1/completions", 503, **body)["message"]
        assert (
            "/none" in server.refusal("/update_weights", update_info={"model": "/none"})["message"]
        )
        server.post("/start_weight_update")
        server.post("/update_weights", update_info={"model": pair.new})
        server.post("/finish_weight_update", weight_version="7")
        assert server.http.get("/weight_info").json() == {"weight_version": "7"}
        second = server.post("/v1/completions", **body)
        assert second["choices"][0]["token_ids"] == pair.new_bits.token_ids
        assert second["choices"][0]["weight_versions"] == [{"version": "7", "start": 0, "end": 6}]
        assert second["system_fingerprint"] != first["system_fingerprint"]

        server.post("/pause?mode=wait")
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        server.refusal("/v1/completions", 503, **body)
        server.post("/update_weight_version", new_version="8")
        server.post("/resume")
        chat = {"messages": [{"role": "user", "content": "a"}], **body, "prompt": None}
        whole = server.post("/v1/chat/completions", **chat)
        for reply in (whole, server.events("/v1/chat/completions", **chat)[-1]):
            assert reply["choices"][0]["weight_versions"][0]["version"] == "8"
