"""An engine in a process of its own, against one in the same process."""

import asyncio
import contextlib
import gc
import os
import pickle
import socket
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.adapters import write_adapter
from tests.support.images import part, user
from tests.support.processes import assert_all_end, is_running, spawned, wait_until
from tests.support.speech import as_wav, warble, write_whisper
from tests.support.vision import picture
from tokenmill import AsyncLLM, ChatPrompt, LoRARequest, SamplingParams, StructuredOutputsParams
from tokenmill.backends import platforms
from tokenmill.config.args import EngineArgs
from tokenmill.config.machine import Machine
from tokenmill.engine.startup import start_engine
from tokenmill.errors import ConfigError, EngineStoppedError
from tokenmill.executor.links import Link
from tokenmill.executor.protocol import Close
from tokenmill.frontend.engine_process.protocol import Add, DropAdapter
from tokenmill.frontend.engine_process.requests import RequestReader, RequestWriter
from tokenmill.frontend.engine_process.service import _Service
from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.frontend.generate.recipes import Rebuilder
from tokenmill.frontend.multiprocess import MultiprocessLLM, has_core_to_spare
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.request import EngineRequest, Sampling
from tokenmill.server.telemetry.metrics import Metrics, metrics_text

SMALL = {"num_threads": 1, "kv_cache_memory_bytes": 2**24}
ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True)
PATTERN = StructuredOutputsParams(regex=r"[a-f]{3}-[0-9]{4}-[x-z]{3}")


@contextlib.contextmanager
def both(model, **options):
    with (
        AsyncLLM(model, **SMALL | options) as here,
        MultiprocessLLM(model, **SMALL | options) as there,
    ):
        child = psutil.Process(there.engine_pid)
        assert child.ppid() == os.getpid()
        yield here, there
    assert not is_running(child)


@pytest.fixture(scope="module")
def pair(tiny_model):
    with both(tiny_model, enable_lora=True, enable_sleep_mode=True, seed=3) as engines:
        yield engines


async def reply(llm, prompt="Once upon a time", lora=None, **settings):
    params = SamplingParams(**{"max_tokens": 14, "logprobs": 2} | settings)
    *_, last = [each async for each in llm.generate(prompt, params, lora_request=lora)]
    return last.outputs, last.prompt_logprobs


def same(pair, ask):
    expected, got = (asyncio.run(ask(llm)) for llm in pair)
    assert got == expected
    return got


@pytest.mark.parametrize(
    "settings",
    [
        {"n": 3, "prompt_logprobs": 1, "repetition_penalty": 1.2, "logit_bias": {7: 3}},
        {"n": 2, "structured_outputs": PATTERN, "bad_words": ["a"]},
        {"allowed_token_ids": [70, 71, 72]},
        {"stop": ["e"], "max_tokens": 200},
        {"n": 3, "use_beam_search": True},
        {"n": 3, "use_beam_search": True, "structured_outputs": PATTERN},
    ],
    ids=["choices", "grammar", "allowed", "stop", "beams", "beams with a grammar"],
)
def test_replies_have_the_same_bits(pair, settings):
    choices, _ = same(pair, lambda llm: reply(llm, **settings))
    assert {choice.finish_reason for choice in choices} <= {"stop", "length"}
    wait_until(lambda: not pair[1].stats().num_running)


def test_adapters_and_sleep(pair, tmp_path):
    lora = LoRARequest("a", 1, write_adapter(tmp_path, pair[0].model_config.linear_modules))

    async def ask(llm):
        replies = [await reply(llm, seed=1), await reply(llm, lora=lora, seed=1)]
        await llm.sleep(2)
        await llm.wake_up()
        await llm.update_weights(llm.args.model, weight_version="second")
        return [choices[0] for choices, _ in (*replies, await reply(llm, lora=lora, seed=1))]

    plain, adapted, woken = same(pair, ask)
    assert plain.logprobs != adapted.logprobs == woken.logprobs
    assert woken.weight_versions[0].version == "second"


def test_a_slow_grammar_is_rebuilt_once_and_holds_up_only_its_lane(pair):
    """The child's service runs in this process, where its builds can be held."""
    llm, may_end, slow_builds, ended = pair[1], threading.Event(), [], set()

    class HeldBuilder(ConstraintBuilder):
        def build(self, structure, *others):
            if structure == PATTERN:
                slow_builds.append(structure)
                may_end.wait(60)
            return super().build(structure, *others)

    def send(**settings):
        request = asyncio.run(llm.prepare("a", SamplingParams(max_tokens=1, **settings)))
        queued = [(choice.sequence, choice.constraint) for choice in request.choices]
        service._on_message(writer.write(queued))
        return {sequence.id for sequence, _ in queued}

    builder = HeldBuilder(llm.checkpoint, llm.model_config.vocab_size)
    engine = start_engine(EngineArgs(llm.args.model, **SMALL), llm.checkpoint)
    ours, theirs = map(Link, socket.socketpair())
    ours.listen(lambda message: ended.update(row[0] for row in getattr(message, "rows", ())))
    service, writer = _Service(theirs, engine, Rebuilder(lambda: builder)), RequestWriter()
    try:
        held = send(n=8, structured_outputs=PATTERN)
        other = send(structured_outputs=StructuredOutputsParams(regex="a"))
        wait_until(lambda: ended == other and slow_builds)
        for _ in range(3):
            held |= send(structured_outputs=PATTERN)
        wait_until(lambda: len(slow_builds) == 4)
        other |= send(allowed_token_ids=[70])
        wait_until(lambda: ended == other)
        may_end.set()
        wait_until(lambda: ended == held | other)
        assert len(slow_builds) == 4
    finally:
        may_end.set()
        service._on_message(Close())
        service._loop.thread.join()
        ours.close()
        theirs.close()


def test_the_process_metrics_count_the_child(pair):
    text = metrics_text(Metrics(pair[1], "tiny").collect()).decode()
    (line,) = [line for line in text.splitlines() if line.startswith("process_resident")]
    own, child = (psutil.Process(pid).memory_info().rss for pid in (None, pair[1].engine_pid))
    assert float(line.split()[1]) == pytest.approx(own + child, abs=child / 4)


def test_speech(tmp_path):
    async def ask(llm):
        last = await llm.transcribe(as_wav(warble(1.5)))
        return last.text, last.segments

    with both(write_whisper(tmp_path)) as engines:
        assert same(engines, ask)[0]


@pytest.mark.slow
def test_images(tiny_vision_model):
    chat = ChatPrompt([user(part(picture()), "What is it?")])
    with both(tiny_vision_model, mm_processor_cache_gb=0) as engines:
        same(engines, lambda llm: reply(llm, chat, n=2, seed=1))
        assert engines[1].stats().num_encoded_media
        wait_until(lambda: not engines[1]._preparer.images.cache.uncached_bytes, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"data_parallel_size": 2},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"device": "kernels"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_workers_drafts_and_plug_ins(tiny_model, options, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "compat" / "site")
    with both(tiny_model, **options) as engines:
        same(engines, lambda llm: reply(llm, "abc-1234 " * 4, structured_outputs=PATTERN, seed=1))


def test_an_error_at_the_start_keeps_its_type_and_leaves_no_process(tiny_model):
    with spawned() as children, pytest.raises(ConfigError, match="max_model_len"):
        MultiprocessLLM(tiny_model, **SMALL, max_model_len=10**9)
    assert not children


@pytest.mark.parametrize("fault", ["dies", pytest.param("hangs", marks=pytest.mark.slow)])
def test_a_child_that_dies_or_hangs(tiny_model, fault):
    async def drain(stream):
        async for _ in stream:
            pass

    async def run(llm):
        await llm.pause_generation(mode="keep")
        running = asyncio.create_task(drain(llm.generate("a", ENDLESS)))
        await asyncio.to_thread(wait_until, lambda: llm._client.stats().num_waiting)
        if fault == "dies":
            child.kill()
        else:
            child.suspend()
            llm.step_timeout = 0.1
            await asyncio.to_thread(wait_until, lambda: llm._engine.stuck)
            with pytest.raises(EngineStoppedError, match="stuck"):
                await llm.check_health()
            await asyncio.to_thread(llm.shutdown)
        cause = rf"\(pid {child.pid}\) was killed" if fault == "dies" else "shut down"
        with pytest.raises(EngineStoppedError, match=cause):
            await running

    with MultiprocessLLM(tiny_model, **SMALL) as llm:
        child = psutil.Process(llm.engine_pid)
        asyncio.run(run(llm))
    assert_all_end([child])


def test_what_requests_share_crosses_once():
    writer, reader, bias = RequestWriter(), RequestReader(), tuple((n, 1.0) for n in range(999))
    adapter = reader.adapters[b"a"] = Adapter(b"a", {"down": np.zeros(10**5)})

    def send(id_, adapter):
        request = EngineRequest(id_, (1,), 1, Sampling(id_, logit_bias=bias), adapter=adapter)
        *others, add = pickle.loads(pickle.dumps(writer.write([(request, None)])))
        assert reader.read(add) == (request, None)
        return others, add

    others, adds = zip(*(send(id_, adapter) for id_ in range(300)), strict=True)
    assert [each for each in others if each] == [[adapter]]
    assert sum(add.starts_over for add in adds) == 2
    assert all(isinstance(add, Add) and (len(add.pickled) > 999) == add.starts_over for add in adds)
    del adapter, reader.adapters[b"a"]
    gc.collect()
    assert send(300, None)[0] == [DropAdapter(b"a")]


@pytest.mark.parametrize(
    ("options", "has_driver", "expected"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"device": "cpu"}, True, False),
        ({"device": "npu"}, False, True),
        ({"num_threads": 3}, False, True),
        ({"num_threads": 2, "data_parallel_size": 2}, False, False),
    ],
)
def test_the_default_needs_an_accelerator_or_a_free_core(
    monkeypatch, options, has_driver, expected
):
    monkeypatch.setattr(Machine, "num_threads", lambda self: 4)
    monkeypatch.setattr(platforms, "_has_nvidia_driver", lambda: has_driver)
    assert has_core_to_spare(EngineArgs("model", **options)) is expected
