import pytest
import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tokenmill.backends.torch.compilation.piece import Piece
from tokenmill.backends.torch.compilation.tracing import trace_once
from tokenmill.config.compilation import CompileRange
from tokenmill.errors import ConfigError

RANGES = [CompileRange(1, 2), CompileRange(3, 3), CompileRange(4, 64)]
WEIGHT = torch.randn(4, 3)


def traced(function, *inputs):
    """Dynamo's graph, with the first axis of each input symbolic."""
    graphs = []

    def keep(graph, examples):
        graphs.append(graph.graph)
        return graph.forward

    trace_once(function, keep, lambda *xs: [(x, 0) for x in xs])(*inputs)
    return graphs[0]


@pytest.fixture(scope="module")
def graph():
    return traced(lambda x: x @ WEIGHT, torch.ones(5, 4))


def arguments(count):
    return count, torch.ones(count, 4), WEIGHT


def compiled(graph, sizes):
    """A piece whose compiled forms return their own range, and the examples that each was given."""
    piece, examples = Piece(graph, sizes, RANGES), {}

    def compiler(module, given, counts, name):
        assert counts not in examples
        examples[counts] = given
        return lambda *args: counts

    for _ in range(2):
        piece.compile(compiler, arguments(5))
    return piece, examples


def test_an_exact_size_goes_before_its_range(graph):
    piece, _ = compiled(graph, [8, 1, 3])
    chosen = {count: piece(*arguments(count)) for count in (1, 2, 3, 4, 8, 9, 64)}
    wide = (4, 64)
    assert chosen == {1: (1, 1), 2: (1, 2), 3: (3, 3), 4: wide, 8: (8, 8), 9: wide, 64: wide}


def test_compile_sizes_may_be_none(graph):
    piece, examples = compiled(graph, None)
    assert list(examples) == RANGES
    assert piece(*arguments(1)) == (1, 2)


def test_examples_are_fake_only_for_ranges_wider_than_one_size(graph):
    _, examples = compiled(graph, [8])
    for size in (3, 8):
        count, x, weight = examples[size, size]
        assert (count, x.shape, type(x)) == (size, (size, 4), torch.Tensor)
        assert weight is WEIGHT
    for start, end in ((1, 2), (4, 64)):
        count, x, weight = examples[start, end]
        assert (type(x), type(weight), weight.shape) == (FakeTensor, FakeTensor, (4, 3))
        assert statically_known_true((x.shape[0] == count) & (count >= start) & (count <= end))
        assert not statically_known_true(count > start)


def test_no_rows_need_no_compiled_code(graph):
    (result,) = compiled(graph, None)[0](*arguments(0))
    assert result.shape == (0, 3)


def test_a_count_outside_every_range_is_an_error(graph):
    with pytest.raises(RuntimeError, match="got 65 rows, but is compiled for 1 to 2, 3 to 3, 4 to"):
        compiled(graph, None)[0](*arguments(65))


@pytest.mark.parametrize(
    ("size", "message"),
    [("cudagraph_capture_sizes", "expands it into numbers"), ("8", "only numbers.*got '8'")],
)
def test_strings_are_rejected(graph, size, message):
    with pytest.raises(ConfigError, match=message):
        Piece(graph, [4, size], RANGES)


def test_a_piece_with_two_counts_is_an_error():
    graph = traced(lambda x, rows: x[rows], torch.ones(5, 4), torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="more than one count"):
        Piece(graph, None, RANGES)


def test_the_name_covers_code_and_inputs_but_not_variables(graph):
    def name(function, dtype=torch.float32):
        return Piece(traced(function, torch.ones(7, 4, dtype=dtype)), None, RANGES).name

    other = torch.randn(4, 3)
    assert name(lambda hidden: hidden @ other) == Piece(graph, None, RANGES).name
    assert (
        len({name(lambda x: x * 2), name(lambda x: x * 3), name(lambda x: x * 2, torch.half)}) == 3
    )
