import random

import pytest

from tests.support.fake_worker import FakeStore
from tests.support.scheduler import Rig
from tokenmill.config.sections import CacheRules
from tokenmill.errors import InvalidRequestError
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.request import EngineRequest, Sampling
from tokenmill.messages.step import StepResult


def test_a_long_prompt_is_chunked_and_sampled_at_its_end() -> None:
    rig = Rig(tokens=8)
    rig.add(0, range(19), max_tokens=2)
    assert [rig.step(), rig.step()] == [[(0, 0, 8)], [(0, 8, 16)]]
    assert not rig.outputs
    assert rig.scheduler.stats().num_computed_prompt_tokens == 16
    assert [rig.step(), rig.step()] == [[(0, 16, 19)], [(0, 19, 20)]]
    assert rig.scheduler.stats().num_computed_prompt_tokens == 19
    assert [output.finish_reason for output in rig.outputs] == [None, "length"]


def test_the_worker_hears_of_the_last_release() -> None:
    rig = Rig()
    rig.add(0, [1])
    rig.step()
    assert rig.scheduler.has_work
    assert (rig.step(), rig.plan.releases, rig.scheduler.has_work) == ([], (0,), False)


@pytest.mark.parametrize(
    ("caching", "salt", "start"), [(True, "", 8), (True, "other", 0), (False, "", 0)]
)
def test_requests_of_one_step_share_a_prefix(caching: bool, salt: str, start: int) -> None:
    rig = Rig(caching=caching)
    rig.add(0, [*range(10), 50])
    rig.add(1, [*range(10), 60], cache_salt=salt)
    assert rig.step() == [(0, 0, 11), (1, start, 11)]
    assert [output.num_cached_tokens for output in rig.outputs] == [0, start]


def test_a_prefix_longer_than_a_step_is_computed_once() -> None:
    rig = Rig(tokens=7)
    for index in range(5):
        rig.add(index, [*range(20), 50 + index])
    rig.drain()
    assert rig.worker.runner.num_computed == 20 + 5


def test_a_hit_leaves_a_token_to_compute() -> None:
    rig = Rig()
    rig.add(0, range(8))
    rig.add(1, range(8))
    assert rig.step() == [(0, 0, 8), (1, 4, 8)]


def test_a_reply_is_cached_for_the_next_turn() -> None:
    rig = Rig()
    rig.add(0, [1, 2], max_tokens=11)
    rig.drain()
    rig.add(1, [1, 2, *(output.token_ids[0] for output in rig.outputs), 3])
    assert rig.step() == [(1, 12, 14)]


def test_an_abort_in_flight_spares_the_request_that_shares_its_blocks() -> None:
    rig = Rig()
    rig.add(0, range(9), max_tokens=3)
    rig.add(1, range(10), max_tokens=3)
    plan = rig.scheduler.schedule()
    rig.scheduler.abort(0)
    rig.scheduler.abort(0)
    outputs = rig.scheduler.commit(plan, rig.worker.execute(plan))
    assert [output.request_id for output in outputs] == [1]
    assert rig.scheduler.stats().num_free_blocks == 64 - 3
    assert rig.drain() == [1]


def test_scored_prompts_keep_to_the_logit_rows_and_skip_the_cache() -> None:
    rig = Rig(rows=4)
    rig.add(0, range(10))
    rig.drain()
    rig.add(1, range(10), max_tokens=0, prompt_logprobs=0)
    assert [rig.step() for _ in range(3)] == [[(1, 0, 4)], [(1, 4, 8)], [(1, 8, 10)]]
    output = rig.outputs[-1]
    assert [score.token_id for score in output.prompt_scores] == list(range(1, 10))
    assert (output.token_ids, output.finish_reason) == ((), "length")


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [2, 1, 3, 0])])
def test_the_policy_orders_the_line(policy: str, order: list[int]) -> None:
    rig = Rig(seqs=1, policy=policy)
    for index, priority in enumerate([5, 0, -1, 0]):
        rig.add(index, [1], priority=priority)
    assert rig.drain() == order


def test_an_urgent_request_displaces_nobody() -> None:
    rig = Rig(seqs=1, policy="priority")
    rig.add(0, [1], max_tokens=5, priority=9)
    rig.step()
    rig.add(1, [2])
    assert (rig.drain(), rig.scheduler.stats().num_preemptions) == ([0, 1], 0)


def test_a_decode_goes_on_beside_a_more_urgent_long_prompt() -> None:
    rig = Rig(tokens=8, policy="priority")
    rig.add(0, [1], max_tokens=9, priority=9)
    rig.step()
    rig.add(1, range(40))
    rig.step()
    assert rig.step() == [(0, 2, 3), (1, 7, 14)]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1]), ("priority", [1, 0])])
def test_the_last_in_rank_is_preempted_and_only_once(policy: str, order: list[int]) -> None:
    rig = Rig(blocks=6, policy=policy)
    rig.add(0, [1], max_tokens=20, priority=1)
    rig.step()
    rig.add(1, [2], max_tokens=20)
    assert (rig.drain(), rig.scheduler.stats().num_preemptions) == (order, 1)


def test_a_request_waits_rather_than_start_and_be_preempted() -> None:
    rig = Rig(blocks=4)
    rig.add(0, range(8), max_tokens=4)
    rig.add(1, range(10, 18), max_tokens=4)
    assert (rig.drain(), rig.scheduler.stats().num_preemptions) == ([0, 1], 0)


@pytest.mark.parametrize(
    ("drawn", "kept", "reason"),
    [
        ((1, 9, 2), (1, 9), "stop"),
        ((1, 2, 3, 9), (1, 2, 3), "length"),
        ((1, 2, 9),) * 2 + ("stop",),
    ],
)
def test_several_tokens_are_cut_where_the_reply_ends(drawn, kept, reason) -> None:
    rig = Rig()
    rig.add(0, [1], max_tokens=3, stop_token_ids=frozenset({9}))
    result = StepResult([drawn])
    (output,) = rig.scheduler.commit(rig.scheduler.schedule(), result)
    assert (output.token_ids, output.finish_reason) == (kept, reason)


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 8), (8, 1), (9, 0)])
def test_the_longest_request_runs_and_a_longer_one_is_refused(length, max_tokens) -> None:
    rig = Rig(blocks=2)
    with pytest.raises(InvalidRequestError, match="9 tokens that the KV cache can hold"):
        rig.add(0, range(length + 1), max_tokens)
    rig.add(1, range(length), max_tokens, prompt_logprobs=0)
    assert rig.drain() == [1]
    assert len(rig.outputs[0].prompt_scores) == length - 1


def test_a_long_line_survives_aborts_anywhere() -> None:
    rig = Rig()
    for index in range(30_000):
        rig.add(index, [1])
    for index in range(30_000):
        if (victim := index * 7919 % 30_000) % 10_000 != 5:
            rig.scheduler.abort(victim)
    assert rig.scheduler.stats().num_waiting == 3
    assert rig.drain() == [5, 10_005, 20_005]


def test_blocks_that_leave_a_window_are_freed() -> None:
    rig = Rig(tokens=8, blocks=6, rules=CacheRules((9,)))
    rig.add(0, range(100), max_tokens=100)
    assert (rig.drain(), rig.scheduler.stats().num_preemptions) == ([0], 0)


def test_drafts_keep_no_blocks_that_have_left_a_window() -> None:
    rig = Rig(tokens=8, rules=CacheRules((9,)))
    rig.drafts = (1,) * 7
    rig.add(0, range(5), max_tokens=100)
    while rig.step():
        assert rig.scheduler.stats().num_free_blocks >= 64 - 6


def test_drafts_keep_nobody_waiting() -> None:
    rig = Rig(rows=8)
    rig.drafts = (1,) * 7
    rig.add(0, range(5), max_tokens=100)
    rig.step()
    rig.add(1, [7, 8])
    rig.add(2, [9])
    assert rig.step() == [(0, 5, 11), (1, 0, 2), (2, 0, 1)]
    rig.step()
    assert len(rig.plan.spans.others[0].drafts) == 7


def test_groups_with_and_without_a_window_share_the_pool() -> None:
    rig = Rig(tokens=8, blocks=50 + 2 * 6, rules=CacheRules((None, 9, 9)))
    with pytest.raises(InvalidRequestError, match="201 tokens"):
        rig.add(0, range(100), max_tokens=102)
    rig.add(1, range(100), max_tokens=101)
    assert rig.drain() == [1]


def test_a_hit_needs_only_the_blocks_within_a_window() -> None:
    rig = Rig(tokens=8, blocks=6, rules=CacheRules((9,)))
    rig.add(0, range(100))
    rig.drain()
    rig.add(1, range(103))
    assert rig.step() == [(1, 100, 103)]


def test_convolutions_do_not_push_conversations_out_of_the_cache() -> None:
    """All the blocks of these four conversations are three times the pool."""
    rig = Rig(tokens=16, blocks=400, rules=CacheRules((None, 3, 3, 3, 3)))
    chats = [[first] * 220 for first in range(4)]
    for turn in range(3):
        for index, chat in enumerate(chats):
            rig.outputs.clear()
            rig.add(4 * turn + index, chat, max_tokens=9)
            rig.drain()
            assert rig.outputs[0].num_cached_tokens == ((len(chat) - 2) // 4 * 4 if turn else 0)
            chat += [*(output.token_ids[0] for output in rig.outputs), 7]
        if not turn:  # A branch in the middle finds one of the blocks that are kept in between.
            rig.add(99, [0] * 150 + [1])
            assert (rig.drain()[-1], rig.outputs[-1].num_cached_tokens) == (99, 128)


def test_a_reset_stops_no_save_and_keeps_no_load_in_flight() -> None:
    store = FakeStore(random.Random(1), holds_replies=True)
    producer = Rig(tokens=8, store=store)
    producer.add(0, range(41))
    producer.step()
    producer.scheduler.reset_prefix_cache(recompute_running=False)
    producer.drain()
    assert len(store.entries) == 10

    consumer = Rig(store=store)
    consumer.add(0, range(41))
    assert (consumer.step(), len(consumer.plan.transfers)) == ([], 1)
    assert consumer.scheduler.stats().num_free_blocks == 64 - 10
    consumer.scheduler.reset_prefix_cache(recompute_running=False)
    consumer.scheduler.abort(0)
    consumer.drain()
    store.entries.clear()
    consumer.add(1, range(41))
    consumer.drain()
    assert consumer.outputs[0].num_cached_tokens == 0


def test_an_encoder_takes_whole_prompts_and_no_hits() -> None:
    rig = Rig(tokens=16, rules=CacheRules(whole_prompts=True))
    for index in range(3):
        rig.add(index, range(7), max_tokens=0)
    assert [rig.step(), rig.step()] == [[(0, 0, 7), (1, 0, 7)], [(2, 0, 7)]]


def test_the_least_recently_used_adapter_gives_up_its_slot() -> None:
    rig, loads = Rig(num_adapter_slots=2), []
    for index, name in enumerate([b"a", b"b", b"a", b"c", b"a", b"b"]):
        rig.add(index, [1], adapter=Adapter(name, {}))
        rig.step()
        loads += [(slot, adapter.digest) for slot, adapter in rig.plan.adapters]
    assert loads == [(0, b"a"), (1, b"b"), (1, b"c"), (1, b"b")]


def test_plans_in_flight_split_the_requests_evenly() -> None:
    rig = Rig(num_stages=3)
    for index in range(6):
        rig.add(index, [index], max_tokens=9)
    plans = list(iter(rig.scheduler.schedule, None))
    assert [[span.request_id for span in plan.spans] for plan in plans] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(("may", "ends"), [(True, [1, 2]), (False, [1])])
def test_a_request_runs_ahead_unless_it_is_told_not_to(may, ends) -> None:
    scheduler = Rig(runs_ahead=True).scheduler
    scheduler.add(EngineRequest(0, (1,), 9, Sampling(presence_penalty=1)))
    scheduler.set_may_run_ahead(0, may)
    assert [span.end for plan in iter(scheduler.schedule, None) for span in plan.spans] == ends


def test_a_producer_replies_only_once_a_consumer_can_load_the_prompt() -> None:
    store = FakeStore(random.Random(1), holds_replies=True)
    producer = Rig(tokens=8, store=store)
    producer.add(0, range(41))
    while not producer.outputs:
        producer.step()
    assert len(store.entries) == 10
    consumer = Rig(store=store)
    for index in range(3):
        consumer.add(index, range(41))
    consumer.drain()
    assert [output.num_cached_tokens for output in consumer.outputs] == [40] * 3
    assert consumer.scheduler.stats().num_transferred_tokens == 40
