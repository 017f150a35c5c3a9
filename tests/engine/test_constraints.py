import copy
import random
import threading
import weakref

import pytest

from tests.support.constraints import EOS, allowed, builder, encode
from tokenmill import StructuredOutputsParams
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.engine.constraints import masks_for_drafts
from tokenmill.engine.mask_threads import MaskThreads
from tokenmill.engine.startup import start_engine
from tokenmill.grammar.constraint import ConstraintError, mask_of
from tokenmill.messages.control import Reset
from tokenmill.messages.request import EngineRequest


class Counting:
    """Allows 100, then 101, and so on, up to a dead end."""

    def __init__(self, end=10**6):
        self.next, self.end = 100, end

    def mask(self):
        if self.next == self.end:
            raise ConstraintError("out of numbers")
        return mask_of([self.next], 49152)

    def advance(self, token_id):
        assert token_id == self.next
        self.next += 1

    def fork(self):
        return copy.copy(self)


@pytest.fixture(params=[False, True], ids=["one plan", "two plans"])
def engine(tiny_model, request):
    sizes = {"kv_cache_memory_bytes": 2**16, "max_num_batched_tokens": 8}
    args = EngineArgs(tiny_model, async_scheduling=request.param, **sizes)
    engine = start_engine(args, open_checkpoint(tiny_model))
    yield engine
    engine.close()


def request(number, max_tokens):
    return EngineRequest(number, tuple(range(number, number + 20)), max_tokens)


def run(engine):
    outputs = []
    while engine.has_work:
        outputs += engine.step()
    return outputs


def test_constraints_follow_their_sequences_through_chunks_and_preemption(engine):
    length = engine.config.scheduler.max_request_len - 21
    for number in range(3):
        engine.add(request(number, length), Counting())
    outputs = run(engine)
    assert engine.stats().num_preemptions
    for number in range(3):
        reply = [t for output in outputs if output.request_id == number for t in output.token_ids]
        assert reply == list(range(100, 100 + length))


def test_a_dead_end_frees_its_blocks_and_spares_the_others(engine):
    engine.add(request(0, 9), Counting(end=102))
    engine.add(request(1, 5))
    engine.add(request(2, 2), Counting(end=102))
    ends = {o.request_id: (o.finish_reason, o.error) for o in run(engine) if o.finish_reason}
    assert ends == {0: ("error", "out of numbers"), 1: ("length", None), 2: ("length", None)}
    assert engine.stats().num_free_blocks == engine.stats().num_blocks


@pytest.mark.parametrize("end", [run, lambda e: e.abort([0]), lambda e: e.control(Reset())])
def test_a_constraint_is_dropped_with_its_sequence(engine, end):
    constraint = Counting()
    alive = weakref.ref(constraint)
    engine.add(request(0, 2), constraint)
    del constraint
    engine.step()
    assert alive()
    end(engine)
    assert not alive()


@pytest.mark.parametrize(
    ("drafts", "allows"),
    [((100,), [100, 101]), ((100, 7, 102), [100, 101]), ((100, 101, 102, 103), [100, 101, 102])],
)
def test_masks_follow_drafts_up_to_a_wrong_one_or_a_dead_end(drafts, allows):
    constraint = Counting(end=103)
    masks = masks_for_drafts(constraint, drafts)
    assert [mask.tobytes() for mask in masks] == [mask_of([t], 49152).tobytes() for t in allows]
    assert constraint.next == 100


def test_a_rejected_draft_does_not_lend_its_mask_to_another_branch():
    params = StructuredOutputsParams(grammar='start: "a" /[x-z]+/ "1" | "b" /[x-z]+/ "2"')
    constraint = builder().build(params)
    masks_for_drafts(constraint, encode("ax"))
    for token_id in encode("bx"):
        constraint.advance(token_id)
    assert set(encode("12")) & set(allowed(constraint)) == set(encode("2"))


class Held(Counting):
    """Its third mask takes until the test lets it go."""

    def __init__(self):
        super().__init__()
        self.is_held, self.may_go = threading.Event(), threading.Event()

    def mask(self):
        if self.next == 102:
            self.is_held.set()
            assert self.may_go.wait(60)
        return super().mask()


@pytest.mark.parametrize("ending", ["resumes", "is aborted"])
def test_a_slow_mask_delays_only_its_own_sequence(engine, ending):
    slow, replies = Held(), {0: [], 1: [], 2: []}
    for number, constraint in enumerate([slow, Counting(), None]):
        engine.add(EngineRequest(number, (1, 2), 9), constraint)
    while min(len(replies[1]), len(replies[2])) < 9:
        for output in engine.step():
            replies[output.request_id] += output.token_ids
    assert slow.is_held.is_set()
    assert (replies[0], replies[1]) == ([100, 101], list(range(100, 109)))
    if ending == "is aborted":
        engine.abort([0])
    slow.may_go.set()
    rest = [token for output in run(engine) for token in output.token_ids]
    assert rest == (list(range(102, 109)) if ending == "resumes" else [])


def test_an_engine_that_only_awaits_a_mask_blocks_and_does_not_spin(engine, monkeypatch):
    slow, waits, collect = Held(), [], MaskThreads.collect

    def noting(self, *, is_idle):
        waits.append(is_idle)
        return collect(self, is_idle=is_idle)

    monkeypatch.setattr(MaskThreads, "collect", noting)
    engine.add(EngineRequest(0, (1, 2), 9), slow)
    while not slow.is_held.is_set():
        engine.step()
    for _ in range(6):
        engine.step()
    slow.may_go.set()
    assert waits[-3:] == [True] * 3


def test_a_grammar_that_crashes_fails_only_its_sequence(engine):
    broken = Counting()
    broken.advance = lambda token_id: 1 / 0
    engine.add(request(0, 5), broken)
    engine.add(request(1, 5), Counting())
    ends = {o.request_id: o.error or o.finish_reason for o in run(engine) if o.finish_reason}
    assert ends == {0: "its grammar failed: ZeroDivisionError('division by zero')", 1: "length"}


def test_a_reply_from_another_replica_goes_on_in_its_grammar(engine):
    engine.add(EngineRequest(0, (1, 2), 5, reply=(100, 101)), Counting())
    assert [token for output in run(engine) for token in output.token_ids] == [102, 103, 104]


def walk(constraint, rng, length):
    """Random tokens, each with the mask that it was drawn from."""
    steps = []
    while len(steps) < length and (not steps or steps[-1][0] != EOS):
        steps.append((int(rng.choice(allowed(constraint)[:9])), constraint.mask().tobytes()))
        constraint.advance(steps[-1][0])
    return steps


@pytest.mark.parametrize(
    "grammar",
    [
        'start: word "X" word\nword[max_tokens=3]: /[a-z ]*/',
        'start: word "X" word\nword[suffix=","]: /[a-c,]*/',
        'start: /[a-c]{1,3}/ ", and then " (/[0-9]/ "é!" | <[1]>) start?',
    ],
)
@pytest.mark.parametrize("bad_words", [None, ["a b"]])
def test_drafts_that_go_astray_leave_no_trace_in_a_grammar(grammar, bad_words):
    def build(*token_ids):
        constraint = builder().build(StructuredOutputsParams(grammar=grammar), None, bad_words)
        for token_id in token_ids:
            constraint.advance(token_id)
        return constraint

    for rng in map(random.Random, range(6)):
        token_ids, expected = zip(*walk(build(), rng, 12), strict=True)
        constraint, done = build(), 0
        while done < len(token_ids):
            right = token_ids[done:-1][: rng.randrange(3)]
            wrong = walk(build(*token_ids[:done], *right), rng, 3)
            masks = masks_for_drafts(constraint, (*right, *(t for t, _ in wrong)))
            drawn = token_ids[done : done + len(right) + 1]
            for position, mask in enumerate(masks[: len(drawn)], done):
                assert mask.tobytes() == expected[position]
            for token_id in drawn:
                constraint.advance(token_id)
            done += len(drawn)
