import weakref

import pytest

from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.engine.constraints import Constraints
from tokenmill.engine.startup import start_engine
from tokenmill.grammar.constraint import ConstraintError, mask_of
from tokenmill.messages.request import EngineRequest
from tokenmill.messages.step import Span, StepPlan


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

    def rollback(self, count):
        self.next -= count


@pytest.fixture
def engine(tiny_model):
    args = EngineArgs(tiny_model, kv_cache_memory_bytes=2**16, max_num_batched_tokens=8)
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


@pytest.mark.parametrize("end", [run, lambda e: e.abort([0]), lambda e: e.reset()])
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
    ("drafts", "allowed"),
    [((100,), [100, 101]), ((100, 7, 102), [100, 101]), ((100, 101, 102, 103), [100, 101, 102])],
)
def test_masks_follow_drafts_up_to_a_wrong_one_or_a_dead_end(drafts, allowed):
    constraints, constraint = Constraints(), Counting(end=103)
    constraints.add(0, constraint)
    span = Span(0, 5, 6 + len(drafts), (), range(0), True, drafts=drafts)
    masks = constraints.restrict(StepPlan(spans=(span,))).masks[0]
    assert [mask.tobytes() for mask in masks] == [mask_of([t], 49152).tobytes() for t in allowed]
    assert constraint.next == 100
