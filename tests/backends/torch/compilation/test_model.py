"""Compiled and captured models against eager ones, at every small count."""

import pytest
import torch

from tests.support.compiled import ADAPTED, Pair
from tests.support.fake_graphs import FakeGraphPool
from tokenmill.backends.torch.compilation.inductor import Inductor
from tokenmill.config.sections import Shard

CASES = {
    "experts and adapters": ("granite-moe", {"backend": ADAPTED}),
    "windows and caps": ("gemma2", {}),
    "convolutions": ("lfm2-biases", {}),
    "latents": ("deepseek-v3", {"backend": ADAPTED}),
    "encoder": ("bert", {}),
    "relative bias": ("mpnet", {}),
    "grouped and shared experts": ("glm4-moe", {"backend": ADAPTED}),
    "clamped experts and sinks": ("gpt-oss", {}),
    "middle stage": ("qwen2-window", {"shard": Shard(stage=1, num_stages=3)}),
    "int4": ("qwen3", {"backend": {"quantization": "int4"}}),
}
FAST = ("experts and adapters", "middle stage")
MORE_CASES = {
    "two rotary rows": ("phi4-long", {}),
    "parallel block": ("cohere", {"backend": ADAPTED}),
    "learned positions": ("gpt2", {"backend": ADAPTED}),
    "odd sizes in int8": ("llama-odd", {"backend": {"quantization": "int8"}}),
    "first stage": ("smollm3-window", {"shard": Shard(stage=0, num_stages=2)}),
    "last stage": ("mixtral", {"shard": Shard(stage=1, num_stages=2)}),
    "carried tensors": ("gemma4", {"shard": Shard(stage=1, num_stages=3)}),
    "value norms beside experts": ("gemma4-moe", {"backend": ADAPTED}),
    "norms over all heads": ("olmo3", {}),
    "scaled queries": ("ministral3", {}),
}
PIECEWISE = {"mode": 3, "cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [1, 4, 8]}


@pytest.fixture
def without_inductor(monkeypatch):
    monkeypatch.setattr(Inductor, "compile_piece", lambda self, graph, *rest: graph.forward)


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    "case", [case if case in FAST else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_pieces_replay_what_eager_computes(family, case):
    name, options = CASES[case]
    pool = FakeGraphPool()
    pair = Pair(family(name), graphs=pool, **options, **PIECEWISE)
    captures, replays = pool.captures, pool.replays
    pair.check()
    assert pool.captures == captures
    # Every step but the first fits a captured size, and replays each of that size's pieces.
    assert pool.replays - replays == 6 * captures // 3 > 0


@pytest.mark.usefixtures("without_inductor")
def test_a_captured_step_may_be_longer_than_the_table_of_positions(family, monkeypatch):
    spec, pool = family("gpt2"), FakeGraphPool()
    size = 2 * spec.context_length + 2
    monkeypatch.setattr("tests.support.compiled.MAX_TOKENS", size)
    Pair(spec, graphs=pool, **PIECEWISE | {"cudagraph_capture_sizes": [size]}).check()
    assert pool.replays > pool.captures


def test_mode_2_takes_every_count(family, tmp_path):
    pair = Pair(family("llama"), shard=Shard(stage=1, num_stages=2), mode=2, cache_dir=tmp_path)
    with torch.compiler.set_stance("fail_on_recompile"):
        pair.check()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES | MORE_CASES)
def test_inductor_compiles_every_kind_of_model(family, case, tmp_path):
    name, options = (CASES | MORE_CASES)[case]
    Pair(family(name), **options, mode=3, cache_dir=tmp_path).check()
    assert any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("mode", [1, 2])
def test_inductor_compiles_whole_graphs(family, mode, tmp_path):
    Pair(family("granite-moe"), backend=ADAPTED, mode=mode, cache_dir=tmp_path).check()


@pytest.mark.slow
def test_inductor_compiles_sizes_and_ranges(family, tmp_path):
    config = PIECEWISE | {"compile_sizes": [4], "compile_ranges_endpoints": [2]}
    Pair(family("llama"), graphs=FakeGraphPool(), cache_dir=tmp_path, **config).check()
    assert len(list(tmp_path.iterdir())) == 3 * 3
