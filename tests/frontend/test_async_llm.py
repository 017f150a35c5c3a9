import asyncio
import dataclasses
import threading

import pytest

from tests.support.streams import LONG, PROMPT, collect, is_idle, until
from tokenmill import AsyncEngineArgs, AsyncLLM, ChatPrompt, RequestOutputKind, SamplingParams
from tokenmill.engine.core import EngineCore
from tokenmill.errors import EngineStoppedError, InvalidRequestError
from tokenmill.frontend.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def served(tiny_model):
    with AsyncLLM.from_engine_args(AsyncEngineArgs(tiny_model, max_num_seqs=4)) as served:
        yield served


def test_every_kind_of_stream_equals_the_offline_reply(served, llm):
    params = SamplingParams(n=3, seed=5, max_tokens=24, stop="ing ", logprobs=1, prompt_logprobs=1)
    (expected,) = llm.generate(PROMPT, params)
    assert {choice.finish_reason for choice in expected.outputs} == {"stop", "length"}

    async def main():
        kinds = (dataclasses.replace(params, output_kind=kind) for kind in RequestOutputKind)
        return await asyncio.gather(*(collect(served.generate(PROMPT, p, "id")) for p in kinds))

    cumulative, deltas, final = asyncio.run(main())
    assert len(final) == 1
    for outputs in (cumulative, deltas, final):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        assert (outputs[0].request_id, outputs[0].prompt_logprobs) == (
            "id",
            expected.prompt_logprobs,
        )
    assert cumulative[-1].outputs == final[0].outputs == expected.outputs
    for choice in expected.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [entry for part in parts for entry in part.logprobs] == choice.logprobs
        assert [part.finish_reason for part in parts if part.finished()] == [choice.finish_reason]
    assert is_idle(served)


def test_prepare_refuses_or_describes_a_request_and_queues_nothing(served, tokenizer):
    chat = ChatPrompt([{"role": "user", "content": "Hi"}])
    ids = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True)

    async def main():
        with pytest.raises(InvalidRequestError, match=r"2048 tokens.*3000 tokens"):
            await served.prepare(" a" * 3000)
        request = await served.prepare(chat, SamplingParams(max_tokens=2))
        assert request.prompt_token_ids == await served.tokenize(chat) == ids
        assert is_idle(served)
        assert (await collect(served.stream(request)))[-1].finished
        with pytest.raises(InvalidRequestError, match="only once"):
            await collect(served.stream(request))

    asyncio.run(main())


def test_a_slow_tokenizer_pauses_no_other_request(served, monkeypatch):
    release, encode = threading.Event(), Tokenizer.encode

    def slow_encode(self, text, special):
        assert text != "slow" or release.wait(60)
        return encode(self, text, special)

    async def main():
        slow = asyncio.create_task(served.prepare("slow"))
        assert (await collect(served.generate(PROMPT)))[-1].finished
        assert not slow.done()
        release.set()
        await slow

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    asyncio.run(main())


def test_a_slow_reader_gets_merged_outputs(served, gate):
    async def main():
        stream = served.generate(PROMPT, dataclasses.replace(LONG, max_tokens=30))
        gate.permits.release()
        first = await anext(stream)
        gate.open()
        await until(lambda: is_idle(served))
        return [first, *await collect(stream)]

    assert [len(output.outputs[0].token_ids) for output in asyncio.run(main())] == [1, 29]


@pytest.mark.parametrize("way", ["close", "cancel", "abort", "drop"])
def test_leaving_stops_running_and_queued_choices(served, gate, way):
    async def main():
        stream = served.generate(PROMPT, dataclasses.replace(LONG, n=6), "leaver")
        gate.permits.release()
        await anext(stream)
        assert served.stats().num_waiting > 0
        if way == "close":
            await stream.aclose()
        elif way == "cancel":
            reader = asyncio.create_task(collect(stream))
            await asyncio.sleep(0)
            reader.cancel()
            await asyncio.wait([reader])
        elif way == "abort":
            await served.abort("leaver")
        else:
            del stream
            for _ in range(5):  # The loop closes a dropped generator in a task.
                await asyncio.sleep(0)
        gate.open()
        await until(lambda: is_idle(served))
        if way == "abort":
            last = (await collect(stream))[-1]
            assert [choice.finish_reason for choice in last.outputs] == ["abort"] * 6

    asyncio.run(main())
    assert gate.steps <= 2


def test_abort_spares_other_requests(served, gate):
    async def main():
        params = dataclasses.replace(LONG, max_tokens=20)
        readers = [asyncio.create_task(collect(served.generate(PROMPT, params, i))) for i in "ab"]
        while served.stats().num_running < 2:
            gate.permits.release()
            await asyncio.sleep(0.05)
        await served.abort(["a", "unknown"])
        gate.open()
        return [(await reader)[-1].outputs[0].finish_reason for reader in readers]

    assert asyncio.run(main()) == ["abort", "length"]


def test_abort_reaches_a_request_that_is_still_being_prepared(served):
    async def main():
        reader = asyncio.create_task(collect(served.generate(PROMPT, LONG, "early")))
        await asyncio.sleep(0)
        await served.abort("early")
        return await reader

    (output,) = asyncio.run(main())
    assert (output.finished, output.outputs[0].finish_reason) == (True, "abort")


def test_a_loop_that_is_closed_under_its_reader_harms_no_other(served, gate):
    loop = asyncio.new_event_loop()
    stream = served.generate(PROMPT, LONG)
    gate.permits.release()
    loop.run_until_complete(anext(stream))
    loop.close()
    gate.open()
    asyncio.run(until(lambda: is_idle(served)))
    assert gate.steps < 10
    assert asyncio.run(collect(served.generate(PROMPT)))[-1].finished


@pytest.mark.parametrize("cause", ["failed.*out of cheese", "shut down"])
def test_a_stopped_engine_fails_pending_and_later_requests(tiny_model, monkeypatch, cause):
    def fail(_):
        raise MemoryError("out of cheese")

    async def main():
        async with AsyncLLM(tiny_model, max_num_seqs=1) as served:
            readers = [asyncio.create_task(collect(served.generate("a", LONG))) for _ in range(3)]
            await until(lambda: served.stats().num_waiting == 2)
            await served.check_health()
            if cause == "shut down":
                served.shutdown()
            else:
                monkeypatch.setattr(EngineCore, "step", fail)
            for call in (*readers, served.check_health(), served.prepare("a")):
                with pytest.raises(EngineStoppedError, match=cause):
                    await call
            assert (served.is_running, served.errored) == (False, cause != "shut down")

    asyncio.run(main())


def test_dropping_it_ends_its_thread(tiny_model):
    before = set(threading.enumerate())
    served = AsyncLLM(tiny_model)
    asyncio.run(collect(served.generate(PROMPT)))
    (thread,) = (t for t in set(threading.enumerate()) - before if t.name == "tokenmill-engine")
    del served
    assert not thread.is_alive()
