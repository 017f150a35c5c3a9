"""Filling a running backend's weights in place gives the bits of a fresh start."""

import itertools
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.families import CONFIGS, PROMPT, random_network, save
from tests.support.ops import make_batch
from tests.support.packing import write_quantized
from tokenmill.backends.group import Alone
from tokenmill.backends.platforms import find_platform
from tokenmill.config.sections import BackendConfig, Shard, StepLimits
from tokenmill.models.registry import describe_model, open_supported

BATCH = make_batch((0, 0, 20), token_ids=PROMPT[:20], logit_rows=range(20))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """By case, two checkpoints of one shape whose weights all differ."""
    folder, paths = tmp_path_factory.mktemp("pairs"), {}
    for case in ("llama-biases", "granite-moe"):
        network = random_network(CONFIGS[case])
        first = save(network, folder / case / "first")
        for weight in network.parameters():
            weight.data = weight.data.flip(-1)
        paths[case] = first, save(network, folder / case / "second")
    (folder / "0").mkdir(), (folder / "1").mkdir()
    dense = enumerate(paths["llama-biases"])
    paths["gptq"] = [str(write_quantized(path, folder / str(i), "gptq")[0]) for i, path in dense]
    return paths


def start(path, backend, quantization=None):
    spec, config = describe_model(open_supported(path)), BackendConfig("auto", quantization, 1)
    loaded = find_platform("cpu", backend).load(config, lambda o: spec.build(o, Shard()), Alone())
    tensors = {tensor.name: tensor for tensor in spec.tensors(Shard())}
    return loaded.weights, loaded.start(StepLimits(1, 20, 20, 640), 160), tensors


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("case", "quantization"),
    [("llama-biases", None), ("llama-biases", "int8"), ("granite-moe", "int4"), ("gptq", None)],
)
def test_new_weights_give_the_bits_of_a_fresh_start(pairs, backend, case, quantization):
    table, runner, old = start(pairs[case][0], backend, quantization)
    _, fresh, new = start(pairs[case][1], backend, quantization)
    before, expected = runner.forward(BATCH), fresh.forward(BATCH)
    assert not np.allclose(before, expected, atol=0.1)
    assert {source.name for weight in table for source in weight.sources} == old.keys()

    # In two updates, so that some matrices get one new part beside an old one.
    names = list(new)
    table.update({name: new[name] for name in names[::2]})
    assert runner.forward(BATCH).tobytes() not in (before.tobytes(), expected.tobytes())
    table.update({name: replace(new[name], name="any") for name in names[1::2]})
    assert runner.forward(BATCH).tobytes() == expected.tobytes()

    for weight in table:
        for memory in weight.memory:
            memory.zero_() if isinstance(memory, torch.Tensor) else memory.fill(0)
    assert not runner.forward(BATCH).any()
    table.forget()
    for name in reversed(names):
        table.update({name: new[name]})
    assert runner.forward(BATCH).tobytes() == expected.tobytes()


def test_a_role_decides_the_width_of_int4(pairs):
    table, _, _ = start(pairs["llama-biases"][0], "cpu", "int4")
    held = {s.name: (w.role, w.encoding) for w in table for s in w.sources}
    layer = {name.split(".", 3)[-1]: value for name, value in held.items() if ".0." in name}
    for module in ("self_attn.v_proj", "self_attn.o_proj", "mlp.down_proj"):
        assert layer[f"{module}.weight"] == ("sensitive", "int5")
    for module in ("self_attn.q_proj", "self_attn.k_proj", "mlp.gate_proj", "mlp.up_proj"):
        assert layer[f"{module}.weight"] == ("plain", "int4")
    assert layer["mlp.up_proj.bias"] == layer["input_layernorm.weight"] == ("exact", "float32")
    assert held["lm_head.weight"] == ("table", "int8")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_only_a_long_load_logs_its_progress(tiny_model, backend, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tokenmill.backends.weights")
    monkeypatch.setattr("tokenmill.backends.weights.monotonic", lambda: 0)
    start(tiny_model, backend)
    assert caplog.messages == []
    monkeypatch.setattr("tokenmill.backends.weights.monotonic", itertools.count(0, 5).__next__)
    start(tiny_model, backend)
    assert len(caplog.messages) > 4
    assert caplog.messages[-1].endswith("parameters (100%)" if backend == "cpu" else "parameters")
