import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.support.small_models import CONFIG, write_json
from tokenmill.checkpoints import QuantizedMatrix, open_checkpoint, views
from tokenmill.checkpoints.safetensors import read_entries
from tokenmill.errors import CheckpointError

FP4 = {"type": "float", "num_bits": 4}
SAMPLES = {path.stem: path for path in Path(__file__).with_name("packed").glob("*.safetensors")}


def open_sample(folder, name, edit=None, **changes):
    """Returns the tensors. `edit` changes the layer's parts, and `changes` its config."""
    with safe_open(SAMPLES[name], "numpy") as file:
        quantization = json.loads(file.metadata()["quantization_config"]) | changes
    write_json(folder / "config.json", CONFIG | {"quantization_config": quantization})
    shutil.copyfile(SAMPLES[name], folder / "model.safetensors")
    if edit:
        tensors = {key: entry.read().copy() for key, entry in read_entries(SAMPLES[name]).items()}
        for role, change in edit.items():
            if (changed := change(tensors.pop(f"layer.{role}", None))) is not None:
                tensors[f"layer.{role}"] = np.ascontiguousarray(changed)
        save_file(tensors, folder / "model.safetensors")
    return open_checkpoint(str(folder)).tensors


def assert_expected(tensors):
    assert np.array_equal(tensors["layer.weight"].read_float32(), tensors["expected"].read())


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_equals_what_the_formats_library_packed(folder, name):
    tensors = open_sample(folder, name)
    assert set(tensors) - {"layer.bias"} == {"layer.weight", "expected"}
    assert tensors["layer.weight"].shape == tensors["expected"].shape
    bits = 8 * tensors["layer.weight"].nbytes / tensors["expected"].read().size
    assert 4 <= bits < 10
    assert (tensors["layer.weight"].coded is not None) == ("fp" in name)
    assert_expected(tensors)


@pytest.mark.parametrize(
    ("name", "bits", "group_size", "offsets"),
    [
        ("gptq-4", 4, 32, False),
        ("gptq-8-per-row", 8, 96, False),
        ("gptq-3", 4, 32, True),
        ("awq", 4, 32, True),
        ("w4a16", 4, 32, False),
        ("w8a8", 8, 96, False),
    ],
)
def test_integers_stay_integers(folder, name, bits, group_size, offsets):
    tensors = open_sample(folder, name)
    matrix = tensors["layer.weight"].read()
    assert isinstance(matrix, QuantizedMatrix)
    assert (matrix.bits, matrix.group_size) == (bits, group_size)
    assert (matrix.offsets is not None) == offsets
    assert all(a.flags.c_contiguous for a in vars(matrix).values() if isinstance(a, np.ndarray))


def test_column_order_names_the_input_of_each_stored_column():
    codes, scales = np.array([[9, 10, 11]], np.uint8), np.ones((1, 1), np.float32)
    matrix = QuantizedMatrix(4, codes, scales, column_order=np.array([2, 0, 1], np.int32))
    assert matrix.dequantize().tolist() == [[2, 3, 1]]


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_views_equal_parts_of_the_whole(folder, name):
    tensors = open_sample(folder, name)
    weight, expected = tensors["layer.weight"], tensors["expected"].read()
    inner = views.rows(views.rows(weight, range(3, 30)), range(2, 20))
    assert np.array_equal(inner.read_float32(), expected[5:23])
    assert type(inner.read()) is type(weight.read())
    for start, stop in ((0, 32), (16, 64), (5, 40)):
        part = views.columns(weight, range(start, stop))
        assert isinstance(part.read(), QuantizedMatrix) == (start != 5 and "fp" not in name)
        assert (part.coded is not None) == (start != 5 and "fp" in name)
        # A part of an act-order matrix is rounded again, to 8 bits.
        step = (
            abs(expected).max() / 127 * (getattr(weight.read(), "column_order", None) is not None)
        )
        assert abs(part.read_float32() - expected[:, start:stop]).max() <= step / 2


def test_gptq_v2_stores_true_zeros(folder):
    edit = {"qzeros": lambda words: words + np.int32(0x11111111)}
    assert_expected(open_sample(folder, "gptq-4-act-order", edit, checkpoint_format="gptq_v2"))


def test_early_gptq_has_its_own_config_file_and_no_group_index(folder):
    open_sample(folder, "gptq-4", {"g_idx": lambda _: None})
    write_json(folder / "config.json", CONFIG)
    write_json(folder / "quantize_config.json", {"bits": 4, "group_size": 32})
    assert_expected(open_checkpoint(str(folder)).tensors)


def test_modelopt_may_keep_its_settings_in_a_file_of_their_own(folder):
    open_sample(folder, "nvfp4-modelopt")
    write_json(folder / "config.json", CONFIG)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    write_json(folder / "hf_quant_config.json", {"quantization": settings})
    assert_expected(open_checkpoint(str(folder)).tensors)


def test_4_bit_floats_may_have_been_calibrated_in_any_order(folder):
    groups = {"all": {"weights": FP4 | {"actorder": "static"}}}
    edit = {"weight_g_idx": lambda _: np.full(96, -1)}
    assert_expected(open_sample(folder, "nvfp4", edit, config_groups=groups))


def test_modelopts_fp8_blocks_have_four_axes(folder):
    edit = {"weight_scale": lambda scales: scales.reshape(32, 1, 1, 1)}
    assert_expected(
        open_sample(folder, "fp8", edit, quant_method="modelopt", quant_algo="FP8_PB_WO")
    )


def test_gpt_oss_experts_equal_those_that_transformers_decodes(folder):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng, name = np.random.default_rng(0), "mlp.experts.gate_up_proj"
    blocks = rng.integers(256, size=(3, 10, 2, 16), dtype=np.uint8)
    scales = rng.integers(110, 130, (3, 10, 2), dtype=np.uint8)
    parts = {"blocks": blocks, "scales": scales, "bias": np.ones((3, 10), np.float32)}
    save_file(
        {f"{name}_{role}": part for role, part in parts.items()}, folder / "model.safetensors"
    )
    write_json(folder / "config.json", CONFIG | {"quantization_config": {"quant_method": "mxfp4"}})
    tensors = open_checkpoint(str(folder)).tensors
    expected = convert_moe_packed_tensors(*map(torch.tensor, (blocks, scales))).float().numpy()
    assert set(tensors) == {name, f"{name}_bias"}
    assert np.array_equal(tensors[name].read(), expected)
    gates = views.permuted_rows(views.transposed(views.item(tensors[name], 2)), range(0, 10, 2))
    assert np.array_equal(gates.coded.read().dequantize(), expected[2, :, ::2].T)


@pytest.mark.parametrize("value", [0, 2])
def test_a_bias_is_kept(folder, value):
    """A Qwen model under Llama's config has an output bias of zeros, which must be there."""
    tensors = open_sample(folder, "gptq-4", {"bias": lambda zeros: zeros + value})
    assert tensors["layer.bias"].read().tolist() == [value] * 32


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "'hqq'.*needs 'gptq' or 'awq'.*Use the original model"),
        ("awq", {"version": "gemv"}, "'version' in its quantization_config is 'gemv'"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("w4a16", {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        (
            "nvfp4",
            {"config_groups": {"all": {"weights": FP4 | {"group_size": 8}}}},
            "needs 16 or 32",
        ),
        (
            "nvfp4",
            {"config_groups": {"all": {"weights": FP4 | {"actorder": "group"}}}},
            "actorder' in its quantization_config is 'group'",
        ),
        ("nvfp4", {"edit": {"weight_g_idx": lambda _: np.arange(96) % 6}}, "reordered columns"),
        ("nvfp4", {"edit": {"weight_global_scale": lambda _: None}}, "no weight_global_scale or"),
        ("nvfp4", {"edit": {"weight_global_scale": np.zeros_like}}, "invalid scale"),
        ("mxfp4", {"edit": {"weight_scale": lambda scales: scales | 0xFF}}, "invalid scale"),
        (
            "mxfp4",
            {"edit": {"weight_scale": lambda scales: scales[1:]}},
            "cannot have weight_scale",
        ),
        ("fp8", {"edit": {"weight": lambda codes: np.full_like(codes, -np.nan)}}, "NaN"),
        ("nvfp4-modelopt", {"quant_algo": "NVFP4_AWQ"}, "'nvfp4_awq'"),
        ("nvfp4-modelopt", {"group_size": 32}, "'group_size'.*needs 16"),
        ("nvfp4-modelopt", {"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "'w4a8_awq'"),
        ("nvfp4-modelopt", {"edit": {"pre_quant_scale": lambda _: np.ones(96)}}, "pre_quant_scale"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("awq", {"group_size": 64}, "layer has 3 scales for 96 weights"),
        ("awq", {"edit": {"qzeros": lambda _: None}}, "layer has no qzeros"),
        ("awq", {"edit": {"qweight": lambda words: words[:, :3]}}, "layer cannot have qweight"),
        ("gptq-4", {"edit": {"g_idx": lambda groups: groups + 1}}, "outside its 3 groups"),
        ("w4a16", {"edit": {"weight_scale": lambda scales: scales * np.nan}}, "invalid scale"),
        ("w4a16", {"edit": {"weight_scale": lambda scales: scales + 3e38}}, "invalid scale"),
    ],
)
def test_what_would_be_misread_is_refused(folder, name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        open_sample(folder, name, **changes)["layer.weight"].read()


@pytest.mark.parametrize(
    ("inputs", "rounds_inputs"),
    [
        ({"type": "float", "num_bits": 8}, True),
        ({"type": "int", "num_bits": 8}, False),
        (None, False),
    ],
)
def test_fp8_is_weight_only_unless_the_checkpoint_rounds_its_inputs(folder, inputs, rounds_inputs):
    group = {"weights": {"type": "float", "num_bits": 8}, "input_activations": inputs}
    weight = open_sample(folder, "fp8", config_groups={"group_0": group})["layer.weight"]
    for tensor in (weight, views.columns(weight, range(32))):
        assert tensor.coded.format.rounds_inputs == rounds_inputs


def test_transformers_fp8_rounds_its_inputs(folder):
    weight = open_sample(folder, "fp8-transformers")["layer.weight"]
    assert all(each.coded.format.rounds_inputs for each in (weight, views.transposed(weight)))
