import gc
import platform
import subprocess
import sys

import psutil
import pytest

from tokenmill.server.process.garbage import rare_full_collections, return_free_pages


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector has other generations")
def test_a_growing_queue_is_not_walked_again_and_again():
    def full_collections(counted):
        queue = []
        with rare_full_collections(queue if counted else ()):
            gc.collect()
            before = gc.get_stats()[2]["collections"]
            for _ in range(4000):
                queue.append([[] for _ in range(300)])
            return gc.get_stats()[2]["collections"] - before

    thresholds = gc.get_threshold()
    assert full_collections(counted=True) <= 2 < full_collections(counted=False)
    assert (gc.get_threshold(), gc.get_freeze_count()) == (thresholds, 0)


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
from tokenmill.server.process.garbage import share_one_heap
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
