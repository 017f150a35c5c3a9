"""Preparation: in lanes by size, counted as waiting, and ended when nobody waits for it."""

import asyncio
import contextvars
import itertools
import threading
from concurrent.futures import CancelledError
from unittest import mock

import pytest

from tests.support.streams import PROMPT, collect, until
from tokenmill import AsyncLLM, ChatPrompt, SamplingParams, StructuredOutputsParams
from tokenmill.engine.core import EngineCore
from tokenmill.errors import EngineStoppedError
from tokenmill.frontend.cancellation import cancellation_check
from tokenmill.frontend.generate.constraints import ConstraintBuilder
from tokenmill.frontend.generate.reply_text import ReplyText
from tokenmill.frontend.runtime.threads import Lane, lane_for, lane_for_params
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
    assert max(lane_for(prompt), lane_for_params(params or SamplingParams())) is lane


@pytest.mark.parametrize(
    ("prompt", "params", "takes_thread"),
    [
        ([5, 6], None, False),
        ({"prompt_token_ids": [5, 6], "cache_salt": "a"}, None, False),
        ("a", None, True),
        ([5, 6], GRAMMAR, True),
        ([5, 6], SamplingParams(n=2), True),
    ],
)
def test_only_a_few_ids_are_prepared_on_the_event_loop(served, prompt, params, takes_thread):
    with mock.patch.object(served._threads, "run", wraps=served._threads.run) as run:
        asyncio.run(served.prepare(prompt, params))
    assert run.called is takes_thread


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
    choices, init = [], ReplyText.__init__
    monkeypatch.setattr(ReplyText, "__init__", lambda *args: choices.append(1) or init(*args))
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


def test_the_prompts_of_a_request_share_its_settings(served, monkeypatch):
    built, build = [], ConstraintBuilder.build
    monkeypatch.setattr(ConstraintBuilder, "build", lambda *a: built.append(a) or build(*a))
    form = StructuredOutputsParams(regex="[a-z]+", reasoning_parser="qwen3")
    params = SamplingParams(
        n=2, seed=3, max_tokens=6, logit_bias={7: 1}, stop_token_ids=[9], structured_outputs=form
    )
    prompts = ["a", "b <think>", "c", "d <think>"]

    async def main():
        together = await served.prepare_all(prompts, params)
        assert len(built) == 2  # One within reasoning, and one before it.
        for prompt, request in zip(prompts, together, strict=True):
            alone = await collect(served.generate(prompt, params))
            assert (await collect(served.stream(request)))[-1].outputs == alone[-1].outputs
        return [choice.sequence for request in together for choice in request.choices]

    sequences = asyncio.run(main())
    assert len({(id(s.sampling.logit_bias), id(s.stop_token_ids)) for s in sequences}) == 1


def test_a_finished_choice_keeps_no_state_of_its_grammar(served):
    params = SamplingParams(n=2, stop="b", structured_outputs=StructuredOutputsParams(regex="a+ba"))
    params.logit_bias = {served.tokenizer.convert_tokens_to_ids("b"): 100}

    async def main():
        request = await served.prepare(PROMPT, params)
        first = request.choices[0].constraint.mask()
        assert (await collect(served.stream(request)))[-1].outputs[0].text.endswith("aba")
        for choice in request.choices:
            assert choice.constraint.mask() is first
            assert choice.text._check._replayed == 0

    asyncio.run(main())


def test_a_list_of_bad_words_is_left_when_its_client_is(served):
    words, checks = [f"left{number}" for number in range(100)], itertools.count()

    def check():
        if next(checks) == 5:
            raise CancelledError

    context = contextvars.copy_context()
    context.run(cancellation_check.set, check)
    with pytest.raises(CancelledError):
        context.run(served._preparer._constraints.build, bad_words=words)
