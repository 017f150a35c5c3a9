import contextlib
import gc
import itertools
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support.fake_graphs import FakeGraphPool
from tokenmill.backends.torch.compilation.graphs import CAPTURING, CudaGraphPool, PieceGraphs


def test_a_piece_is_captured_once_for_each_size_and_reads_its_buffer():
    pool, buffer = FakeGraphPool(), torch.zeros(4)
    graphs = PieceGraphs(pool)
    piece = graphs.wrap(lambda x, count: (x + count, count), per_token=[0])
    for value, size in enumerate([4, 2, 4, None, 2]):
        graphs.size, count = size, size or 3
        total, passed = piece(buffer.fill_(value)[:count], count)
        assert (total.tolist(), passed) == ([value + count] * count, count)
    assert (pool.captures, pool.replays) == (2, 4)


def test_an_input_that_moved_is_an_error_and_not_a_stale_answer():
    graphs = PieceGraphs(FakeGraphPool())
    piece = graphs.wrap(lambda x: (x + 1,), per_token=[0])
    graphs.size, first = 2, torch.zeros(2)
    piece(first)
    with pytest.raises(RuntimeError, match="has moved"):
        piece(torch.ones(2))


def test_a_borrowed_tensor_shares_memory_that_it_does_not_hold():
    owner = torch.arange(24.0).reshape(4, 6)
    borrowed = CudaGraphPool.borrow(owner[1:, 2:5])
    owner += 1
    assert torch.equal(borrowed, owner[1:, 2:5])
    memory = weakref.ref(owner.untyped_storage())
    del owner
    assert memory() is None


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for PyTorch's calls. It notes the stream on which each capture begins."""
    state = SimpleNamespace(current="default", captures=[], graphs=[])
    streams, graph_class = itertools.cycle(range(32)), torch.cuda.CUDAGraph

    @contextlib.contextmanager
    def on_stream(stream):
        state.current = stream
        try:
            yield
        finally:
            state.current = "default"

    def new_graph():
        state.graphs.append(graph := mock.create_autospec(graph_class, instance=True))
        graph.capture_begin.side_effect = lambda *_: state.captures.append(state.current)
        return graph

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: next(streams))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", new_graph)
    for name in ("synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    return state


def test_no_pool_gets_the_stream_of_graphs_that_live(cuda):
    replay, _ = CudaGraphPool().capture(lambda: None)
    for _ in range(33):
        CudaGraphPool().capture(lambda: None)
    assert cuda.captures.count(cuda.captures[0]) == 1
    replay()
    cuda.graphs[0].replay.assert_called_once()


def test_a_pool_empties_the_cache_once(cuda):
    pool = CudaGraphPool()
    assert [pool.capture(lambda: 7)[1] for _ in range(3)] == [7, 7, 7]
    assert len(set(cuda.captures)) == torch.cuda.empty_cache.call_count == 1


def test_nothing_is_collected_during_a_capture_and_a_failure_ends_it(cuda):
    assert CudaGraphPool().capture(gc.isenabled)[1] is False
    with pytest.raises(ZeroDivisionError):
        CudaGraphPool().capture(lambda: 1 / 0)
    cuda.graphs[-1].capture_end.assert_called_once()
    assert gc.isenabled()
    assert cuda.current == "default"


@pytest.mark.usefixtures("cuda")
def test_other_threads_wait_for_a_capture():
    got_it = []
    other = threading.Thread(target=lambda: got_it.append(CAPTURING.acquire(blocking=False)))
    CudaGraphPool().capture(lambda: (other.start(), other.join()))
    assert got_it == [False]
