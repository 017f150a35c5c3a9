"""Seeded random arrivals, aborts and tight memory, against each request worked out alone."""

import random
from collections import Counter

import pytest

from tests.support.fake_worker import VOCAB_SIZE, FakeWorker, next_token, score
from tokenmill.config.sections import SchedulerConfig, StepLimits
from tokenmill.messages.request import EngineOutput, EngineRequest, RequestId, Sampling
from tokenmill.scheduler.scheduler import Scheduler


def random_config(rng: random.Random) -> SchedulerConfig:
    return SchedulerConfig(
        StepLimits(rng.choice([1, 3, 8, 8]), rng.choice([1, 5, 16, 64]), rng.choice([1, 4, 9, 32])),
        num_blocks=rng.choice([1, 4, 8, 12, 16, 60]),
        enable_prefix_caching=rng.random() < 0.8,
        policy=rng.choice(["fcfs", "priority"]),
        block_size=rng.choice([1, 2, 4]),
    )


def random_requests(rng: random.Random, longest: int) -> list[EngineRequest]:
    longest = min(longest, 50)
    stems = [rng.choices(range(VOCAB_SIZE), k=longest) for _ in range(2)]
    requests = []
    for index in range(25):
        length = rng.randint(1, rng.choice([longest, -(-longest // 4)]))
        shared = rng.choice([length, rng.randint(0, length)])
        prompt = rng.choice(stems)[:shared] + rng.choices(range(VOCAB_SIZE), k=length - shared)
        requests.append(
            EngineRequest(
                RequestId(index),
                tuple(prompt),
                max_tokens=rng.choice([longest - length, rng.randint(0, longest - length)]),
                sampling=Sampling(seed=rng.randrange(2)),
                stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
                logprobs=rng.choice([None, 0]),
                prompt_logprobs=rng.choice([None, None, 0]),
                priority=rng.randint(-1, 1),
                cache_salt=rng.choice(["", "", "", "other"]),
            )
        )
    return requests


def check_outputs(request: EngineRequest, outputs: list[EngineOutput], aborted: bool) -> None:
    prompt, reply, reason = list(request.prompt), [], "length"
    while len(reply) < request.max_tokens and reason == "length":
        reply.append(next_token(prompt + reply, request.sampling.seed))
        if reply[-1] in request.stop_token_ids:
            reason = "stop"

    tokens = [token for output in outputs for token in output.token_ids]
    reasons = [output.finish_reason for output in outputs]
    if aborted:
        assert tokens == reply[: len(tokens)]
        assert not any(reasons)
    else:
        assert tokens == reply
        assert reasons == [None] * (len(outputs) - 1) + [reason]
    if not outputs:
        return

    scores = [score(prompt + tokens[:i], token) for i, token in enumerate(tokens)]
    assert [s for output in outputs for s in output.scores] == (
        [] if request.logprobs is None else scores
    )
    prompt_scores = tuple(score(prompt[:i], prompt[i]) for i in range(1, len(prompt)))
    assert outputs[0].prompt_scores == (() if request.prompt_logprobs is None else prompt_scores)
    assert not any(output.prompt_scores for output in outputs[1:])
    assert {output.num_cached_tokens for output in outputs} == {outputs[0].num_cached_tokens}
    assert outputs[0].num_cached_tokens < len(prompt)


def run_traffic(seed: int) -> Counter[str]:
    rng = random.Random(seed)
    config = random_config(rng)
    scheduler, worker = Scheduler(config), FakeWorker(config, rng.choice([1, 1, 1, 3]))
    requests = random_requests(rng, config.max_request_len)
    pending, live, aborted = requests[::-1], [], set()
    outputs = {request.id: [] for request in requests}
    seen = Counter()

    def disturb() -> None:
        while pending and rng.random() < 0.3:
            live.append(pending[-1].id)
            scheduler.add(pending.pop())
        if live and rng.random() < 0.02:
            victim = live.pop(rng.randrange(len(live)))
            aborted.add(victim)
            scheduler.abort(victim)

    for _ in range(20_000):
        if not (pending or scheduler.has_work):
            break
        disturb()
        preemptions = scheduler.stats().num_preemptions
        plan = scheduler.schedule()
        result = worker.execute(plan)
        stats = scheduler.stats()
        assert stats.num_free_blocks == config.num_blocks - len(worker.held_blocks())
        assert stats.num_running == len(worker.rows)
        assert stats.num_running + stats.num_waiting == len(live)
        assert plan.spans or not live
        assert not (plan.admissions and stats.num_preemptions > preemptions)
        seen["copies"] += len(plan.copies)
        disturb()
        for output in scheduler.commit(plan, result):
            assert output.request_id in live
            outputs[output.request_id].append(output)
            seen["hits"] += output.num_cached_tokens > 0
            if output.finish_reason:
                live.remove(output.request_id)
    else:
        pytest.fail("the requests never end")

    assert not live
    assert not worker.rows
    assert scheduler.stats().num_free_blocks == config.num_blocks
    for request in requests:
        check_outputs(request, outputs[request.id], request.id in aborted)
    seen.update(aborts=len(aborted), preemptions=scheduler.stats().num_preemptions)
    return seen


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_every_request_ends_as_it_would_alone(first_seed: int) -> None:
    seen = Counter()
    for seed in range(first_seed, first_seed + 100):
        try:
            seen += run_traffic(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(seen["hits"], seen["copies"], seen["aborts"], seen["preemptions"]) > 100
