"""The draft model's cache under random traffic, on a runner that checks every slot that is read."""

import random

import pytest

from tests.support.fake_worker import VOCAB_SIZE, FakeRunner, Oracle, fake_inputs
from tokenmill.config.sections import CacheRules, SchedulerConfig, StepLimits
from tokenmill.messages.request import EngineRequest, Sampling
from tokenmill.speculation.draft_model import DraftModelProposer
from tokenmill.speculation.proposer import Context
from tokenmill.worker.table import RequestTable
from tokenmill.worker.worker import Worker


@pytest.mark.parametrize(
    ("seed", "num_slots"),
    [(seed, 0) for seed in range(12)] + [(seed, slots) for seed in range(4) for slots in (5, 30)],
)
def test_every_guess_is_what_the_model_would_draw_after_those_before(seed, num_slots):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None, 5)])
    limits = StepLimits(4, rng.choice([4, 9, 64]), 4, 60, len(windows), 0, num_slots, 1)
    rules = CacheRules(windows, long_after=30, is_recurrent=num_slots > 0)
    num_blocks = rng.choice([3, 6, 16]) * len(windows)
    config = SchedulerConfig(limits, num_blocks, False, "fcfs", rules=rules)
    worker = Worker(FakeRunner(config), RequestTable(len(windows), 4, 4), fake_inputs(config))
    proposer = DraftModelProposer(worker, limits, num_blocks, rules)
    contexts, num_guesses = {}, 0
    for _ in range(150):
        number = rng.randrange(4)
        if number not in contexts or rng.random() < 0.2:
            proposer.release(number)
            prompt = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 40))
            request = EngineRequest(number, tuple(prompt), 99, Sampling(seed=number))
            contexts[number] = Context(request, prompt)
        chosen = list(contexts.values())
        while chosen := [context for context in chosen if rng.random() < 0.7]:
            proposed = [
                pair for pair in zip(chosen, proposer.propose(chosen), strict=True) if pair[1]
            ]
            for context, proposal in proposed:
                before = context.tokens + [token for token, _ in context.proposals]
                if not len(context.tokens) <= 30 < len(before):  # No span takes such a proposal.
                    assert proposal.token == Oracle(context.request, 30).next_token(before)
                context.proposals.append(proposal)
            chosen, num_guesses = [context for context, _ in proposed], num_guesses + len(proposed)
        for context in contexts.values():
            kept = context.proposals[: rng.randrange(4)]
            context.tokens += [*(token for token, _ in kept), rng.randrange(VOCAB_SIZE)]
            context.proposals.clear()
    assert num_guesses > 50
