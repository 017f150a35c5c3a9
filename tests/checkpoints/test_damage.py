"""A damaged file loads cleanly or raises an error that names it. Nothing else may happen."""

import json
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.support.models import llama_tensors
from tests.support.small_models import CONFIG, gguf_tensors, write_gguf, write_json
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import open_supported

ONE_LAYER = CONFIG | {"num_hidden_layers": 1}


@pytest.fixture(params=["safetensors", "gguf", "gptq-4-act-order", "w4a16-asymmetric"])
def victim(request, folder):
    """The model, its weight file, and how much of that is header."""
    if request.param == "gguf":
        kind, path = gguf.GGMLQuantizationType.Q4_1, folder / "m.gguf"
        tensors = gguf_tensors(llama_tensors(ONE_LAYER))
        tensors = {name: (gguf.quantize(tensor, kind), kind) for name, tensor in tensors.items()}
        write_gguf(path, tensors, config=ONE_LAYER)
        return path, path, gguf.GGUFReader(path).data_offset
    path = folder / "model.safetensors"
    if request.param != "safetensors":
        shutil.copyfile(Path(__file__).parent / f"packed/{request.param}.safetensors", path)
        with safe_open(path, "numpy") as file:
            quantization = json.loads(file.metadata()["quantization_config"])
        write_json(folder / "config.json", {"quantization_config": quantization})
    return folder, path, 8 + int.from_bytes(path.read_bytes()[:8], "little")


def complaint(model):
    try:
        opener = open_checkpoint if Path(model).is_dir() else open_supported
        for tensor in opener(str(model)).tensors.values():
            assert tensor.read_float32().shape == tensor.shape
    except CheckpointError as error:
        return str(error)
    return None


def test_truncation_is_always_noticed(victim):
    model, path, header = victim
    data, rng = path.read_bytes(), random.Random(0)
    assert complaint(model) is None
    sizes = [*range(26), header, len(data) - 32, *rng.sample(range(len(data) - 32), 20)]
    for size in sizes + rng.sample(range(header), 40):
        path.write_bytes(data[:size])
        assert str(path) in complaint(model)


@pytest.mark.parametrize("rounds", [250, pytest.param(3000, marks=pytest.mark.slow)])
def test_changed_bytes_never_crash(victim, rounds):
    model, path, header = victim
    data, rng = path.read_bytes(), random.Random(0)
    # A GGUF header is mostly vocabulary; its structure is at both ends.
    regions = [(0, min(header, 700)), (max(header - 700, 0), header), (0, header), (0, len(data))]
    refused = 0
    for _ in range(rounds):
        damaged = bytearray(data)
        for _ in range(rng.choice([1, 1, 3])):
            at = rng.randrange(*rng.choice(regions))
            damaged[at] = rng.choice([0, 255, rng.randrange(256), data[at] ^ 1 << rng.randrange(8)])
        path.write_bytes(damaged)
        if message := complaint(model):
            assert str(path) in message
            refused += 1
    assert 0 < refused < rounds


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_diverged_model_is_refused(folder, name, value):
    tensors = llama_tensors(CONFIG)
    tensors[name][:] = value
    save_file(tensors, folder / "model.safetensors")
    assert f"model.safetensors has NaN or infinite weights in {name}" in complaint(folder)
    path = write_gguf(folder / "m.gguf", gguf_tensors(tensors))
    assert f"{path} has NaN or infinite weights" in complaint(path)
