"""`compilation_config` as a user meets it, through Inductor."""

import contextlib
import gc
import logging
import shutil
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.cpp_builder import CppBuilder
from torch._inductor.graph import GraphLowering

from tests.support.models import write_llama
from tokenmill import LLM, CompilationConfig, SamplingParams
from tokenmill.backends.torch.compilation.passes import InductorPass
from tokenmill.backends.torch.weights.loading import Weights
from tokenmill.errors import ConfigError

PROMPTS = [{"prompt_token_ids": list(range(start, start + n))} for start, n in ((5, 70), (900, 1))]
OPTIONS = {"dtype": "float32", "num_threads": 1, "max_num_batched_tokens": 32, "max_model_len": 128}


class CountProducts(InductorPass):
    seen = []  # noqa: RUF012

    def __call__(self, graph):
        products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        self.seen.append(sum(node.target in products for node in graph.nodes))


def answers(llm):
    """A prompt in chunks without logits, a batch, and single tokens."""
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    outputs = [
        *llm.generate(PROMPTS, params, use_tqdm=False),
        *llm.generate(PROMPTS[1], params, use_tqdm=False),
    ]
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    return np.array([(token, entry.logprob) for step in steps for token, entry in step.items()])


def serve(model, **options):
    llm = LLM(model, **OPTIONS | {"backend": "torch"} | options)
    with llm, torch.compiler.set_stance("fail_on_recompile"), compilers_forbidden():
        return answers(llm)


@contextlib.contextmanager
def compilers_forbidden():
    with (
        mock.patch.object(GraphLowering, "run", side_effect=AssertionError("Inductor ran")),
        mock.patch.object(CppBuilder, "build", side_effect=AssertionError("C++ was compiled")),
    ):
        yield


def mode_3(cache):
    return {"mode": 3, "cache_dir": cache, "inductor_passes": {"count": CountProducts()}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("four-layers"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def native(model):
    return serve(model, backend="cpu")


@pytest.fixture(scope="module")
def first_start(model, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    CountProducts.seen.clear()
    return cache, serve(model, compilation_config=mode_3(cache)), list(CountProducts.seen)


def test_eager_agrees_with_the_native_kernels(model, native):
    np.testing.assert_allclose(serve(model), native, rtol=0, atol=0.01)


def test_mode_3_agrees_with_the_native_kernels_and_compiles_nothing_while_serving(
    first_start, native
):
    np.testing.assert_allclose(first_start[1], native, rtol=0, atol=0.01)


def test_layers_that_are_alike_are_compiled_once_and_meet_the_users_pass(first_start):
    cache, _, products = first_start
    # Up to the first attention; from each to the next; and from the last to the logits.
    assert products == [1, 4, 4]
    assert len(list(cache.iterdir())) == 3


def test_a_second_start_compiles_nothing(model, first_start):
    cache, expected, _ = first_start
    with compilers_forbidden():
        again = serve(model, compilation_config=CompilationConfig(**mode_3(cache)))
    np.testing.assert_array_equal(again, expected)


@pytest.mark.slow
def test_a_damaged_entry_is_rebuilt(model, first_start, tmp_path, caplog):
    cache = shutil.copytree(first_start[0], tmp_path / "moved")
    entry = min(cache.iterdir())
    data = bytearray(entry.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    entry.write_bytes(data)
    CountProducts.seen.clear()
    np.testing.assert_array_equal(serve(model, compilation_config=mode_3(cache)), first_start[1])
    assert len(CountProducts.seen) == 1
    assert f"damaged cache entry {entry}" in caplog.text
    assert entry.read_bytes() != data


@pytest.mark.slow
def test_closing_frees_the_weights(model, first_start, monkeypatch):
    loaded, read = [], Weights.token_table

    def watched(self, tensor):
        matrix = read(self, tensor)
        loaded.append(weakref.ref(matrix.values))
        return matrix

    monkeypatch.setattr(Weights, "token_table", watched)
    serve(model, compilation_config=mode_3(first_start[0]))
    gc.collect()
    assert [weight() for weight in loaded] == [None, None]


def test_enforce_eager_turns_compilation_off(model, tmp_path, caplog):
    traced = counters["stats"]["unique_graphs"]
    with caplog.at_level(logging.WARNING):
        serve(model, compilation_config=mode_3(tmp_path), enforce_eager=True)
    assert counters["stats"]["unique_graphs"] == traced
    assert "compilation_config has no effect" in caplog.text


def fails(graph):
    raise LookupError("no such pattern")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"inductor_passes": {"mine": "no_such.module"}}, "cannot load the pass 'mine'"),
        ({"inductor_passes": {"mine": 3}}, "the pass 'mine' must be"),
        ({"inductor_passes": {"mine": fails}}, "mode 3 failed.*LookupError: no such pattern"),
        ({"inductor_compile_config": {"turbo": True}}, "Inductor has no setting 'turbo'"),
        ({"mode": 3, "cache_dir": __file__}, "is not a folder"),
    ],
)
def test_a_fault_in_the_config_is_named(tiny_model, tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        serve(tiny_model, compilation_config={"cache_dir": tmp_path} | config)


@pytest.mark.slow
def test_another_process_finds_the_cache(model, tmp_path):
    config = {"mode": 3, "cache_dir": str(tmp_path), "compile_sizes": [1]}
    code = (
        "import logging, tokenmill; logging.basicConfig(level='INFO');"
        f"tokenmill.LLM({model!r}, backend='torch', compilation_config={config}, **{OPTIONS})"
    )
    for expected in ("Compiled 6 graphs and loaded 0", "Compiled 0 graphs and loaded 6"):
        started = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert expected in started.stderr


@pytest.mark.slow
def test_ranks_sum_inside_compiled_pieces(model, native, tmp_path):
    config = {"mode": 3, "cache_dir": tmp_path}
    split = serve(model, compilation_config=config, tensor_parallel_size=2)
    np.testing.assert_allclose(split, native, rtol=0, atol=0.01)
