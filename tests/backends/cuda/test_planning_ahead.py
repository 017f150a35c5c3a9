"""Penalties, grammars and drafts on a device that overlaps steps."""

import copy
import threading

import numpy as np
import pytest

from tests.backends.cuda.test_engine import COMMON, HAS_NATIVE
from tests.support.cuda import write_model
from tokenmill.backends.torch.cuda.runner import CudaRunner
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.engine import mask_threads
from tokenmill.engine.startup import start_engine
from tokenmill.grammar.constraint import mask_of
from tokenmill.messages.request import EngineRequest, Sampling

pytestmark = pytest.mark.usefixtures("no_warm_up")
FEW = tuple((token, 9.0) for token in (5, 6, 7))
"""Replies then repeat tokens, so that their counts matter."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def forwards(monkeypatch):
    """The token ids of each forward pass, in which a pending one is negative."""
    seen, forward = [], CudaRunner._forward

    def note(self, program, batch, *rest):
        seen.append(batch.token_ids.tolist())
        return forward(self, program, batch, *rest)

    monkeypatch.setattr(CudaRunner, "_forward", note)
    return seen


def replies(model, device, *waves, **options):
    """Each wave of requests, with their constraints, takes over the slots of the one before."""
    options |= {"backend": "cpu" if HAS_NATIVE else "torch"} if device == "cpu" else {}
    args = EngineArgs(model, device=device, enforce_eager=True, **COMMON | options)
    engine, tokens = start_engine(args, open_checkpoint(model)), {}
    for wave in waves:
        for request, *constraint in wave:
            engine.add(request, *constraint)
        while engine.has_work:
            for output in engine.step():
                tokens.setdefault(output.request_id, []).extend(output.token_ids)
    stats = engine.stats()
    engine.close()
    return tokens, stats


def penalized(number, length=6, **penalties):
    sampling = Sampling(temperature=0, logit_bias=FEW, **penalties)
    return (EngineRequest(number, (5, 5, 9 + number), length, sampling),)


def test_penalties_count_tokens_that_the_host_has_not_seen(model, forwards):
    first = [
        penalized(0, frequency_penalty=4.0),
        penalized(1, repetition_penalty=3.0, presence_penalty=-1.0),
        penalized(2),
    ]
    waves = first, [penalized(3, 3, presence_penalty=20.0), penalized(4, 3, repetition_penalty=9.0)]
    tokens, _ = replies(model, "cuda", *waves)
    assert tokens == replies(model, "cpu", *waves)[0]
    plain = [penalized(request.id, request.max_tokens) for wave in waves for (request,) in wave]
    plain, _ = replies(model, "cpu", plain)
    assert [number for number in tokens if tokens[number] == plain[number]] == [2]
    assert all(sorted(ids) == [~2, ~1, ~0] for ids in forwards[1:6])


class Successors:
    """Allows the two tokens after the last, and notes how many passes had begun at each mask."""

    def __init__(self, forwards, held=None):
        self.last, self.begun, self._forwards, self._held = 20, [], forwards, held

    def mask(self):
        self.begun.append(len(self._forwards))
        if self._held and len(self.begun) == 3:
            assert self._held.wait(60)
        return mask_of([self.last + 1, self.last + 2], 320)

    def advance(self, token_id):
        self.last = token_id

    def fork(self):
        return copy.copy(self)


def test_a_mask_is_computed_during_the_forward_pass_that_it_is_for(model, forwards, monkeypatch):
    monkeypatch.setattr(mask_threads, "_URGENT_GRACE_SECONDS", 60)
    request, grammar = EngineRequest(0, (1, 2), 5, Sampling(seed=3)), Successors(forwards)
    tokens, _ = replies(model, "cuda", [(request, grammar), penalized(1, 5)])
    assert grammar.begun == [0, 2, 3, 4, 5]
    assert all(max(ids) < 0 for ids in forwards[1:])
    assert set(np.diff([20, *tokens[0]])) <= {1, 2}
    assert tokens == replies(model, "cpu", [(request, Successors([])), penalized(1, 5)])[0]


def test_a_late_mask_costs_its_span_and_counts_no_token_twice(model, forwards, monkeypatch):
    held, finish = threading.Event(), CudaRunner._finish

    def let_go(*args):
        if len(forwards) == 5:
            held.set()
        return finish(*args)

    monkeypatch.setattr(CudaRunner, "_finish", let_go)
    request = EngineRequest(0, (1, 2), 4, Sampling(seed=3, frequency_penalty=1.0))
    tokens, _ = replies(model, "cuda", [(request, Successors(forwards, held)), penalized(1)])
    assert [len(ids) for ids in forwards[1:5]] == [2, 2, 1, 1]
    assert tokens == replies(model, "cpu", [(request, Successors([])), penalized(1)])[0]


def test_a_request_with_drafts_skips_a_plan_while_the_others_run_ahead(
    model, forwards, monkeypatch
):
    monkeypatch.setattr("tokenmill.speculation.speculator._HOST_SHARE", 100)
    monkeypatch.setattr("tokenmill.speculation.speculator.Speculator._price", lambda *_: 0.1)
    monkeypatch.setattr("tokenmill.speculation.costs.StepCosts.is_untried", lambda *_: False)
    sampling = Sampling(temperature=0, logit_bias=((5, 50.0),), frequency_penalty=5.0)
    wave = [
        (EngineRequest(0, (5,) * 9, 12, sampling),),
        (EngineRequest(1, (1, 2), 7, Sampling(seed=1, temperature=9)),),
    ]
    ngram = {"method": "ngram", "num_speculative_tokens": 4}
    tokens, stats = replies(model, "cuda", wave, speculative_config=ngram)
    assert tokens == replies(model, "cpu", wave)[0]
    assert len(set(tokens[0])) > 1, "the penalty has overcome the bias"
    assert stats.num_accepted_tokens > 3
    assert all(min(ids) < 0 for ids in forwards[2:7])
