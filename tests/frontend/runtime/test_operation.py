"""What a server relies on under stress: admission, health, draining and observers."""

import asyncio
import contextvars
import dataclasses
import threading

import pytest

from tests.support.streams import LONG, PROMPT, collect, is_idle, until
from tokenmill import AsyncLLM, SamplingParams, StructuredOutputsParams
from tokenmill.engine.core import EngineCore
from tokenmill.errors import ConfigError, EngineStoppedError, InvalidRequestError, OverloadedError
from tokenmill.frontend.chat.plan import ReplyFormat
from tokenmill.frontend.text.tokenizer import Tokenizer


@pytest.fixture
def served(tiny_model):
    with AsyncLLM(tiny_model, max_num_queued_reqs=4, max_num_seqs=2, num_threads=1) as served:
        yield served


def test_a_burst_is_refused_before_any_tokenizing(served, monkeypatch):
    release, encode, seen = threading.Event(), Tokenizer.encode, []

    def slow_encode(self, text, special):
        seen.append(text)
        assert release.wait(60)
        return encode(self, text, special)

    async def main():
        params = SamplingParams(n=2, max_tokens=2)
        tasks = [asyncio.create_task(collect(served.generate(text, params))) for text in "abcd"]
        for task in tasks[2:]:
            with pytest.raises(OverloadedError, match="max_num_queued_reqs is 4"):
                await task
        assert served.num_unfinished == 4
        release.set()
        await served.wait_until_idle()
        assert all(task.result()[-1].finished for task in tasks[:2])

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    asyncio.run(main())
    assert sorted(seen) == ["a", "b"]


def test_a_request_that_could_never_fit_is_invalid(served):
    with pytest.raises(InvalidRequestError, match=r"5 sequences.*allows 4"):
        asyncio.run(served.prepare("a", SamplingParams(n=5)))
    with pytest.raises(InvalidRequestError, match="5 sequences"):
        served.reserve(5)


def test_places_are_free_however_a_request_ends(served):
    async def main():
        request = await served.prepare(PROMPT, SamplingParams(n=3))
        assert served.num_unfinished == 3
        del request
        assert served.num_unfinished == 0

        with pytest.raises(InvalidRequestError) as refusal, served.reserve(3) as places:  # noqa: PT012
            kept = await served.prepare(PROMPT, places=places)
            assert served.num_unfinished == 3
            await served.prepare("", places=places)
        assert (served.num_unfinished, kept.prompt, refusal.value.param) == (0, PROMPT, "prompt")

        with served.reserve(3) as places:
            request = await served.prepare(PROMPT, places=places)
        assert served.num_unfinished == 1
        async for output in served.stream(request):
            assert served.num_unfinished == (0 if output.finished else 1)

        for steps in (1, 50):
            reader = asyncio.create_task(collect(served.generate(PROMPT, LONG)))
            for _ in range(steps):
                await asyncio.sleep(0.001 * (steps > 1))
            reader.cancel()
            await asyncio.wait([reader])
            assert served.num_unfinished == 0

    asyncio.run(main())


def test_health_fails_while_a_step_is_stuck(served, gate):
    async def is_healthy():
        try:
            await served.check_health()
        except EngineStoppedError as error:
            return "TOKENMILL_STEP_TIMEOUT_S" not in str(error)
        return True

    async def main():
        assert served.step_timeout == 300
        reader = asyncio.create_task(collect(served.generate(PROMPT)))
        await until(lambda: served.stats().num_waiting)
        assert await is_healthy()
        served.step_timeout = 0.01
        while await is_healthy():
            await asyncio.sleep(0.01)
        gate.open()
        assert (await reader)[-1].finished
        while not await is_healthy():
            await asyncio.sleep(0.01)

    asyncio.run(main())


def test_shutdown_does_not_wait_for_a_stuck_step(served, gate):
    async def main():
        reader = asyncio.create_task(collect(served.generate(PROMPT)))
        await until(lambda: served.stats().num_waiting)
        served.step_timeout = 0.01
        served.shutdown()
        with pytest.raises(EngineStoppedError, match="shut down"):
            await reader
        await served.wait_until_idle()

    asyncio.run(main())
    assert gate.steps == 0


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_malformed_step_timeout_is_named(tiny_model, monkeypatch, value):
    monkeypatch.setenv("TOKENMILL_STEP_TIMEOUT_S", value)
    with pytest.raises(ConfigError, match="TOKENMILL_STEP_TIMEOUT_S"):
        AsyncLLM(tiny_model)


def test_an_idle_engine_notices_a_dead_worker(tiny_model, monkeypatch):
    def check():
        raise EngineStoppedError("worker 1 died")

    # Patching the class's `check` would also end the idle engines that other tests share.
    cores, init = [], EngineCore.__init__
    monkeypatch.setattr(
        EngineCore, "__init__", lambda core, *a, **k: cores.append(core) or init(core, *a, **k)
    )
    with AsyncLLM(tiny_model, num_threads=1) as served:
        (core,) = cores
        monkeypatch.setattr(core, "check", check)
        asyncio.run(until(lambda: served.errored))
        with pytest.raises(EngineStoppedError, match="worker 1 died"):
            asyncio.run(served.check_health())


def test_an_observer_sees_what_the_readers_get(served):
    reports, tenant = [], contextvars.ContextVar("tenant")
    served.observe(lambda _: 1 / 0)
    served.observe(reports.append)

    async def main():
        tenant.set("mill")
        params = SamplingParams(n=3, seed=5, max_tokens=24, stop="ing ")
        return (await collect(served.generate(PROMPT, params, "id")))[-1]

    output = asyncio.run(main())
    records = sorted((r for report in reports for r in report.ended), key=lambda r: r.index)
    assert records == reports[0].arrived
    lengths = [len(choice.token_ids) for choice in output.outputs]
    assert [r.num_generated_tokens for r in records] == lengths
    assert [r.finish_reason for r in records] == [c.finish_reason for c in output.outputs]
    for r in records:
        assert (r.request_id, r.context[tenant], r.params.n) == ("id", "mill", 3)
        assert r.arrived_at < r.scheduled_at < r.first_token_at <= r.last_token_at <= r.ended_at
    assert records[2].scheduled_at > records[0].first_token_at  # Only two run at once.
    assert sum(report.prompt_tokens for report in reports) == 3 * len(output.prompt_token_ids)
    assert sum(report.generated_tokens for report in reports) == sum(lengths)
    assert sum(len(report.first_token_latencies) for report in reports) == 3
    gaps = [gap for report in reports for gap in report.token_gaps]
    assert len(gaps) == sum(lengths) - 3
    assert sum(gaps) == pytest.approx(sum(r.last_token_at - r.first_token_at for r in records))


@pytest.mark.parametrize(("way", "reason"), [("leave", "abort"), ("shutdown", "error")])
def test_an_observer_sees_every_sequence_end(served, way, reason):
    ended = []
    served.observe(lambda activity: ended.extend(activity.ended))

    async def main():
        stream = served.generate(PROMPT, dataclasses.replace(LONG, n=3))
        await anext(stream)
        if way == "shutdown":
            served.shutdown()
        await stream.aclose()
        await until(lambda: len(ended) == 3)
        assert way == "shutdown" or is_idle(served)

    asyncio.run(main())
    assert [record.finish_reason for record in ended] == [reason] * 3
    assert (ended[2].first_token_at, ended[2].num_generated_tokens) == (None, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SamplingParams(n=1025),
        lambda: SamplingParams(stop=["a"] * 257),
        lambda: SamplingParams(stop="a" * 4097),
        lambda: SamplingParams(bad_words=["a"] * 20_000),
        lambda: SamplingParams(allowed_token_ids=[1] * 600_000),
        lambda: StructuredOutputsParams(regex="a" * 2**21),
        lambda: StructuredOutputsParams(choice=["abc"] * 2**19),
        lambda: StructuredOutputsParams(json={"enum": [[[0] * 1000] * 1000] * 1000}),
    ],
)
def test_input_past_a_limit_is_refused_with_the_limit(make):
    with pytest.raises(InvalidRequestError, match=r"(at most|limit is|from 1 to) \d{3}"):
        make()


def test_tools_have_the_limit_of_a_schema(llm):
    tool = {"type": "function", "function": {"name": "f", "description": "a" * 2**21}}
    with pytest.raises(InvalidRequestError, match="tools is too large"):
        ReplyFormat(llm.checkpoint).plan([], [tool])
