"""Random arrivals, aborts, features and tight memory, against each request worked out alone."""

import dataclasses
import itertools
import random
from collections import Counter, deque

import numpy as np
import pytest

from tests.support.fake_worker import VOCAB_SIZE, EagerSpeculator, FakeStore, FakeWorker, Oracle
from tokenmill.config.sections import CacheRules, MediaRules, SchedulerConfig, StepLimits
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.control import ResetPrefixCache
from tokenmill.messages.media import Media, PlacedMedia
from tokenmill.messages.request import EngineOutput, EngineRequest, RequestId, Sampling
from tokenmill.scheduler import waiting
from tokenmill.scheduler.scheduler import Scheduler

ADAPTERS = [Adapter(name, {}) for name in (b"a", b"b", b"c")]
LARGEST_IMAGE = 7


@pytest.fixture(autouse=True)
def _short_epochs(monkeypatch):
    monkeypatch.setattr(waiting, "_ADMISSIONS_PER_EPOCH", 6)


def random_config(rng: random.Random, is_recurrent: bool) -> SchedulerConfig:
    windows = rng.choice([(None,), (None,), (2,), (7,), (None, 3), (5, None, 5), (2, 9)])
    num_stages, runs_ahead = rng.choice([(1, False), (1, False), (1, True), (2, False), (3, False)])
    return SchedulerConfig(
        StepLimits(
            rng.choice([1, 3, 8, 8]),
            rng.choice([1, 5, 16, 64]),
            rng.choice([1, 4, 9, 32]),
            num_state_slots=is_recurrent and rng.choice([1, 2, 3, 5, 9, 40]),
            blocks_per_state=2 * is_recurrent,
        ),
        num_blocks=rng.choice([1, 4, 8, 12, 16, 60]) * len(windows),
        enable_prefix_caching=rng.random() < 0.8,
        policy=rng.choice(["fcfs", "priority"]),
        block_size=rng.choice([1, 2, 4]),
        rules=CacheRules(
            windows, long_after=rng.choice([None, None, 11]), is_recurrent=is_recurrent
        ),
        num_adapter_slots=rng.choice([1, 2, 3]),
        num_stages=num_stages,
        runs_ahead=runs_ahead,
        long_prefill_token_threshold=rng.choice([0, 0, 0, 3]),
        position_cost=rng.choice([0, 0.2]),
        lookahead=rng.choice([0, 0, 5]),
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
                sampling=Sampling(seed=rng.randrange(2), presence_penalty=rng.random() < 0.05),
                stop_token_ids=frozenset(rng.choice([(), (), (0,)])),
                logprobs=rng.choice([None, 0]),
                prompt_logprobs=rng.choice([None, None, 0]),
                priority=rng.randint(-1, 1),
                cache_salt=rng.choice(["", "", "", "other"]),
                adapter=rng.choice([None, None, None, rng.choice(ADAPTERS)]),
                group=rng.choice([None, -1, -1, -2]),
                stream_interval=(1, 1, 2, 5)[index % 4],
            )
        )
    return requests


def with_tower(rng: random.Random, config: SchedulerConfig) -> SchedulerConfig:
    rules = MediaRules(rng.choice([0.1, 3]), rng.choice([0, 6, 99]), rng.choice([0, LARGEST_IMAGE]))
    limits, room = config.limits, rules.whole_tokens
    limits = dataclasses.replace(
        limits,
        max_num_batched_tokens=limits.max_num_batched_tokens + room,
        max_logit_rows=limits.max_logit_rows + room,
    )
    return dataclasses.replace(config, limits=limits, media=rules)


def with_images(rng: random.Random, request: EngineRequest, longest: int) -> EngineRequest:
    """Images of one size often lie in one place, so only their digests tell prompts apart."""
    media, start = [], 0
    while rng.random() < 0.8:
        kind = rng.choice([len(media) % 3] * 5 + [3, 4, 5])
        size, start = (1, 3, LARGEST_IMAGE)[kind % 3], start + rng.choice([0, 2, 2, 2, 2, 2])
        if start + size > min(len(request.prompt), longest - 1):
            break
        media.append(PlacedMedia(start, Media(bytes([kind]) * 16, 4 * size, size, data=np.ones(1))))
        start += size
    return dataclasses.replace(request, media=tuple(media))


def traffic_of(rng: random.Random, is_recurrent: bool, has_images: bool):
    config = random_config(rng, is_recurrent)
    config = with_tower(rng, config) if has_images else config
    requests = random_requests(rng, longest := config.max_request_len)
    return config, [with_images(rng, each, longest) if has_images else each for each in requests]


def check_outputs(
    request: EngineRequest, oracle: Oracle, outputs: list[EngineOutput], aborted: bool
) -> None:
    prompt, reply, reason = list(request.prompt), [], "length"
    while len(reply) < request.max_tokens and reason == "length":
        reply.append(oracle.next_token(prompt + reply))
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

    scores = [oracle.score(prompt + tokens[:i], token) for i, token in enumerate(tokens)]
    assert [s for output in outputs for s in output.scores] == (
        [] if request.logprobs is None else scores
    )
    prompt_scores = tuple(oracle.score(prompt[:i], prompt[i]) for i in range(1, len(prompt)))
    assert outputs[0].prompt_scores == (() if request.prompt_logprobs is None else prompt_scores)
    assert not any(output.prompt_scores for output in outputs[1:])
    assert {output.num_cached_tokens for output in outputs} == {outputs[0].num_cached_tokens}
    assert outputs[0].num_cached_tokens < len(prompt)


def run_traffic(seed: int, is_recurrent: bool, has_images: bool = False) -> Counter[str]:
    rng = random.Random(seed)
    config, requests = traffic_of(rng, is_recurrent, has_images)
    oracles = {request.id: Oracle(request, config.rules.long_after) for request in requests}
    store = rng.choice([None, FakeStore(rng, loss=0.05, holds_replies=rng.random() < 0.5)])
    speculator = rng.choice([None, EagerSpeculator(rng, oracles)])
    worker = FakeWorker(
        config,
        store=store,
        speculator=speculator,
        overlaps=rng.random() < 0.5,
    )
    scheduler, in_flight = Scheduler(config, store), deque()
    pending, live, paused, aborted = requests[::-1], [], [], set()
    outputs = {request.id: [] for request in requests}
    seen = Counter()

    def disturb() -> None:
        while pending and rng.random() < 0.3:
            live.append(pending[-1].id)
            scheduler.add(pending.pop())
        if paused and rng.random() < 0.3 and (resumed := paused.pop(0)) in scheduler._states:
            scheduler.set_paused(resumed, False)
        if live and rng.random() < 0.02:
            victim = live.pop(rng.randrange(len(live)))
            aborted.add(victim)
            scheduler.abort(victim)

    def late_masks(plan) -> list[RequestId]:
        """Their sequences are paused until after this plan, as `Constraints` does it."""
        ids = [span.request_id for span in plan.spans if span.samples and outputs[span.request_id]]
        late = [id_ for id_ in ids if config.runs_ahead and rng.random() < 0.03]
        seen["late masks"] += len(late)
        for id_ in late:
            scheduler.set_paused(id_, True)
        return late

    for _ in range(20_000):
        if not (pending or scheduler.has_work):
            break
        disturb()
        while (plan := scheduler.schedule()) is not None:
            late = late_masks(plan)
            in_flight.append((plan, worker.begin(plan._replace(awaits_masks=bool(late))), late))
            if late:
                worker.restrict(dict.fromkeys(late, ()))
            seen.update(decodes=len(plan.spans.request_ids))
            seen["drafts ahead"] += len(in_flight) > 1 and any(s.drafts for s in plan.spans.others)
            assert scheduler.stats().num_running == len(worker.held)
            assert not any(span.request_id in paused for span in plan.spans)
            seen.update(copies=len(plan.copies), overlapped=len(in_flight) > 1)
            seen.update(encodes=len(plan.encodes), evictions=len(plan.evictions))
            seen["loaded_states"] += sum(
                transfer.direction == "load" and transfer.blocks[0] >= config.num_blocks
                for transfer in plan.transfers
            )
            disturb()
        assert len(in_flight) <= config.max_plans_in_flight
        plan, finish, late = in_flight.popleft()
        paused += late
        for output in scheduler.commit(plan, finish()):
            assert output.request_id not in late or output.finish_reason, "held for a connector"
            assert output.request_id in live
            outputs[output.request_id].append(output)
            most = requests[output.request_id].stream_interval
            assert speculator or len(output.token_ids) <= most
            seen["joined"] += not speculator and len(output.token_ids) > 1
            seen["hits"] += output.num_cached_tokens > 0
            if output.finish_reason:
                live.remove(output.request_id)
            elif not config.runs_ahead and rng.random() < 0.05:
                seen["pauses"] += 1
                paused.append(output.request_id)
                scheduler.set_paused(output.request_id, True)
        if not in_flight and rng.random() < 0.01:
            seen["resets"] += scheduler.stats().num_running > 0
            scheduler.reset_prefix_cache(recompute_running=rng.random() < 0.5)
            worker.control(ResetPrefixCache(False))
    else:
        pytest.fail("the requests never end")

    assert not live
    assert not worker.held
    assert scheduler.stats().num_free_blocks == config.num_blocks
    assert scheduler.stats().num_free_state_slots == config.limits.num_state_slots
    for request in requests:
        check_outputs(request, oracles[request.id], outputs[request.id], request.id in aborted)
    stats = scheduler.stats()
    seen.update(aborts=len(aborted), preemptions=stats.num_preemptions)
    seen.update(loaded=stats.num_transferred_tokens, accepted=stats.num_accepted_tokens)
    return seen


@pytest.mark.parametrize("count", [200, pytest.param(6000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", ["paged", "recurrent", "images"])
def test_every_request_ends_as_it_would_alone(count: int, model: str) -> None:
    seen = Counter()
    for seed in range(count * 3 // 2 if model == "images" else count):
        is_recurrent = model == "recurrent" or (model == "images" and seed % 3 == 0)
        try:
            seen += run_traffic(seed, is_recurrent, model == "images")
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert len(seen) == (16 if model == "images" else 13 - 2 * (model == "recurrent"))
    assert {"recurrent": "copies", "paged": "loaded_states"}.get(model) not in seen
    assert min(seen.values()) > 100


def outlast_flood(seed: int) -> int:
    """Some requests, beside others that never stop coming. How many of those ended meanwhile."""
    rng = random.Random(seed)
    config, kinds = traffic_of(rng, is_recurrent=seed % 2 == 1, has_images=seed % 3 == 2)
    scheduler, worker, in_flight = Scheduler(config), FakeWorker(config), deque()
    victims, ids = {request.id for request in kinds[:5]}, itertools.count(100)
    for request in kinds[:5]:
        scheduler.add(request)
    # Each is more urgent than the victims, and some are shorter or come in one endless group.
    flood = [dataclasses.replace(r, priority=-2, max_tokens=r.max_tokens % 4) for r in kinds[5:]]
    num_others = 0
    while victims:
        assert num_others < 400, f"{victims} starve"
        while scheduler.stats().num_waiting < 10:
            scheduler.add(dataclasses.replace(rng.choice(flood), id=next(ids)))
        in_flight += [(plan, worker.execute(plan)) for plan in iter(scheduler.schedule, None)]
        for output in scheduler.commit(*in_flight.popleft()):
            if output.finish_reason:
                num_others += output.request_id not in victims
                victims.discard(output.request_id)
    return num_others


@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_nothing_starves(count: int) -> None:
    assert sum(map(outlast_flood, range(count))) > 10 * count
