"""How requests share steps, seats and blocks."""

import itertools

import pytest

from tests.support.scheduler import Rig
from tokenmill.scheduler import waiting

LONG = [n % 199 for n in range(240)]


def sizes(spans):
    return {request_id: end - start for request_id, start, end in spans}


def roomy(**options):
    return Rig(**{"blocks": 400, "tokens": 32} | options)


@pytest.mark.parametrize("priority", [-1, 0, 1])
def test_a_short_prompt_starts_in_the_next_step_of_a_long_one(priority):
    rig = roomy(policy="priority")
    rig.add(0, LONG)
    rig.add(1, [200, *LONG])
    rig.step()
    rig.add(2, [201] * 5, priority=priority)
    assert sizes(rig.step()) == {0: 16, 2: 5}
    assert rig.drain() == [2, 0, 1]


def test_a_cached_conversation_counts_as_short():
    rig = roomy()
    rig.add(0, LONG)
    rig.drain()
    rig.add(1, [200, *LONG[:200]])
    rig.step()
    rig.add(2, [*LONG, 7, 8])
    assert rig.step()[0] == (2, 240, 242)


def test_a_much_shorter_prompt_gets_half_of_each_step_and_a_like_one_waits():
    rig = roomy()
    rig.add(0, LONG)
    rig.step()
    rig.add(1, [200] * 200)
    rig.add(2, [201] * 64)
    assert [sizes(rig.step()) for _ in range(5)] == [{0: 16, 2: 16}] * 4 + [{0: 32}]


def test_an_urgent_prompt_takes_over_between_chunks():
    rig = roomy(policy="priority")
    rig.add(0, LONG[:80], priority=1)
    rig.step()
    rig.add(1, [200] * 192)
    assert [sizes(rig.step()) for _ in range(7)] == [{1: 32}] * 6 + [{0: 32}]


@pytest.mark.parametrize("priority", [-1, 0])
def test_overtaking_computes_no_prefix_twice(priority):
    rig = roomy(policy="priority")
    rig.add(0, LONG)
    rig.step()
    rig.add(1, [*LONG[:100], 200], priority=priority)
    assert rig.drain() == [1, 0]
    assert rig.worker.runner.num_computed == 241


def test_the_threshold_caps_each_prompt_and_leaves_the_rest_to_others():
    rig = roomy(long_prefill_token_threshold=12)
    for index in range(4):
        rig.add(index, [200 + index] * 100)
    assert sizes(rig.step()) == sizes(rig.step()) == {0: 12, 1: 12, 2: 8}


def test_chunks_shrink_as_attention_grows_and_beside_a_stream():
    rig = Rig(tokens=256, blocks=400, position_cost=1 / 40)
    rig.add(0, LONG)
    assert [sizes(rig.step())[0] for _ in range(4)] == [96, 48, 48, 48]

    rig = Rig(tokens=256, blocks=400)
    rig.add(0, [200], max_tokens=3)
    rig.step()
    rig.add(1, LONG)
    assert [sizes(rig.step()) for _ in range(3)] == [{0: 1, 1: 64}] * 2 + [{1: 112}]


def test_a_first_token_does_not_wait_for_a_whole_chunk():
    rig = Rig(tokens=256, blocks=400)
    rig.add(0, LONG[:250], prompt_logprobs=0)
    rig.add(1, [200] * 250)
    rig.scheduler.abort(0)
    rig.add(2, [201] * 250)
    assert sizes(rig.step()) == {1: 250, 2: 6}
    rig.add(3, [202] * 5)
    assert sizes(rig.step()) == {3: 5, 2: 64}


@pytest.mark.parametrize(("seqs", "blocks"), [(2, 400), (32, 400), (32, 40)])
def test_a_short_request_does_not_wait_for_many_choices(seqs, blocks):
    rig = Rig(seqs=seqs, blocks=blocks)
    for index in range(100):
        rig.add(index, [1, 2], max_tokens=30, group=0)
    for _ in range(10):
        rig.step()
    preemptions = rig.scheduler.stats().num_preemptions
    rig.add(100, [3] * 20, max_tokens=5)
    assert all(100 in sizes(rig.step()) for _ in range(5))
    assert rig.scheduler.stats().num_preemptions > preemptions
    finished = rig.drain()
    assert (finished[0], len(finished)) == (100, 101)


def test_a_first_token_does_not_wait_for_a_whole_step_of_a_list():
    rig = Rig(seqs=64, tokens=256, blocks=400, caching=False)
    for index in range(200):
        rig.add(index, [1] * 8, group=0)
    assert len(rig.step()) == 32
    rig.add(200, [2] * 5)
    assert list(sizes(rig.step())) == [*range(32, 40), 200]
    assert len(rig.step()) == 32


def test_a_list_of_prompts_takes_turns_with_a_later_one():
    rig = Rig(seqs=1)
    for index in range(6):
        rig.add(index, [index], group=index // 3)
    assert rig.drain() == [0, 3, 1, 4, 2, 5]


def test_two_large_requests_end_up_with_equal_seats_and_do_not_thrash():
    rig = Rig(seqs=32, blocks=400)
    for index in range(200):
        if index == 100:
            rig.step()
        rig.add(index, [index], max_tokens=20, group=index // 100)
    steps = [sizes(rig.step()) for _ in range(45)]
    assert sum(index >= 100 for index in steps[15]) >= 10
    assert abs(sum(index >= 100 for index in steps[-1]) - 16) <= 4
    rig.drain()
    assert rig.scheduler.stats().num_preemptions <= 12


def test_a_few_choices_start_together_and_are_never_displaced():
    rig = Rig(seqs=32, blocks=400)
    for index in range(64):
        rig.add(index, [index // 4] * 2, max_tokens=5, group=index // 4)
    assert sorted(rig.drain()[:32]) == list(range(32))
    assert not rig.scheduler.stats().num_preemptions


@pytest.mark.parametrize("is_running", [False, True])
def test_endless_urgent_traffic_starves_nobody(monkeypatch, is_running):
    monkeypatch.setattr(waiting, "_ADMISSIONS_PER_EPOCH", 8)
    rig = roomy(policy="priority", caching=False)
    rig.add(0, LONG, priority=9)
    if is_running:
        rig.step()
    for index in itertools.count(1):
        rig.add(index, [200] * 32)
        rig.step()
        if any(output.request_id == 0 for output in rig.outputs):
            break
        assert index < 40
    assert index > 16


def test_a_short_prompt_overtakes_in_a_pipeline():
    rig = roomy(num_stages=4)
    rig.add(0, LONG)
    rig.step()
    rig.add(1, [201] * 5)
    assert sizes(rig.step()) == {1: 5, 0: 16}


def test_a_prompt_that_was_starving_can_still_be_overtaken(monkeypatch):
    monkeypatch.setattr(waiting, "_ADMISSIONS_PER_EPOCH", 1)
    rig = roomy(policy="priority", caching=False)
    rig.add(0, LONG, priority=9)
    for index in range(1, 4):
        rig.add(index, [200] * 32)
    while 0 not in sizes(rig.step()):
        pass
    assert rig.scheduler.stats().num_waiting == 1
    rig.scheduler.abort(3)
    rig.add(4, [201] * 64)
    assert sizes(rig.step()) == {4: 16, 0: 16}


@pytest.mark.parametrize("count", [1, 40])
def test_requests_that_wait_for_a_prefix_hold_up_no_other(count):
    rig = roomy(policy="priority")
    rig.add(0, LONG, priority=1)
    rig.step()
    for index in range(count):
        rig.add(10 + index, [*LONG, index])
    rig.add(1, [201] * 5)
    assert sizes(rig.step()) == {1: 5, 0: 16}


def test_a_request_that_waits_for_its_mask_holds_up_no_other():
    rig = Rig()
    rig.add(0, [1], max_tokens=5, reply=(2,))
    rig.scheduler.set_paused(0, True)
    rig.add(1, [3])
    assert rig.step() == [(1, 0, 1)]
    rig.scheduler.set_paused(0, False)
    assert rig.step() == [(0, 0, 2)]


def test_no_seat_is_reclaimed_for_a_request_that_could_not_take_it():
    rig = Rig(seqs=32, blocks=400, policy="priority")
    for index in range(44):
        rig.add(index, [1], max_tokens=30, **({"group": 0} if index < 40 else {"priority": 5}))
    rig.step()
    rig.add(99, [2])
    assert (99 in sizes(rig.step()), rig.scheduler.stats().num_preemptions) == (True, 1)
