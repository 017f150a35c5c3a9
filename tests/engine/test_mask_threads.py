"""Quick jobs get past slow ones, whether or not those were known to be slow."""

import threading
from types import SimpleNamespace

import pytest

from tokenmill.engine.mask_threads import MaskThreads


@pytest.mark.parametrize("expected_seconds", [0.0, 0.0005, 5.0])
def test_quick_jobs_end_while_slow_ones_run(expected_seconds):
    threads, may_end = MaskThreads(), threading.Event()
    slow = [SimpleNamespace(seconds=expected_seconds, run=may_end.wait) for _ in range(3)]
    quick = [SimpleNamespace(seconds=0.001, run=dict) for _ in range(20)]
    try:
        threads.start([*slow, *quick], step_seconds=0)
        done = []
        while len(done) < len(quick):
            done += threads.collect(is_idle=True)
        assert sorted(map(id, done)) == sorted(map(id, quick))
    finally:
        may_end.set()
    threads.join()
    assert sorted(map(id, threads.collect(is_idle=False))) == sorted(map(id, slow))
