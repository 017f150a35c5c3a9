import gc
import platform
import subprocess
import sys
import weakref

import psutil
import pytest

from tests.support.server import wait_until
from tokenmill.frontend.runtime import garbage
from tokenmill.frontend.runtime.garbage import rare_collections, return_free_pages

has_generations = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="its collector has other generations"
)


def collections(generation):
    return gc.get_stats()[generation]["collections"]


@has_generations
def test_a_growing_queue_is_not_walked_again_and_again():
    thresholds, queue = gc.get_threshold(), []
    with rare_collections(queue):
        gc.collect()
        young, full = collections(0), collections(2)
        for _ in range(4000):
            queue.append([[] for _ in range(300)])
        assert 0 < collections(0) - young < 30
        assert collections(2) == full
    assert (gc.get_threshold(), gc.get_freeze_count()) == (thresholds, 0)


@has_generations
def test_a_lone_cycle_is_swept_and_an_old_one_later_under_load(monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    monkeypatch.setattr(garbage, "_SECONDS_BETWEEN_SWEEPS", 0.001)
    requests = [None] * 10**6
    with rare_collections(requests):
        old, young, sweeps = Cycle(), weakref.ref(Cycle()), collections(1)
        wait_until(lambda: young() is None and collections(1) > sweeps + 1)
        old, sweeps = weakref.ref(old), collections(1)
        wait_until(lambda: collections(1) > sweeps + 20)
        assert old() is not None
        requests.clear()
        wait_until(lambda: old() is None)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can trim")
def test_holes_in_the_heap_go_back_to_the_system():
    pieces = [b"x" * (2**16 + index % 2) for index in range(1024)]
    del pieces[::2]
    before = psutil.Process().memory_info().rss
    return_free_pages()
    assert before - psutil.Process().memory_info().rss > 16 * 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has arenas")
def test_threads_share_one_heap_unless_the_environment_says_otherwise(monkeypatch):
    script = """
import ctypes, threading
from tokenmill.frontend.runtime.garbage import share_one_heap
share_one_heap()
threading.Thread(target=lambda: bytes(4096) and ctypes.CDLL(None).malloc_stats()).start()
"""

    def count_heaps():
        run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
        return run.stderr.count(b"Arena ")

    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert count_heaps() == 1
    monkeypatch.setenv("MALLOC_ARENA_MAX", "4")
    assert count_heaps() > 1
