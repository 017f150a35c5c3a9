"""Control messages reach every scheduler and worker, between steps, and change no reply."""

import asyncio
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.streams import collect
from tokenmill import LLM, AsyncLLM, EngineArgs, SamplingParams
from tokenmill.engine.loop import EngineLoop
from tokenmill.engine.startup import start_engine
from tokenmill.errors import EngineStoppedError
from tokenmill.messages.control import LimitThreads, ResetPrefixCache
from tokenmill.messages.request import EngineRequest, Sampling
from tokenmill.models.registry import open_supported

SHORT = SamplingParams(max_tokens=1)
PROMPTS = [[first, *range(300, 370)] for first in (100, 200)]


def run(engine, until=lambda outputs: False):
    outputs = []
    while engine.has_work and not until(outputs):
        outputs += engine.step()
    return outputs


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("options", [{"async_scheduling": True}, {"pipeline_parallel_size": 2}])
def test_plans_in_flight_end_first_and_lose_no_token(tiny_model, options, recompute):
    args = EngineArgs(tiny_model, num_threads=1, **options)
    engine, ids = start_engine(args, open_supported(tiny_model)), iter(range(99))

    def add(prompt, max_tokens=40):
        engine.add(EngineRequest(next(ids), tuple(prompt), max_tokens, Sampling(1), logprobs=0))

    def scores(outputs, id_):
        return [score for output in outputs if output.request_id == id_ for score in output.scores]

    try:
        for prompt in PROMPTS:
            add(prompt)
        outputs = run(engine, until=lambda outputs: len(outputs) > 10)
        assert engine._in_flight
        engine.control(ResetPrefixCache(recompute))
        assert not engine._in_flight
        assert engine.stats().num_preemptions == 2 * recompute
        outputs += run(engine)

        # Only what was computed again may be reused.
        reply = [score.token_id for score in scores(outputs, 0)]
        add(PROMPTS[0] + reply, 1)
        assert (run(engine)[0].num_cached_tokens > 0) == recompute

        engine.control(ResetPrefixCache())
        for prompt in PROMPTS:
            add(prompt)
        undisturbed = run(engine)
        assert not any(output.num_cached_tokens for output in undisturbed)
        assert len(reply) == 40
        assert [scores(outputs, n) for n in (0, 1)] == [scores(undisturbed, n) for n in (3, 4)]
        assert engine.stats().num_free_blocks == engine.stats().num_blocks
    finally:
        engine.close()


@pytest.mark.parametrize("replicas", [1, 2])
def test_async_llm_resets_every_replica_beside_a_running_request(tiny_model, replicas):
    long = SamplingParams(max_tokens=1500, seed=0, ignore_eos=True)

    async def cached(llm):
        streams = [llm.generate({"prompt_token_ids": prompt}, SHORT) for prompt in PROMPTS]
        return [(await collect(stream))[-1].num_cached_tokens for stream in streams]

    async def main(llm):
        assert await cached(llm) == [0, 0]
        assert min(await cached(llm)) >= 64
        stream = llm.generate("Hi", long)
        await anext(stream)
        assert await llm.reset_prefix_cache() is True
        assert llm.stats().num_running == 1
        await stream.aclose()
        while llm.stats().num_running:
            await asyncio.sleep(0.002)
        # The replicas take turns, from the first again after a reset, so a kept block would hit.
        assert await cached(llm) == [0, 0]
        llm.shutdown()
        with pytest.raises(EngineStoppedError, match="shut down"):
            await llm.reset_prefix_cache()

    with AsyncLLM(tiny_model, num_threads=1, data_parallel_size=replicas) as llm:
        asyncio.run(main(llm))


def test_llm_resets_every_replica(tiny_model):
    def cached(llm):
        return [llm.generate([p], SHORT, use_tqdm=False)[0].num_cached_tokens for p in PROMPTS]

    with LLM(tiny_model, num_threads=1, data_parallel_size=2) as llm:
        assert cached(llm) == [0, 0]  # The replicas take turns, and do so anew after a reset.
        assert min(cached(llm)) >= 64
        assert llm.reset_prefix_cache() is True
        assert cached(llm) == [0, 0]


def test_a_loop_that_fails_refuses_the_messages_that_wait_and_all_later_ones():
    may_fail, errors = threading.Event(), []

    def control(message):
        assert may_fail.wait(60)
        raise OSError("the device has gone")

    engine = SimpleNamespace(has_work=False, control=control, check=dict, close=dict)
    listener = SimpleNamespace(on_outputs=lambda *_: None, on_stop=errors.append)
    loop = EngineLoop(engine, listener, "loop")
    waiting = [loop.control(ResetPrefixCache()) for _ in range(2)]
    may_fail.set()
    loop.thread.join(60)
    for future in (*waiting, loop.control(ResetPrefixCache())):
        assert isinstance(future.exception(0), EngineStoppedError)
    assert [str(error) for error in errors] == ["the device has gone"]


def test_threads_beyond_a_limit_sleep_and_no_token_changes(tiny_model):
    def time_on_core(threads):
        time.sleep(0.1)  # An idle thread spins for a moment.
        return [(each / "schedstat").read_text().split()[0] for each in threads]

    checkpoint = open_supported(tiny_model)
    before = set(Path("/proc/self/task").iterdir())
    engine = start_engine(EngineArgs(tiny_model, num_threads=3), checkpoint)
    threads, replies, awake = sorted(set(Path("/proc/self/task").iterdir()) - before), [], []
    try:
        for id_, most in enumerate([1, 3, 2, 3]):
            engine.control(LimitThreads(most))
            earlier = time_on_core(threads)
            engine.add(EngineRequest(id_, tuple(PROMPTS[0]), 8, Sampling(1), logprobs=0))
            replies.append([score for output in run(engine) for score in output.scores])
            awake.append(sum(a != b for a, b in zip(earlier, time_on_core(threads), strict=True)))
    finally:
        engine.close()
    assert awake == [0, 2, 1, 2]
    assert replies[1:] == replies[:-1]
