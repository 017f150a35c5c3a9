"""The draft length, on a simulated machine whose best choice is known."""

import random

import pytest

from tokenmill.messages.request import EngineRequest
from tokenmill.messages.step import Admission, Span, Spans, StepPlan, StepResult
from tokenmill.speculation.costs import StepCosts
from tokenmill.speculation.proposer import Proposal
from tokenmill.speculation.speculator import Speculator

RIGHT, WRONG = 1, 2


def step_seconds(num_tokens):
    """Bound by memory up to 6 tokens, and by arithmetic after."""
    return max(1, num_tokens / 6)


class Machine:
    """It is its own proposer, whose proposals are right by luck."""

    priors = (0.6,)
    runs_on_device = False

    def __init__(self, streams, guess_seconds, catch_up_seconds=0.0):
        self._rng = random.Random(0)
        self._guess_seconds, self._catch_up_seconds = guess_seconds, catch_up_seconds
        self._caught_up = set()
        self._speculator = Speculator(self, 8)
        self._drafts = [()] * streams
        requests = [EngineRequest(index, (0,), 10**6) for index in range(streams)]
        self._speculator.follow(StepPlan(admissions=tuple(Admission(r, ()) for r in requests)))

    def propose(self, contexts):
        self._seconds += self.round_cost(len(contexts)) + sum(map(self.catch_up_cost, contexts))
        self._caught_up.update(contexts)
        return [Proposal(RIGHT if self._rng.random() < self._luck else WRONG, 0) for _ in contexts]

    def round_cost(self, count):
        return self._guess_seconds * step_seconds(count)

    def catch_up_cost(self, context):
        return 0 if context in self._caught_up else self._catch_up_seconds

    def speedup(self, luck, steps=400):
        self._luck, self._seconds, tokens = luck, 0.0, 0
        for _ in range(steps):
            spans = [Span(i, 0, 1 + len(d), (), range(0), True) for i, d in enumerate(self._drafts)]
            drawn = [(RIGHT,) * ((*drafts, WRONG).index(WRONG) + 1) for drafts in self._drafts]
            seconds = step_seconds(sum(span.end for span in spans)) * self._rng.uniform(0.97, 1.03)
            plan, result = StepPlan(spans=Spans(spans)), StepResult(drawn)
            self._speculator.add_drafts(plan, self._speculator.follow(plan), result, seconds)
            self._drafts = [result.drafts.get(span.request_id, ()) for span in spans]
            self._seconds += seconds
            tokens += sum(map(len, drawn))
        streams = len(self._drafts)
        return tokens / self._seconds / (streams / step_seconds(streams))


def best_speedup(streams, guess_seconds, luck):
    def rate(length):
        drafting = length * guess_seconds * step_seconds(streams)
        tokens = sum(luck**count for count in range(length + 1))
        return tokens / (step_seconds(streams * (length + 1)) + drafting)

    return max(map(rate, range(9))) / rate(0)


@pytest.mark.parametrize("streams", [1, 3, 32])
@pytest.mark.parametrize("guess_seconds", [0, 0.08, 0.7])
@pytest.mark.parametrize("luck", [0, 0.3, 0.7, 0.97])
def test_it_is_never_much_slower_and_near_the_best_fixed_length(streams, guess_seconds, luck):
    speedup = Machine(streams, guess_seconds).speedup(luck)
    assert speedup > max(0.96, 0.85 * best_speedup(streams, guess_seconds, luck))


@pytest.mark.parametrize("guess_seconds", [0, 0.08])
def test_it_starts_again_when_the_text_becomes_predictable(guess_seconds):
    machine = Machine(1, guess_seconds)
    machine.speedup(0.0)
    assert machine.speedup(0.95, steps=1000) > 2


def test_a_short_reply_does_not_pay_for_a_long_prompt_twice():
    assert Machine(1, 0.08, catch_up_seconds=60).speedup(0.7, steps=20) > 0.97
    assert Machine(1, 0.08, catch_up_seconds=60).speedup(0.7, steps=1000) > 1.5


def test_costs_ignore_a_size_that_was_slow_by_accident():
    costs = StepCosts()
    for size, seconds in [(1, 1), (4, 9), (7, 1.6), (2, 0.9), (512, 102.6)]:
        costs.record(size, seconds)
    assert [costs(size) for size in (1, 2, 4, 12)] == pytest.approx([0.9, 0.9, 1.18, 2.6])


def hold_and_drafts(lucky, streams, *, runs_on_device=False):
    """What steps that are planned ahead come to, if the first streams are guessed right."""
    proposed = []

    class Guesser:
        priors = (0.01, 0.95)

        def propose(self, contexts):
            proposed.extend(contexts)
            return [Proposal(RIGHT, 1) if c.request.id < lucky else None for c in contexts]

        def round_cost(self, count):
            return 0.0

        catch_up_cost = round_cost

    Guesser.runs_on_device = runs_on_device
    speculator = Speculator(Guesser(), 4)
    requests = [EngineRequest(index, (0,), 10**6) for index in range(streams)]
    speculator.follow(StepPlan(admissions=tuple(Admission(r, ()) for r in requests)))
    for length in [1, 2, 3, 4, 5] * 4:
        spans = [Span(i, 0, length, (), range(0), True) for i in range(streams)]
        plan, result = StepPlan(spans=Spans(spans)), StepResult([(RIGHT,)] * streams)
        speculator.add_drafts(plan, speculator.follow(plan), result, 1.0, is_overtaken=True)
    return result.holds_plans, list(result.drafts), bool(proposed)


def test_plans_wait_for_drafts_only_where_the_batch_gains_by_it():
    assert hold_and_drafts(lucky=0, streams=1) == (False, [], True)
    assert hold_and_drafts(lucky=1, streams=1) == (True, [0], True)
    assert hold_and_drafts(lucky=1, streams=64) == (False, [0], True)
    assert hold_and_drafts(lucky=32, streams=64) == (True, list(range(32)), True)


def test_a_proposer_on_the_device_asks_for_its_turn_and_never_runs_behind_a_later_step():
    assert hold_and_drafts(lucky=1, streams=1, runs_on_device=True) == (True, [], False)
