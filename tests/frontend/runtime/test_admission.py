"""Requests share the queue, however many sequences each has; and each has limits of its own."""

import math
import random
from contextlib import suppress

import pytest

from tokenmill.errors import InvalidRequestError, OverloadedError
from tokenmill.frontend.runtime.admission import Capacity, Places
from tokenmill.frontend.runtime.group import SequenceGroup
from tokenmill.messages.request import EngineRequest, TokenListing

LIMIT = 64


def reserve(capacity, count):
    return Places(capacity, SequenceGroup(0, count, 1, 1), count)


def test_a_request_as_large_as_the_queue_takes_one_place_from_the_smallest():
    capacity = Capacity(LIMIT)
    held = [reserve(capacity, count) for count in [LIMIT] + [1] * (LIMIT - 1)]
    with pytest.raises(OverloadedError, match="64 requests with 127 sequences"):
        reserve(capacity, 1)
    del held[1:]
    assert reserve(capacity, LIMIT // 2)
    with pytest.raises(OverloadedError):
        reserve(capacity, LIMIT)


def test_small_requests_do_not_keep_a_large_one_out():
    capacity = Capacity(LIMIT)
    held = [reserve(capacity, count) for count in [1] * (LIMIT - 1) + [LIMIT]]
    assert (len(held), capacity.held) == (LIMIT, 2 * LIMIT - 1)


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_sequences_stay_bounded_in_any_order(seed):
    capacity, held, sizes = Capacity(LIMIT), [], sorted([*range(1, LIMIT + 1)] * 40, reverse=True)
    if seed is not None:
        random.Random(seed).shuffle(sizes)
    for size in sizes:
        with suppress(OverloadedError):
            held.append(reserve(capacity, size))
    assert 2 * LIMIT < capacity.held <= LIMIT * (2 + math.log(LIMIT))
    assert len(held) == LIMIT
    held.clear()
    assert capacity.held == 0


def sequence(prompt, reply, **fields):
    return EngineRequest(1, (5,) * prompt, reply, **fields)


def test_a_group_adds_up_prompts_and_replies_of_all_choices():
    group = SequenceGroup(7, 5, max_tokens=100, max_logprobs=1)
    assert group.add(sequence(10, 20), n=2) == sequence(10, 20, group=7)
    assert group.add(sequence(15, 5), n=2).group == 7
    with pytest.raises(InvalidRequestError, match=r" 101 tokens.* are 5.*tokens allows 100"):
        group.add(sequence(1, 0))


@pytest.mark.parametrize(
    "fields", [{"logprobs": 3}, {"logprobs": 0, "listing": TokenListing(3, 99, (4, 5, 6))}]
)
def test_a_group_counts_each_scored_token_and_its_alternatives(fields):
    scored = sequence(10, 5, prompt_logprobs=0, **fields)
    assert SequenceGroup(0, 2, 100, max_logprobs=60).add(scored, n=2)
    with pytest.raises(InvalidRequestError, match=r" 60 logprobs.*max_request_logprobs allows 59"):
        SequenceGroup(0, 2, 100, max_logprobs=59).add(scored, n=2)


@pytest.mark.parametrize(("logprobs", "reply"), [(None, 250), (0, 100), (4, 20)])
def test_without_max_tokens_a_reply_ends_at_its_share(logprobs, reply):
    group = SequenceGroup(0, 4, max_tokens=1000, max_logprobs=400)
    assert group.add(sequence(10, 500, logprobs=logprobs), 4, open_ended=True).max_tokens == reply


def test_a_long_prompt_among_short_ones_gets_as_long_a_reply():
    group = SequenceGroup(0, 4, max_tokens=1000, max_logprobs=1)
    members = [group.add(sequence(size, 500), open_ended=True) for size in (10, 600, 10, 10)]
    assert [member.max_tokens for member in members] == [250] * 4


def test_a_share_is_never_below_min_tokens():
    with pytest.raises(InvalidRequestError, match="max_request_tokens"):
        SequenceGroup(0, 4, 100, 1).add(sequence(10, 500, min_tokens=16), 4, open_ended=True)


def test_of_a_lone_sequence_only_the_prompt_counts():
    lone = SequenceGroup(0, 1, 10, 1).add(sequence(10, 500, logprobs=20), open_ended=True)
    assert lone.max_tokens == 500
    with pytest.raises(InvalidRequestError, match=" 210 logprobs"):
        SequenceGroup(0, 1, 10, 209).add(sequence(10, 500, prompt_logprobs=20))
