"""Preparation: in lanes by size, counted as waiting, and ended when nobody waits for it."""

import asyncio
import threading

import pytest

from tests.support.streams import PROMPT, collect, until
from tokenmill import AsyncLLM, ChatPrompt, SamplingParams, StructuredOutputsParams
from tokenmill.engine.core import EngineCore
from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.runtime.threads import Lane, lane_for
from tokenmill.frontend.text.tokenizer import Tokenizer

GRAMMAR = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"))
ENDLESS = {"role": "user"}
ENDLESS["content"] = [ENDLESS]


@pytest.fixture(scope="module")
def served(tiny_model):
    with AsyncLLM(tiny_model, num_threads=1) as served:
        yield served


@pytest.mark.parametrize(
    ("prompt", "params", "lane"),
    [
        ({"prompt": "a"}, SamplingParams(n=1024, stop="a", logit_bias={1: 1}), Lane.SHORT),
        (ChatPrompt([{"role": "user", "content": "a"}]), None, Lane.SHORT),
        (ChatPrompt([{"content": [{"text": "a" * 2**15}]}]), None, Lane.MEDIUM),
        (ChatPrompt([], tools=[{}]), None, Lane.MEDIUM),
        ("a", GRAMMAR, Lane.MEDIUM),
        ("a", SamplingParams(bad_words=["word"] * 2000), Lane.MEDIUM),
        ([5] * 2**15, None, Lane.MEDIUM),
        (["a" * 2**10] * 2**11, None, Lane.LONG),
        (ChatPrompt([], documents=[{"a" * 2**21: ""}]), None, Lane.LONG),
        (ChatPrompt([ENDLESS]), None, Lane.LONG),
    ],
    ids=lambda value: value.name if isinstance(value, Lane) else "",
)
def test_the_lane_follows_the_size_of_all_input(prompt, params, lane):
    assert lane_for(prompt, params) is lane


@pytest.fixture
def held(monkeypatch):
    """The tokenizing of a text that begins with `slow` is listed, and waits for `may_end`."""

    class Held(list):
        may_end = threading.Event()

    calls, encode = Held(), Tokenizer.encode

    def slow_encode(self, text, special):
        if text.startswith("slow"):
            calls.append(text)
            assert calls.may_end.wait(60)
        return encode(self, text, special)

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    yield calls
    calls.may_end.set()


def test_costly_requests_wait_in_the_gauge_and_leave_with_their_clients(served, held, monkeypatch):
    choices, detokenizer = [], Tokenizer.detokenizer
    monkeypatch.setattr(
        Tokenizer, "detokenizer", lambda *a, **k: choices.append(1) or detokenizer(*a, **k)
    )
    costly = SamplingParams(n=256, bad_words=[f"word{number}" for number in range(2000)])

    async def main():
        tasks = [asyncio.create_task(served.prepare("slow", costly)) for _ in range(6)]
        await until(lambda: len(held) == 4)
        assert served.stats().num_waiting == 6 * 256
        assert (await collect(served.generate(PROMPT)))[-1].finished
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert (served.stats().num_waiting, served.num_unfinished) == (0, 0)
        held.may_end.set()
        # These can only meet once all of the lane's threads are free.
        meet = threading.Barrier(4, timeout=60).wait
        await asyncio.gather(*(served._threads.run(Lane.MEDIUM, meet) for _ in range(4)))

    asyncio.run(main())
    assert (len(held), len(choices)) == (4, 1)


def test_a_shutdown_ends_preparation(tiny_model, held):
    async def main():
        with AsyncLLM(tiny_model, num_threads=1) as served:
            tasks = [asyncio.create_task(served.prepare("slow")) for _ in range(9)]
            await until(lambda: len(held) == 4)
        held.may_end.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(result) for result in asyncio.run(main())] == [EngineStoppedError] * 9
    assert len(held) == 4


def test_the_sequences_of_one_request_are_one_group(served, monkeypatch):
    added, add = [], EngineCore.add
    monkeypatch.setattr(EngineCore, "add", lambda *args: added.append(args[1]) or add(*args))
    params = SamplingParams(n=2, max_tokens=1)

    async def main():
        requests = await served.prepare_all(["a", "b", "c"], params)
        with served.reserve(4) as places:
            requests += [await served.prepare(text, params, places=places) for text in "de"]
        for request in (*requests, await served.prepare("f", params)):
            await collect(served.stream(request))

    asyncio.run(main())
    groups = [sequence.group for sequence in added]
    assert None not in groups
    assert groups == [groups[0]] * 6 + [groups[6]] * 4 + [groups[10]] * 2
    assert len(set(groups)) == 3
