"""Each pass on the functional graph that Inductor would get, which must then compute the same."""

import importlib
import pickle
import subprocess
import sys

import pytest
import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd

from tokenmill.backends.torch.compilation.inplace import RestoreInPlace
from tokenmill.backends.torch.compilation.noops import RemoveNoOps
from tokenmill.backends.torch.compilation.pass_manager import PassManager
from tokenmill.backends.torch.compilation.passes import InductorPass, load_pass
from tokenmill.backends.torch.compilation.tracing import trace_once
from tokenmill.config.compilation import CompileRange

COUNTS = CompileRange(1, 8)
COPYING = "auto_functionalized_v2"


@torch.library.custom_op("test_passes::add_into", mutates_args=("x", "spare"))
def add_into(x: Tensor, y: Tensor, spare: Tensor | None, *, times: int = 1) -> None:
    x.add_(1)  # first, so that it shows if `y` is the same memory
    x.add_(y, alpha=times)


@torch.library.custom_op("test_passes::drain", mutates_args=("x",))
def drain(x: Tensor) -> tuple[Tensor, Tensor]:
    results = x.sum(1), x.amax(1)
    x.mul_(0.5)
    return results


drain.register_fake(lambda x: (x.sum(1), x.amax(1)))


def ops_after(a_pass, function, prepare=lambda graph: None):
    """The ops before the pass and after it."""
    seen = []

    def compiler(module, examples):
        prepare(module.graph)
        for step in (lambda graph: None, a_pass):
            step(module.graph)
            calls = (node for node in module.graph.nodes if node.op == "call_function")
            seen.append([node.target.__name__.split(".")[0] for node in calls])
        module.graph.lint()
        module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    backend = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
    compiled = trace_once(function, backend, lambda x: [(x, 0)])
    for count in (5, 1):
        x = torch.randn(count, 6)
        same = x.clone()
        torch.testing.assert_close(compiled(x), function(same))
        torch.testing.assert_close(x, same)
    return seen


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x.sin().view(x.shape[0], 6).cos(), []),
        (lambda x: x.sin().view(-1, 2, 3).view(-1, 3, 2).view(-1, 6).cos(), []),
        (lambda x: x.sin().view(-1, 2, 3).view(-1, 3, 2).cos(), ["reshape"]),
        (lambda x: torch.ops.aten.slice(x.sin(), 1, 0, 6).cos(), []),
        (lambda x: torch.ops.aten.slice(x.sin(), 0, 0, x.shape[0]).cos(), []),
    ],
)
def test_no_ops_are_removed(function, left):
    before, after = ops_after(RemoveNoOps(), function)
    assert after == ["sin", *left, "cos"] != before


def test_reshapes_and_slices_that_matter_stay():
    before, after = ops_after(
        RemoveNoOps(), lambda x: torch.ops.aten.slice(x, 1, 0, 6, 2).sin().view(-1)[1:].cos()
    )
    assert after == before


def on_a_temporary(x):
    y = x.sin()
    add_into(y, x, None, times=2)
    return y.cos()


def twice_on_an_input(x):
    y = x.sin()
    add_into(x, y, None)
    add_into(x, y, None)
    return x.cos()


def with_results(x):
    y = x.sin()
    total, largest = drain(y)
    return y * (total - largest)[:, None]


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (on_a_temporary, ["add_into"]),
        (twice_on_an_input, ["add_into"] * 2),
        (with_results, ["drain"]),
    ],
)
def test_ops_work_in_place_again(function, calls):
    before, after = ops_after(RestoreInPlace(), function)
    assert before.count(COPYING) == len(calls)
    assert [op for op in after if op in (*calls, COPYING, "copy_")] == calls


def old_value_is_read(x):
    y = x.sin()
    z = y.clone()
    add_into(z, x, None)
    return z + y.t().t()


def old_value_is_an_argument(x):
    y = x.sin()
    z = y.clone()
    add_into(z, y, None)
    return z


def input_is_the_callers(x):
    z = x.clone()
    add_into(z, torch.ones(6), None)
    return z


def on_a_view(x):
    y = x.sin()
    add_into(y[:, 1:3], x[:, :2], None)
    return y


def drop_clones(graph):
    """As Inductor does, since a functional graph needs none."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


@pytest.mark.parametrize(
    "function", [old_value_is_read, old_value_is_an_argument, input_is_the_callers, on_a_view]
)
def test_a_copy_that_is_needed_stays(function):
    before, after = ops_after(RestoreInPlace(), function, drop_clones)
    assert after == before
    assert COPYING in after


class Watch(InductorPass):
    def __init__(self, up_to=64):
        self.up_to = up_to
        self.saw = None

    def is_applicable_for_range(self, compile_range):
        return compile_range.end <= self.up_to

    def __call__(self, graph):
        self.saw = [str(node.target) for node in graph.nodes]


def test_users_passes_run_after_no_ops_are_gone_and_before_ops_work_in_place():
    applies, does_not = Watch(), Watch(up_to=4)
    manager = PassManager([applies, does_not], {}, COUNTS)
    before, after = ops_after(manager, lambda x: on_a_temporary(x.view(-1, 6)))
    assert {"view", COPYING} <= set(before)
    assert COPYING in applies.saw
    assert not any("view" in op for op in applies.saw)
    assert after == ["sin", "add_into", "cos"]
    assert does_not.saw is None


def identity(passes=(), settings=None, counts=COUNTS):
    return PassManager([load_pass("", each) for each in passes], settings or {}, counts).uuid()


def test_the_id_covers_passes_settings_and_range():
    def scaled(factor):
        return lambda graph: factor

    variants = [
        {},
        {"counts": CompileRange(1, 9)},
        {"settings": {"cpp.simdlen": 1}},
        {"passes": [Watch()]},
        {"passes": [Watch(up_to=32)]},
        {"passes": [Watch, drop_clones]},
        {"passes": [drop_clones, Watch]},
        {"passes": [scaled(1)]},
        {"passes": [scaled(2)]},
        {"passes": [lambda graph: 1]},
        {"passes": [lambda graph: 2]},
    ]
    ids = [identity(**variant) for variant in variants]
    assert len(set(ids)) == len(ids)
    assert ids == [identity(**variant) for variant in variants]


def test_the_id_covers_the_source_of_a_pass_and_survives_the_way_to_a_worker(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    ids = []
    for body in ("pass", "graph.lint()"):
        (tmp_path / "my_passes.py").write_text(
            f"from {InductorPass.__module__} import InductorPass\n"
            f"def helper(graph): {body}\n"
            "class Mine(InductorPass):\n"
            "    def __init__(self, size=0): pass\n"
            "    def __call__(self, graph): helper(graph)\n"
        )
        monkeypatch.delitem(sys.modules, "my_passes", raising=False)
        importlib.invalidate_caches()
        ids.append(identity(["my_passes.Mine"]))
    assert ids[0] != ids[1]
    mine = sys.modules["my_passes"].Mine(size=3)
    assert pickle.loads(pickle.dumps(mine)).uuid() == mine.uuid()


@pytest.mark.slow
def test_the_id_is_the_same_in_another_process():
    code = f"from {PassManager.__module__} import *; print(PassManager([], {{}}, {COUNTS}).uuid())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.strip() == identity()
