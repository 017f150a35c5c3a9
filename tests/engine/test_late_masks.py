"""With two plans in flight, late masks and control messages at any step change no bit."""

import copy
import random
from collections import Counter, defaultdict

import pytest

from tests.support.connectors import transfer_config
from tokenmill.checkpoints import open_checkpoint
from tokenmill.config.args import EngineArgs
from tokenmill.engine.mask_threads import MaskThreads
from tokenmill.engine.startup import start_engine
from tokenmill.grammar.constraint import mask_of
from tokenmill.messages.control import Pause, ResetPrefixCache, Sleep
from tokenmill.messages.request import EngineRequest, Sampling
from tokenmill.scheduler.scheduler import Scheduler

COMMON = (5, 6, 7)
CONTROLS = [
    [Pause(True), Pause(False)],
    [ResetPrefixCache(recompute_running=False)],
    [Pause(True), Sleep(frozenset({"kv_cache"}), True), Sleep(frozenset(), True), Pause(False)],
]
CONTROL_EVERY = 11


class Checksum:
    """Allows the common tokens, and one that depends on the whole reply."""

    def __init__(self):
        self._sum = 0

    def mask(self):
        return mask_of([*COMMON, 10 + self._sum % 3], 49152)

    def advance(self, token_id):
        self._sum = (self._sum * 7 + token_id) % 1009

    def fork(self):
        return copy.copy(self)


def replies(model, controls=(), **options):
    """The tokens and scores of six requests, of which four have a grammar, and the statistics."""
    args = EngineArgs(model, num_threads=1, kv_cache_memory_bytes=2**15, **options)
    engine, got, steps = start_engine(args, open_checkpoint(model)), defaultdict(list), 0
    bias = tuple((token, 9.0) for token in (*COMMON, 10, 11, 12))
    try:
        for number in range(6):
            sampling = Sampling(seed=number, logit_bias=bias, frequency_penalty=number % 2 / 10)
            prompt = COMMON * (4 + number)
            request = EngineRequest(number, prompt, 24, sampling, logprobs=1, stream_interval=4)
            engine.add(request, Checksum() if number % 3 else None)
        while engine.has_work:
            turn, phase = divmod(steps := steps + 1, CONTROL_EVERY)
            for message in controls[turn % len(controls)] if controls and not phase else ():
                engine.control(message)
            for output in engine.step():
                got[output.request_id] += zip(output.token_ids, output.scores, strict=True)
        return got, engine.stats()
    finally:
        engine.close()


@pytest.mark.parametrize(
    "workers",
    [
        pytest.param({}, id="inline"),
        pytest.param({"distributed_executor_backend": "mp"}, id="a process"),
        pytest.param({"data_parallel_size": 2}, id="replicas", marks=pytest.mark.slow),
    ],
)
def test_no_bit_changes(tiny_model, tmp_path, monkeypatch, workers):
    expected, _ = replies(tiny_model)
    rng, held, seen = random.Random(0), defaultdict(list), Counter()
    collect, take_back = MaskThreads.collect, Scheduler._take_back

    def collect_some(self, *, is_idle):
        in_time = []
        for job in held.pop(self, []) + collect(self, is_idle=is_idle):
            (held[self] if rng.random() < 0.25 else in_time).append(job)
        return in_time

    def noting_take_back(*arguments):
        seen["late"] += 1
        take_back(*arguments)

    monkeypatch.setattr(MaskThreads, "collect", collect_some)
    monkeypatch.setattr(Scheduler, "_take_back", noting_take_back)
    disk = transfer_config("disk", path=str(tmp_path))
    got, stats = replies(
        tiny_model, CONTROLS, async_scheduling=True, kv_transfer_config=disk, **workers
    )
    assert got == expected
    assert min(seen["late"], stats.num_preemptions, stats.num_transferred_tokens) > 0
