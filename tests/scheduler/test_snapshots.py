"""Where a recurrent model's prefix hits reach. The fake worker checks every state that is read."""

import random

import pytest

from tests.support.fake_worker import FakeStore, Oracle
from tests.support.scheduler import Rig
from tokenmill.messages.request import EngineRequest

SYSTEM = [1, 2, 3] * 14


def ask(rig, number, prompt, max_tokens=1, **options):
    """The tokens that hit, and the reply."""
    rig.outputs.clear()
    rig.add(number, prompt, max_tokens, **options)
    rig.drain()
    return rig.outputs[0].num_cached_tokens, [t for out in rig.outputs for t in out.token_ids]


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("length", range(5, 14))
def test_the_next_turn_computes_at_most_a_block_of_old_tokens(length, runs_ahead):
    rig, chat = Rig(tokens=16, blocks=200, slots=8, runs_ahead=runs_ahead), list(SYSTEM)
    for turn in range(5):
        hit, reply = ask(rig, turn, [*chat, 4, 4, 4], length)
        assert hit == ((len(chat) - 1) // 4 * 4 if turn else 0)
        chat += [4, 4, 4, *reply]


@pytest.mark.parametrize("length", range(3, 9))
def test_a_reply_that_ends_among_accepted_drafts_leaves_its_snapshot(length):
    rig, oracle, chat = Rig(slots=16), Oracle(EngineRequest(0, tuple(SYSTEM), 9)), list(SYSTEM)
    for _ in range(length):
        chat.append(oracle.next_token(chat))
    rig.drafts = tuple(chat[len(SYSTEM) + 1 :])
    assert ask(rig, 0, SYSTEM, length)[1] == chat[len(SYSTEM) :]
    assert rig.scheduler.stats().num_accepted_tokens == length - 2
    assert ask(rig, 1, [*chat, 4, 4])[0] == (len(chat) - 1) // 4 * 4


@pytest.mark.parametrize("length", range(40, 44))
def test_a_rewritten_reply_hits_to_before_the_prompts_tail(length):
    rig, prompt = Rig(slots=8), [*range(length - 4), 90, 91, 92, 93]
    ask(rig, 0, prompt, 20)
    assert ask(rig, 1, prompt[:-4] + [7] * 30)[0] == (36 if length == 40 else 32)


def test_from_the_second_branch_on_a_system_prompt_hits():
    rig = Rig(blocks=200, slots=8)
    hits = [ask(rig, number, SYSTEM + [10 + number] * 30, 9)[0] for number in range(12)]
    assert hits == [0, 0] + [40] * 10


@pytest.mark.parametrize("tokens", [16, 256])
def test_requests_that_arrive_together_compute_their_common_prefix_once(tokens):
    rig = Rig(tokens=tokens, blocks=200, slots=32)
    for number in range(6):
        rig.add(number, SYSTEM + [10 + number] * 30, 3)
    rig.drain()
    assert rig.scheduler.stats().num_computed_prompt_tokens == 40 + 6 * 32


def test_choices_compute_their_prompt_once():
    rig = Rig(slots=16)
    for number in range(5):
        rig.add(number, SYSTEM, 3, group=0)
    rig.drain()
    assert rig.scheduler.stats().num_computed_prompt_tokens == 40 + 5 * 2


def test_a_snapshot_costs_no_step():
    rig = Rig(slots=8)
    rig.add(0, SYSTEM)
    assert rig.step() == [(0, 0, 42)]
    assert [position for position, _ in rig.plan.spans.others[0].state.targets] == [32, 40, 42]


def test_a_full_batch_leaves_the_system_prompt_in_the_cache():
    rig, most = Rig(seqs=32, blocks=999, slots=12), 0
    for number in range(40):
        rig.add(number, SYSTEM + [10 + number] * 2, 20 + number % 7)
    while rig.scheduler.has_work:
        rig.step()
        most = max(most, rig.scheduler.stats().num_running)
    assert most == 9
    assert rig.scheduler.stats().prefix_cache_hits == 39 * 40


def test_a_preempted_request_goes_on_from_its_last_full_block():
    rig = Rig(blocks=12, slots=16)
    rig.add(0, [1] * 8, 17)
    rig.add(1, [2] * 9, 24)
    starts = []
    while rig.scheduler.has_work:
        spans = rig.step()
        starts += [s[1] for s in spans if s[0] in {a.request.id for a in rig.plan.admissions}]
    assert starts == [0, 0, 24]


@pytest.mark.parametrize(("shared", "hit"), [(42, 40), (38, 32), (30, 0)])
def test_a_connector_carries_the_snapshots_of_a_prompt(shared, hit):
    store = FakeStore(random.Random(1), holds_replies=True)
    ask(Rig(slots=8, store=store), 0, SYSTEM)
    assert ask(Rig(slots=8, store=store), 0, SYSTEM[:shared] + [4] * 20)[0] == hit


def test_a_connector_carries_the_snapshot_of_a_reply():
    store = FakeStore(random.Random(1), holds_replies=True)
    _, reply = ask(Rig(slots=8, store=store), 0, SYSTEM, 15)
    assert ask(Rig(slots=8, store=store), 0, SYSTEM + reply + [4] * 9)[0] == 56


def test_drafts_leave_slots_for_the_requests_that_wait():
    rig = Rig(slots=4, caching=False)
    rig.drafts = (9,) * 4
    rig.add(0, SYSTEM, 30)
    rig.step()
    assert rig.step() == [(0, 42, 46)]
    rig.add(1, [1] * 5, 30)
    assert rig.step() == [(0, 43, 46), (1, 0, 5)]


@pytest.mark.parametrize("leave", ["abort", "preempt"])
def test_a_request_that_leaves_after_accepted_drafts_leaves_their_snapshot(leave):
    rig, oracle, chat = Rig(slots=16), Oracle(EngineRequest(0, tuple(SYSTEM), 30)), list(SYSTEM)
    for _ in range(5):
        chat.append(oracle.next_token(chat))
    rig.drafts = tuple(chat[43:46])
    rig.add(0, SYSTEM, 30)
    assert [rig.step(), rig.step()] == [[(0, 0, 42)], [(0, 42, 46)]]
    if leave == "abort":  # As a stop string does.
        rig.scheduler.abort(0)
        rig.add(1, chat)
    else:
        batch = rig.scheduler._batch
        batch.preempt(batch.states[0])
    assert rig.step()[0][1:] == (44, 47)


@pytest.mark.parametrize(("slots", "most"), [(1, 1), (2, 1), (3, 2), (4, 3), (7, 5)])
def test_the_snapshots_of_replies_keep_no_request_from_its_seat(slots, most):
    rig = Rig(blocks=200, slots=slots)
    assert rig.scheduler._config.max_running == most
    for number in range(most):
        rig.add(number, [number] * 3, 99)
        for _ in range(5):
            rig.step()
        assert rig.scheduler.stats().num_running == number + 1
