"""What a trained Qwen asks of its tower: its sizes, huge activations, rounding and large images."""

import copy
import logging

import numpy as np
import pytest
import torch
from torch.nn import Conv3d, Linear

from tests.support.qwen_vl import (
    IMAGES,
    TEXT,
    WIDE,
    distance,
    errors,
    network_of,
    published_tensors,
    reference_inputs,
    write_qwen,
)
from tests.support.vision import ImageEngine, picture, reference_logprobs
from tokenmill.backends.torch import attention

slow = pytest.mark.slow


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def rounded(x):
    """To 8 bits, with a scale for each 64 numbers of a row."""
    groups = (x.flatten(1) if x.ndim == 5 else x).split(64, dim=-1)  # Patches have five axes.
    steps = [group.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127 for group in groups]
    parts = [(group / step).round() * step for group, step in zip(groups, steps, strict=True)]
    return torch.cat(parts, dim=-1).view_as(x)


def rounding_noise(case, network, images):
    """How far Transformers' own logprobs move when its matmuls round both operands to 8 bits."""
    coarse = copy.deepcopy(network)
    for module in coarse.modules():
        if isinstance(module, Linear | Conv3d) or module is coarse.get_input_embeddings():
            module.weight.data = rounded(module.weight.data)
        if isinstance(module, Linear | Conv3d):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    inputs = reference_inputs(case, TEXT, *images)
    return reference_logprobs(coarse, inputs, []) - reference_logprobs(network, inputs, [])


def check_int8(case, model, network, pairs):
    """The largest of a hundred errors varies threefold between prompts, so this takes their RMS."""
    with ImageEngine(model, quantization="int8") as engine:
        ours = rms(np.concatenate([errors(case, engine, TEXT, p, network) for p in pairs]))
    theirs = rms(np.concatenate([rounding_noise(case, network, pair) for pair in pairs]))
    assert 0.5 * theirs < ours < 1.4 * theirs


@pytest.mark.parametrize(
    "case",
    ["qwen3.5", *(pytest.param(c, marks=slow) for c in ("qwen2-vl", "qwen2.5-vl", "qwen3-vl"))],
)
def test_int8_costs_what_rounding_costs_transformers(tmp_path, case):
    """The random Qwen3.5 is the most sensitive to it, with or without images."""
    pairs = [IMAGES, *((picture(58, 41, seed), picture(25, 70, seed + 1)) for seed in (2, 4, 6))]
    check_int8(case, write_qwen(tmp_path, case), network_of(case), pairs)


@slow
@pytest.mark.parametrize("case", WIDE)
def test_a_tower_of_the_published_sizes_matches_transformers(tmp_path, case):
    """Heads of 80 and 72, an MLP that no group size divides, and windows cut at both edges."""
    model, images = write_qwen(tmp_path, case), (picture(200, 150), picture(70, 290, seed=1))
    with ImageEngine(model) as engine:
        assert distance(case, engine, TEXT, images) < 0.01
    check_int8(case, model, network_of(case), [images])


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """As in Qwen2.5-VL-3B, the last block's output exceeds float16. Here one channel does."""
    case, network = "qwen2.5-vl", copy.deepcopy(network_of("qwen2.5-vl"))
    tensors, visual, peaks = dict(published_tensors(case)), network.model.visual, []
    gains = {"blocks.2.mlp.up_proj.weight": 2**10, "blocks.2.mlp.down_proj.weight": 2**6}
    for name, gain in gains.items():
        weight = visual.get_parameter(name).data
        weight *= gain
        if "down" in name:
            weight[7] *= 16
        tensors[f"visual.{name}"] = weight.bfloat16()
    hook = visual.blocks[2].register_forward_hook(lambda *a: peaks.append(a[-1].abs().max()))
    reference_logprobs(network, reference_inputs(case, TEXT, *IMAGES), [])
    hook.remove()
    assert max(peaks) > 4 * 65_504
    return write_qwen(tmp_path_factory.mktemp("qwen"), case, tensors), network


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"dtype": "half", "backend": "torch"}], ids=str
)
def test_huge_activations_in_the_tower_do_not_overflow(overflowing, options):
    model, network = overflowing
    with ImageEngine(model, **options) as engine:
        assert distance("qwen2.5-vl", engine, network=network) < 0.02


def test_huge_activations_cost_int8_no_more_than_their_rounding(overflowing):
    check_int8("qwen2.5-vl", *overflowing, [IMAGES])


def test_pytorch_attends_over_a_large_image_in_parts(tmp_path, monkeypatch):
    sizes, cap = [], attention.cap
    monkeypatch.setattr(attention, "_MOST_SCORES", 1000)
    monkeypatch.setattr(attention, "cap", lambda s, c: sizes.append(s[0, 0].numel()) or cap(s, c))
    with ImageEngine(write_qwen(tmp_path, "qwen2.5-vl"), backend="torch") as engine:
        assert distance("qwen2.5-vl", engine) < 1e-4
    assert 900 < max(sizes) <= 1000


@pytest.mark.parametrize(
    ("options", "is_warned"),
    [
        ({}, True),
        ({"max_model_len": 4096}, False),
        ({"mm_processor_kwargs": {"max_pixels": 4096 * 8**2}}, False),
        ({"language_model_only": True}, False),
    ],
    ids=str,
)
def test_a_cpu_warns_of_images_that_would_block_it(tmp_path, caplog, options, is_warned):
    model = write_qwen(tmp_path, "qwen2.5-vl", max_position_embeddings=8192)
    with caplog.at_level(logging.WARNING), ImageEngine(model, **{"max_model_len": 8192} | options):
        assert ("up to 8,192 tokens" in caplog.text) == ("max_pixels" in caplog.text) == is_warned
