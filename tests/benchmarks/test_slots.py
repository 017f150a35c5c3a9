"""The driver of both llama.cpps, over a cache that shows any entry that is lost or misplaced."""

from collections import defaultdict

import pytest

from benchmarks.engines.slots import SlotRunner, cache_tokens
from benchmarks.job import Batch, Job
from benchmarks.work import least_work


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


class FakeSlots:
    version = "1"

    def __init__(self, is_unified, is_recurrent):
        self.is_unified, self.is_recurrent, self.held = is_unified, is_recurrent, defaultdict(list)
        self.rows = self.attended = 0

    def decode(self, rows):
        if self.is_recurrent:
            assert len({row.slot for row in rows}) in (1, len(rows))
        drawn = []
        for token, position, slot, draws in rows:
            assert position == len(self.held[slot])
            self.held[slot].append(token)
            self.rows, self.attended = self.rows + 1, self.attended + position + 1
            drawn += [next_token(self.held[slot])] * draws
        return drawn

    def truncate(self, slot, length):
        assert not (self.is_recurrent and 0 < length < len(self.held[slot]))
        del self.held[slot][length:]

    def copy(self, source, target):
        assert not self.held[target]
        self.held[target] = list(self.held[source])


SYSTEM = list(range(300))
TALK = Batch("talk", [[*SYSTEM, 1, 2], [*SYSTEM, 3]], [4, 2], [[[5] * 9, [6]], [[7], [8] * 3]])
WORKLOADS = [
    [Batch("unrelated", [[1, 2, 3], [4], [5] * 2500], [3, 1, 2])],
    [Batch("shared", [[*SYSTEM, i, i] for i in range(3)], [2, 5, 3])],
    [Batch("prefill", [SYSTEM], [1]), Batch("decode", [[*SYSTEM, 9]], [6])],
    [TALK],
]


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("is_unified", [False, True])
@pytest.mark.parametrize("batches", WORKLOADS)
def test_replies_are_right_and_take_exactly_the_least_work(batches, is_unified, is_recurrent):
    runner = SlotRunner(slots := FakeSlots(is_unified, is_recurrent))
    runner.generate(Batch("warm-up", [[900, 901], [902, 903]], [2, 2]))

    def generate(turn):
        replies = runner.generate(turn)
        for prompt, reply in zip(turn.prompts, replies, strict=True):
            assert reply == [next_token(prompt + reply[:i]) for i in range(len(reply))]
        return replies

    for batch, work in zip(batches, least_work(batches).values(), strict=True):
        slots.rows = slots.attended = runner.prompt_tokens = 0
        batch.play(generate)
        assert runner.prompt_tokens == work.prompt_tokens
        assert (slots.rows, slots.attended) == (work.prompt_tokens + sum(work.steps), work.attended)
        assert [len(slots.held[i]) + 1 for i in range(len(batch.prompts))] == batch.lengths


@pytest.mark.parametrize(("is_recurrent", "computed"), [(False, 2), (True, 302)])
def test_recurrent_state_starts_again_where_a_cache_is_cut_short(is_recurrent, computed):
    runner = SlotRunner(FakeSlots(True, is_recurrent))
    runner.generate(Batch("first", [[*SYSTEM, 1]], [3]))
    runner.prompt_tokens, prompts = 0, [[*SYSTEM, 1], [*SYSTEM, 2]]
    replies = runner.generate(Batch("second", prompts, [1, 1]))
    assert (replies, runner.prompt_tokens) == ([[next_token(p)] for p in prompts], computed)


def test_a_turn_continues_the_engines_own_reply():
    prompts = []
    TALK.play(lambda turn: prompts.append(turn.prompts[1]) or [[0] * 4, [len(prompts)] * 2])
    assert prompts[-1] == [*SYSTEM, 3, 1, 1, 6, 2, 2, 8, 8, 8]
    with pytest.raises(RuntimeError, match="requested lengths"):
        TALK.play(lambda turn: [[0], [0]])


def test_a_unified_cache_holds_the_common_prefix_once():
    job = Job("llama.cpp-unified", "", 1, [TALK])
    assert cache_tokens(job, is_unified=True) == 300 + 24 + 11
    assert cache_tokens(job, is_unified=False) == 300 + 24
