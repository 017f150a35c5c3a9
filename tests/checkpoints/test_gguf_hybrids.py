"""The GGUF files of families with recurrent layers, against the networks that they came from."""

import functools

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.families import network_logprobs, our_logprobs, random_network, save
from tests.support.hybrid_gguf import CASES, convert
from tests.support.small_models import write_gguf
from tokenmill.backends.ops import Projection
from tokenmill.checkpoints import QuantizedMatrix, StoredTensor, views
from tokenmill.config.sections import Shard
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import describe_model, open_supported
from tokenmill.models.weights import find_all

Q4_1 = gguf.GGMLQuantizationType.Q4_1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a case to its network, its folder and its tensors."""

    @functools.cache
    def written(case):
        network, folder = random_network(CASES[case][0]), tmp_path_factory.mktemp(case)
        save(network, folder)
        tensors = load_file(folder / "model.safetensors")
        return network, folder, {k.replace("language_model.", ""): t for k, t in tensors.items()}

    return written


def converted(case, tensors):
    return convert(tensors, *CASES[case][:2])


def write(path, case, tensors, metadata=None):
    config, architecture, keys = CASES[case]
    keys = {f"{{}}.{key}": value for key, value in keys.items()} | (metadata or {})
    return write_gguf(path, tensors, keys, config, architecture)


def weights(path, shard):
    return list(describe_model(open_supported(path)).tensors(shard))


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_keeps_its_logprobs(saved, tmp_path, case, backend):
    network, _, tensors = saved(case)
    path = write(tmp_path / "m.gguf", case, converted(case, tensors))
    difference = our_logprobs(path, backend=backend) - network_logprobs(network)
    assert abs(difference).mean() <= (0.01 if backend == "cpu" else 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_adapters_find_the_modules_and_rows_of_transformers(saved, tmp_path, case):
    _, folder, tensors = saved(case)
    path = write(tmp_path / "m.gguf", case, converted(case, tensors))
    ours, theirs = (describe_model(open_supported(str(model))).stack for model in (path, folder))
    pairs = zip(find_all(Projection, ours), find_all(Projection, theirs), strict=True)
    for own, expected in pairs:
        assert own.origin == expected.origin
        assert np.array_equal(own.weight.read_float32(), expected.weight.read_float32())


@pytest.mark.parametrize("case", CASES)
def test_quantized_tensors_keep_their_codes(saved, tmp_path, case):
    floats = converted(case, saved(case)[2])
    kept = ("conv1d", "norm", "ssm_a", "ssm_d")
    names = [
        n for n, t in floats.items() if t.ndim > 1 and not n.removesuffix(".weight").endswith(kept)
    ]
    packed = {name: (gguf.quantize(floats[name], Q4_1), Q4_1) for name in names}
    path = write(tmp_path / "packed.gguf", case, floats | packed)
    decoded = {name: gguf.dequantize(*packed[name]) for name in names}
    twin = write(tmp_path / "twin.gguf", case, floats | decoded)
    for shard in (Shard(), Shard(rank=1, num_ranks=2)):
        for tensor, floating in zip(weights(path, shard), weights(twin, shard), strict=True):
            is_matrix = len(tensor.shape) == 2 and "conv1d" not in tensor.name
            if is_matrix and "shared_expert_gate" not in tensor.name:
                assert tensor.read().format == tensor.format, tensor.name
            np.testing.assert_allclose(tensor.read_float32(), floating.read_float32(), atol=1e-6)


@pytest.mark.parametrize(("run", "group"), [(64, 32), (48, 16), (8, None)])
def test_columns_move_with_their_scales(run, group):
    rng, order = np.random.default_rng(0), [2, 0, 3, 1]
    scales, offsets = rng.normal(size=(2, 3, 4 * run // 32)).astype(np.float32)
    matrix = QuantizedMatrix(
        4, rng.integers(16, size=(3, 4 * run), dtype=np.uint8), scales, offsets
    )
    moved = views.permuted_columns(StoredTensor("m", (3, 4 * run), 0, lambda: matrix), order)
    runs = np.split(matrix.dequantize(), 4, axis=1)
    assert np.array_equal(moved.read_float32(), np.hstack([runs[index] for index in order]))
    assert getattr(moved.read(), "group_size", None) == group
    assert getattr(moved.format, "group_size", None) == group


def test_tensors_that_the_converter_fused_are_taken_apart(saved, tmp_path):
    case = "qwen3.5-moe"
    apart = converted(case, saved(case)[2])
    fused = dict(apart)
    for name, *parts in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ):
        halves = [fused.pop(f"blk.0.{part}.weight") for part in parts]
        fused[f"blk.0.{name}.weight"] = np.concatenate(halves, axis=-2)
    ours = open_supported(write(tmp_path / "fused.gguf", case, fused)).tensors
    expected = open_supported(write(tmp_path / "apart.gguf", case, apart)).tensors
    assert ours.keys() == expected.keys()
    assert all(np.array_equal(ours[name].read(), expected[name].read()) for name in ours)


def test_an_override_for_a_longer_context_keeps_the_partial_rotary(saved, tmp_path):
    _, folder, tensors = saved("qwen3.5")
    path = write(tmp_path / "m.gguf", "qwen3.5", converted("qwen3.5", tensors))
    yarn = {"hf_overrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}}
    ours = our_logprobs(path, **yarn)
    assert abs(ours - our_logprobs(str(folder), **yarn)).mean() < 0.002
    assert abs(ours - our_logprobs(path)).mean() > 0.01


def test_a_draft_head_gets_its_published_names_and_is_no_layer(saved, tmp_path):
    case, rng = "qwen3.5-moe", np.random.default_rng(0)
    tensors = saved(case)[2]
    head = {k.replace("model.layers.1", "mtp.layers.0"): t / 2 for k, t in tensors.items()}
    head = {name: tensor for name, tensor in head.items() if name.startswith("mtp.")}
    for module in ("fc", "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        head[f"mtp.{module}.weight"] = rng.normal(size=(128, 256) if module == "fc" else 128)
    metadata = {"{}.block_count": 3, "{}.nextn_predict_layers": 1}
    path = write(tmp_path / "m.gguf", case, converted(case, tensors | head), metadata)
    checkpoint = open_supported(path)
    assert checkpoint.config["mtp_num_hidden_layers"] == 1
    assert checkpoint.tensors.keys() == (tensors | head).keys()
    for name, tensor in head.items():
        np.testing.assert_allclose(checkpoint.tensors[name].read_float32(), tensor, atol=1e-6)
    assert len(describe_model(checkpoint).stack.blocks) == 2


@pytest.mark.parametrize(
    ("case", "changes", "metadata", "complaint"),
    [
        ("qwen3.5", {"blk.0.attn_gate.weight": np.ones((8, 128))}, {}, "attn_gate.* wrong shape"),
        ("qwen3.5", {"blk.0.ssm_out.weight": np.ones((128, 100))}, {}, "ssm_out.* wrong shape"),
        ("qwen3.5", {"blk.0.ssm_a": np.ones(6)}, {}, "ssm_a .* positive"),
        ("qwen3.5", {}, {"{}.ssm.group_count": 4}, "'qwen35.ssm.group_count' in its metadata is 4"),
        ("qwen3.5", {}, {"{}.nextn_predict_layers": 2}, "fewer than the 2 blocks"),
        ("qwen3.5", {}, {"prism.hadamard.version": 1}, "Hadamard"),
        ("nemotron-h", {}, {"{}.feed_forward_length": [0, 192]}, "a list of 3 integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(
    saved, tmp_path, case, changes, metadata, complaint
):
    tensors = converted(case, saved(case)[2]) | {k: np.float32(t) for k, t in changes.items()}
    with pytest.raises(CheckpointError, match=complaint):
        our_logprobs(write(tmp_path / "m.gguf", case, tensors, metadata))
