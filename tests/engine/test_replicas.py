"""Routing and failure, with engines whose steps the test can hold back or break."""

import dataclasses
import itertools
import threading
import time
from types import SimpleNamespace

import pytest

from tests.support.processes import wait_until
from tokenmill.config.faults import FaultLimits
from tokenmill.config.sections import SchedulerConfig, StepLimits
from tokenmill.engine.affinity import Affinity
from tokenmill.engine.replicas import Replicas
from tokenmill.errors import EngineStoppedError
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.control import Reset, ResetPrefixCache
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
    """An engine whose every token is its own number. It stands for its workers too."""

    config, busy_since = SimpleNamespace(scheduler=CONFIG), None

    def __init__(self, number):
        self.number, self.left, self.failure, self.is_closed = number, {}, None, False
        self.may_step, self.is_stepping = threading.Event(), threading.Event()
        self.may_step.set()
        self.is_silent, self.successors = False, []

    def kill(self, cause):
        self.failure = EngineStoppedError(cause)
        self.may_step.set()

    def respawn(self):
        if not self.successors:
            raise EngineStoppedError("no room")
        return self.successors.pop(0)

    def await_loading(self):
        pass

    @property
    def has_work(self):
        return bool(self.left)

    def stats(self):
        return EngineStats(len(self.left), 0, 10, 10, num_preemptions=1)

    def add(self, request, constraint=None):
        self.left[request.id] = request.max_tokens - len(request.reply)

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
        if isinstance(message, Reset):
            self.left = {}

    def close(self):
        self.is_closed = True


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("tokenmill.engine.replica._FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("tokenmill.engine.replicas._MOVE_SECONDS", 0.01)
    started = []

    def start(count=2, restarts=0, step_timeout=300):
        engines = [Counting(number) for number in range(count)]
        limits = FaultLimits(restarts, step_timeout)
        started.append((Replicas([(e, e) for e in engines], lambda e: e, limits), engines))
        return started[-1]

    yield start
    for replicas, engines in started:
        for engine in engines:
            engine.may_step.set()
        replicas.close()
        assert all(engine.is_closed for engine in engines)


@pytest.fixture
def pair(start):
    return start()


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
    assert replicas.stats() == EngineStats(1, 0, 20, 20, num_preemptions=2, num_replicas=2)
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


def hold(replicas, engine):
    """Let a long reply begin on `engine`, and stop it within a step. Returns its tokens so far."""
    engine.is_stepping.clear()
    tokens = []
    while engine.number not in tokens:
        tokens += [token for output in replicas.step() for token in output.token_ids]
    engine.may_step.clear()
    return tokens


def test_a_dead_replicas_requests_go_on_elsewhere_and_the_last_death_is_final(pair):
    replicas, (doomed, other) = pair
    doomed.may_step.clear()
    replicas.add(request(LONG))
    assert doomed.is_stepping.wait(60)
    replicas.add(request(LONG))
    doomed.kill("its worker was killed")
    assert finish(replicas) == [([1, 1, 1], "length")] * 2
    replicas.check()
    assert replicas.stats() == EngineStats(0, 0, 10, 10, num_preemptions=2)

    other.failure = ZeroDivisionError()
    wait_until(lambda: other.is_closed)
    cause = "replica 0 failed: its worker was killed; replica 1 failed: ZeroDivision"
    for call in (replicas.check, replicas.step, lambda: replicas.add(request())):
        with pytest.raises(EngineStoppedError, match=cause):
            call()


def test_a_request_moves_only_once(start):
    replicas, engines = start(3)
    replicas.add(request(max_tokens=10**9))
    for engine in engines[:2]:
        hold(replicas, engine)
        engine.kill("it choked")
    while not (ends := [output for output in replicas.step() if output.finish_reason]):
        pass
    assert [(end.error, end.retryable) for end in ends] == [("replica 1 failed: it choked", True)]
    assert not engines[2].is_stepping.is_set()


def test_a_silent_replica_gets_no_request_and_loses_its_own_until_it_is_heard(pair):
    replicas, (stopped, _) = pair
    stopped.may_step.clear()
    replicas.add(request())
    assert stopped.is_stepping.wait(60)
    stopped.is_silent = True
    for _ in range(4):
        replicas.add(request())
    replicas.control(ResetPrefixCache())
    assert finish(replicas) == [([1, 1, 1], "length")] * 5
    wait_until(lambda: replicas.busy_since is None)

    stopped.is_silent = False
    stopped.may_step.set()
    for _ in range(2):
        replicas.add(request())
    assert sorted(finish(replicas)) == [([0, 0, 0], "length"), ([1, 1, 1], "length")]


def test_a_stuck_replica_is_replaced_a_bounded_number_of_times(start, caplog):
    replicas, (stuck, other) = start(restarts=3, step_timeout=0.2)
    stuck.successors = [successor := Counting(7)]
    stuck.may_step.clear()
    replicas.add(request())
    assert finish(replicas) == [([1, 1, 1], "length")]
    assert "one step has taken over 0.2 seconds" in caplog.text
    wait_until(lambda: replicas.stats().num_replicas == 2)
    assert replicas.stats() == EngineStats(0, 0, 20, 20, 3, num_replica_restarts=1, num_replicas=2)
    replicas.add(request())
    assert finish(replicas) == [([7, 7, 7], "length")]

    successor.kill("it died too")
    wait_until(lambda: "stays out of service" in caplog.text)
    assert caplog.text.count("did not restart: no room") == 2

    # The last replica is left to end its step, however long that takes.
    other.may_step.clear()
    replicas.add(request())
    wait_until(lambda: replicas.step() or time.monotonic() - (replicas.busy_since or 1e99) > 0.4)
    other.may_step.set()
    assert finish(replicas) == [([1, 1, 1], "length")]
