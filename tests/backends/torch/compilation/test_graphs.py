import gc
import weakref
from unittest import mock

import pytest
import torch

from tests.support.fake_graphs import FakeGraphPool
from tokenmill.backends.torch.compilation.graphs import CudaGraphPool, PieceGraphs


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
def captures(monkeypatch):
    """Stands in for PyTorch's calls, and notes those that begin a capture."""
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
    monkeypatch.setattr(torch.cuda, "graph", mock.create_autospec(torch.cuda.graph))
    torch.cuda.graph.return_value.__exit__.return_value = None
    return torch.cuda.graph.call_args_list


def test_each_pool_captures_on_a_stream_of_its_own(captures):
    pool = CudaGraphPool()
    for each in (pool, pool, CudaGraphPool()):
        each.capture(lambda: None)
    first, second, other = (call.args[2] for call in captures)
    assert first is second is not other


@pytest.mark.usefixtures("captures")
def test_no_garbage_is_collected_during_a_capture():
    assert CudaGraphPool().capture(gc.isenabled)[1] is False
    with pytest.raises(ZeroDivisionError):
        CudaGraphPool().capture(lambda: 1 / 0)
    assert gc.isenabled()
