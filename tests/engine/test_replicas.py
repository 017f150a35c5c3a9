"""Routing and failure, with engines whose steps the test can hold back or break."""

import dataclasses
import itertools
import threading
from types import SimpleNamespace

import pytest

from tests.support.processes import wait_until
from tokenmill.config.sections import SchedulerConfig, StepLimits
from tokenmill.engine.affinity import Affinity
from tokenmill.engine.replicas import Replicas
from tokenmill.errors import EngineStoppedError
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.control import Reset
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats

CONFIG = SchedulerConfig(StepLimits(32, 512, 256), 1000, True, "fcfs")
LONG, OTHER = tuple(range(2000)), tuple(range(5000, 7000))
_ids = itertools.count()


def request(prompt=(1,), max_tokens=3, **fields):
    return EngineRequest(next(_ids), prompt, max_tokens, **fields)


def test_a_prefix_draws_requests_until_its_replica_is_overloaded():
    affinity = Affinity(CONFIG, 3)
    assert affinity.choose(request(OTHER), {0: 0, 1: 0, 2: 0}) == 0
    assert affinity.choose(request(LONG), {0: 0, 1: 0, 2: 0}) == 1
    assert affinity.choose(request((*LONG, 1, 2)), {0: 0, 1: 8, 2: 0}) == 1
    assert affinity.choose(request(OTHER[:40]), {0: 0, 1: 0, 2: 0}) == 0
    assert affinity.choose(request(OTHER), {0: 32, 1: 31, 2: 32}) == 1
    assert affinity.choose(request(LONG), {0: 1, 1: 9, 2: 0}) == 2
    assert affinity.choose(request(LONG), {0: 5}) == 0


def test_a_few_tokens_of_a_chat_template_do_not_unbalance_the_load():
    affinity, loads = Affinity(CONFIG, 2), {0: 0, 1: 0}
    for n in range(10):
        loads[affinity.choose(request((*LONG[:32], *[n] * 40)), loads)] += 1
        assert abs(loads[0] - loads[1]) <= 1


@pytest.mark.parametrize("field", [{"cache_salt": "b"}, {"adapter": Adapter(b"b", {})}], ids=str)
def test_another_salt_or_adapter_is_another_prefix(field):
    affinity = Affinity(CONFIG, 2)
    assert affinity.choose(request(LONG), {0: 0, 1: 1}) == 0
    assert affinity.choose(request(LONG, **field), {0: 1, 1: 0}) == 1
    assert affinity.choose(request(LONG, **field), {0: 0, 1: 1}) == 1


def test_a_prefix_is_forgotten_once_the_cache_must_have_dropped_it():
    for config in ({"num_blocks": 125}, {"enable_prefix_caching": False}):
        affinity = Affinity(dataclasses.replace(CONFIG, **config), 2)
        affinity.choose(request(LONG), {0: 0})
        affinity.choose(request(OTHER), {0: 0})
        assert affinity.choose(request(LONG), {0: 1, 1: 0}) == 1


class Counting:
    """An engine whose every token is its own number."""

    config = SimpleNamespace(scheduler=CONFIG)

    def __init__(self, number):
        self.number, self.left, self.failure, self.is_closed = number, {}, None, False
        self.may_step, self.is_stepping = threading.Event(), threading.Event()
        self.may_step.set()

    @property
    def has_work(self):
        return bool(self.left)

    def stats(self):
        return EngineStats(len(self.left), 0, 10, 10, num_preemptions=1)

    def add(self, request, constraint=None):
        self.left[request.id] = request.max_tokens

    def abort(self, request_ids):
        for id_ in request_ids:
            self.left.pop(id_, None)

    def step(self):
        self.is_stepping.set()
        assert self.may_step.wait(60)
        self.check()
        ends = {id_: "length" if left == 1 else None for id_, left in self.left.items()}
        self.left = {id_: left - 1 for id_, left in self.left.items() if left > 1}
        return [EngineOutput(id_, (self.number,), (), (), 0, end) for id_, end in ends.items()]

    def check(self):
        if self.failure:
            raise self.failure

    def control(self, message):
        self.left = {}

    def close(self):
        self.is_closed = True


@pytest.fixture
def pair():
    engines = [Counting(0), Counting(1)]
    replicas = Replicas(engines)
    yield replicas, engines
    for engine in engines:
        engine.may_step.set()
    replicas.close()
    assert all(engine.is_closed for engine in engines)


def finish(replicas, count=None):
    """The tokens, and then the error or finish reason, of each request that ends."""
    tokens, ended = {}, {}
    while replicas.has_work and len(ended) != count:
        for output in replicas.step():
            tokens.setdefault(output.request_id, []).extend(output.token_ids)
            if output.finish_reason:
                ended[output.request_id] = output.error or output.finish_reason
    return [(tokens[id_], ended[id_]) for id_ in sorted(ended)]


def test_a_slow_replica_holds_up_no_other(pair):
    replicas, (slow, _) = pair
    slow.may_step.clear()
    replicas.add(request())
    replicas.add(request())
    assert finish(replicas, count=1) == [([1, 1, 1], "length")]
    assert slow.is_stepping.wait(60)
    assert replicas.stats() == EngineStats(1, 0, 20, 20, num_preemptions=2)
    slow.may_step.set()
    assert finish(replicas) == [([0, 0, 0], "length")]


@pytest.mark.parametrize("how", ["abort", "reset"])
def test_nothing_more_is_heard_of_dropped_requests(pair, how):
    replicas, engines = pair
    dropped = [request(max_tokens=5000) for _ in engines]
    for each in dropped:
        replicas.add(each)
    wait_until(replicas.step)
    replicas.abort(each.id for each in dropped) if how == "abort" else replicas.control(Reset())
    assert not replicas.has_work
    for _ in engines:
        replicas.add(request(max_tokens=1))
    assert sorted(finish(replicas)) == [([0], "length"), ([1], "length")]
    assert not any(engine.has_work for engine in engines)


def test_a_death_fails_what_the_replica_had_taken_and_moves_the_rest(pair):
    replicas, (doomed, other) = pair
    doomed.may_step.clear()
    replicas.add(request(LONG))
    assert doomed.is_stepping.wait(60)
    replicas.add(request(LONG))
    doomed.failure = EngineStoppedError("its worker was killed")
    doomed.may_step.set()
    cause = "replica 0 failed: its worker was killed"
    assert finish(replicas) == [([], cause), ([1, 1, 1], "length")]
    replicas.check()
    assert replicas.stats() == EngineStats(0, 0, 10, 10, num_preemptions=2)

    other.failure = ZeroDivisionError()
    wait_until(lambda: other.is_closed)
    for call in (replicas.check, replicas.step, lambda: replicas.add(request())):
        with pytest.raises(EngineStoppedError, match=f"{cause}; replica 1 failed: ZeroDivision"):
            call()
