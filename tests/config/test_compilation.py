import pytest

from tokenmill import CompilationConfig, CompilationMode, CUDAGraphMode
from tokenmill.config.compilation import plan_compilation, read_compilation
from tokenmill.errors import ConfigError


def plan(given=None, **device):
    usual = {"enforce_eager": False, "max_tokens": 100, "max_seqs": 16, "has_graphs": True}
    return plan_compilation(read_compilation(given), **usual | device)


@pytest.mark.parametrize(
    ("given", "mode"),
    [
        (None, 0),
        (2, 2),
        ({"mode": "3"}, 3),
        ({"mode": "stock_torch_compile"}, 1),
        (CompilationConfig(mode=CompilationMode.VLLM_COMPILE), 3),
        ({"compile_sizes": [1]}, 3),
        ({"cudagraph_mode": "piecewise"}, 3),
        ({"cudagraph_mode": CUDAGraphMode.FULL, "compile_sizes": None}, 0),
    ],
)
def test_the_mode(given, mode, caplog):
    assert plan(given).mode == mode
    assert not caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (4, r"mode must be one of 0 \(NONE\), 1 .* got 4"),
        (True, "mode must be an integer"),
        ({"cudagraph_mode": "SOME"}, "cudagraph_mode must be one of NONE, PIECEWISE, .*'SOME'"),
        ({"compile_sizes": ["all"]}, "takes numbers and 'cudagraph_capture_sizes', got 'all'"),
        ({"compile_sizes": "cudagraph_capture_sizes"}, "compile_sizes must be a list"),
        ({"compile_sizes": [0]}, "compile_sizes takes token counts from 1 up, got 0"),
        ({"compile_ranges_endpoints": [-1]}, "compile_ranges_endpoints takes token counts"),
        ({"cudagraph_capture_sizes": [1.5]}, "cudagraph_capture_sizes must be a list"),
        ({"custom_ops": ["all"]}, "'custom_ops' is not an option"),
    ],
)
def test_a_fault_is_named(given, message):
    with pytest.raises(ConfigError, match=f"compilation_config: .*{message}"):
        read_compilation(given)


@pytest.mark.parametrize("has_graphs", [False, True])
def test_capture_sizes_are_expanded_into_numbers(has_graphs):
    given = {"compile_sizes": [7, "cudagraph_capture_sizes", 2, 101]}
    planned = plan(given | {"cudagraph_capture_sizes": [8, 2, 200]}, has_graphs=has_graphs)
    assert planned.compile_sizes == (2, 7, 8)
    assert planned.capture_sizes == ((2, 8) if has_graphs else ())
    planned = plan(given, has_graphs=has_graphs)
    assert set(planned.compile_sizes) == {2, 7, *planned.capture_sizes}


@pytest.mark.parametrize(
    ("endpoints", "ranges"),
    [(None, [(1, 100)]), ([64, 1, 8, 8, 100, 500], [(1, 1), (2, 8), (9, 64), (65, 100)])],
)
def test_ranges_cover_every_count_once(endpoints, ranges):
    assert list(plan({"compile_ranges_endpoints": endpoints}).ranges) == ranges


def test_steps_are_padded_to_the_next_captured_size():
    counts = (1, 3, 9, 65, 97, 100, 101)
    assert [plan().padded(count) for count in counts] == [1, 4, 16, 80, 100, 100, None]


@pytest.mark.parametrize(
    ("given", "device", "graphs", "warning"),
    [
        ({}, {}, "FULL", ""),
        ({"mode": 3}, {}, "FULL_AND_PIECEWISE", ""),
        ({"mode": 3}, {"has_graphs": False}, "NONE", ""),
        ({"cudagraph_capture_sizes": []}, {}, "NONE", ""),
        ({}, {"enforce_eager": True}, "NONE", ""),
        ({"mode": 3}, {"enforce_eager": True}, "NONE", "enforce_eager is set"),
        ({"mode": 2, "cudagraph_mode": "PIECEWISE"}, {}, "FULL", "only mode 3 has pieces"),
        ({"cudagraph_mode": "FULL"}, {"has_graphs": False}, "NONE", "no CUDA graphs"),
        ({"mode": 1, "compile_sizes": [1]}, {}, "FULL", "compile_sizes has no effect in mode 1"),
        ({"cudagraph_capture_sizes": [1]}, {"has_graphs": False}, "NONE", "without CUDA graphs"),
        ({"compile_sizes": ["cudagraph_capture_sizes"]}, {"has_graphs": False}, "NONE", "is empty"),
    ],
)
def test_graphs_fit_the_mode_and_the_device(given, device, graphs, warning, caplog):
    planned = plan(given, **device)
    assert planned.graph_mode == graphs
    assert bool(planned.capture_sizes) == (graphs != "NONE")
    assert warning in caplog.text if warning else not caplog.text
