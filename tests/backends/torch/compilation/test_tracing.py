import inspect

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException

from tokenmill.backends.torch.compilation.tracing import trace_guarded, trace_once


def centered(x: torch.Tensor, *, gain: float = 2.0) -> torch.Tensor:
    """Less the mean of each row."""
    return (x - x.mean(dim=1, keepdim=True)).reshape(x.shape[0], 2, 2) * gain


def rows(x, **_):
    return [(x, 0)]


class Recorder:
    def __init__(self):
        self.graphs = []

    def __call__(self, graph, examples):
        self.graphs.append(graph)
        return graph.forward


def test_stock_dynamo_traces_again_for_a_count_of_1():
    recorder, first = Recorder(), torch.randn(5, 4)
    compiled = torch.compile(lambda x: centered(x), backend=recorder, dynamic=False)
    torch._dynamo.mark_dynamic(first, 0)
    for x in (first, torch.randn(9, 4), torch.randn(1, 4)):
        compiled(x)
    assert len(recorder.graphs) == 2


@pytest.mark.parametrize("trace", [trace_once, trace_guarded])
@pytest.mark.parametrize("counts", [(5, 1, 0, 2, 300), (1, 7, 0)])
def test_one_trace_serves_every_count(trace, counts):
    recorder = Recorder()
    compiled = trace(centered, recorder, rows)
    for count in counts:
        x = torch.randn(count, 4)
        torch.testing.assert_close(compiled(x, gain=3.0), centered(x, gain=3.0))
    assert len(recorder.graphs) == 1


@pytest.mark.parametrize("trace", [trace_once, trace_guarded])
def test_the_signature_is_kept(trace):
    compiled = trace(centered, Recorder(), rows)
    assert inspect.signature(compiled) == inspect.signature(centered)
    assert (compiled.__name__, compiled.__doc__) == ("centered", centered.__doc__)


def test_guards_catch_what_else_changed():
    compiled, x = trace_guarded(centered, Recorder(), rows), torch.randn(3, 4)
    for gain in (1.0, 5.0):
        torch.testing.assert_close(compiled(x, gain=gain), centered(x, gain=gain))


def test_many_models_of_one_class_do_not_share_a_trace():
    x, recorder = torch.ones(3), Recorder()
    models = [trace_once(lambda x, n=n: x * n, recorder, rows) for n in range(10)]
    for _ in range(2):
        assert [model(x)[0] for model in models] == list(range(10))


@pytest.mark.parametrize("is_special", [lambda n: n == 1, lambda n: n > 16, lambda n: n == 24])
def test_a_branch_on_the_count_is_refused(is_special):
    compiled = trace_once(lambda x: x + 1 if is_special(len(x)) else x * 2, Recorder(), rows)
    with pytest.raises(TorchDynamoException, match="depends on a count"):
        compiled(torch.ones(5))
