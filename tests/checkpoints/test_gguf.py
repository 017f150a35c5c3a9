import subprocess
import sys

import gguf
import numpy as np
import pytest

from tests.support.coded import OTHER_TYPES, OWN_GRIDS, ggml_blocks
from tests.support.models import llama_tensors
from tests.support.small_models import CONFIG, assert_same_weights, gguf_tensors, write_gguf
from tokenmill.checkpoints import QuantizedMatrix, open_checkpoint, views
from tokenmill.errors import CheckpointError

Type = gguf.GGMLQuantizationType
TENSORS = llama_tensors(CONFIG)
CONVERTED = gguf_tensors(TENSORS)


def random_blocks(kind, rows, columns):
    """Every bit pattern is a valid block, as long as its scales are finite."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // weights
    blocks = np.random.default_rng(0).integers(256, size=(2 * count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[finite][:count].reshape(rows, -1)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"])
def test_integer_types_stay_integers_exactly(tmp_path, name, caplog):
    kind, shape = Type[name], (700, 768)
    data = random_blocks(kind, *shape)
    path = write_gguf(tmp_path / "m.gguf", CONVERTED | {"output.weight": (data, kind)})
    stored = open_checkpoint(path).tensors["lm_head.weight"]
    matrix = stored.read()
    assert isinstance(matrix, QuantizedMatrix)
    assert (stored.shape, stored.nbytes) == (shape, data.nbytes)
    assert (matrix.bits, matrix.group_size) == (int(name[1]), 16 if name == "Q6_K" else 32)
    assert matrix.codes.max() == 2**matrix.bits - 1
    assert np.array_equal(matrix.dequantize(), gguf.dequantize(data, kind))
    assert not caplog.records


@pytest.mark.parametrize("name", [*OWN_GRIDS, *OTHER_TYPES])
def test_coded_types_keep_their_codes_exactly(tmp_path, name, caplog):
    kind = Type[name]
    data = random_blocks(kind, 400, 768)
    path = write_gguf(tmp_path / "m.gguf", CONVERTED | {"output.weight": (data, kind)})
    stored, expected = open_checkpoint(path).tensors["lm_head.weight"], gguf.dequantize(data, kind)
    assert stored.coded.format.name == name.lower()
    assert np.array_equal(stored.coded.read().dequantize(), expected)
    assert np.array_equal(views.rows(stored, range(7, 20)).read(), expected[7:20])
    part = views.columns(stored, range(256, 512))
    assert np.array_equal(part.coded.read().dequantize(), expected[:, 256:512])
    assert not caplog.records


@pytest.mark.parametrize(("name", "start"), [("MXFP4", 0), ("IQ4_XS", 0), ("Q2_K", 82)])
def test_a_coded_type_with_an_invalid_scale_is_refused(tmp_path, name, start):
    data = ggml_blocks(name, 4, 256)
    data[2, start : start + 2] = 0xFF
    path = write_gguf(tmp_path / "m.gguf", CONVERTED | {"output.weight": (data, Type[name])})
    with pytest.raises(CheckpointError, match=r"output\.weight has an invalid scale"):
        open_checkpoint(path).tensors["lm_head.weight"].coded.read()


def test_nvfp4_takes_the_scale_of_each_tensor_and_expert(tmp_path):
    data, scales = ggml_blocks("NVFP4", 2, 8, 64), np.array([0.3, 0.7], np.float32)
    tensors = {name: tensor for name, tensor in CONVERTED.items() if ".ffn_up." not in name} | {
        "output.weight": (data[1], Type.NVFP4),
        "output.scale": scales[1:],
        "output.input_scale": scales[:1],
        "blk.0.ffn_up_exps.weight": (data, Type.NVFP4),
        "blk.0.ffn_up_exps.scale": scales,
    }
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if "ffn_gate" not in name and "ffn_down" not in name
    }
    counts = {"{}.expert_count": 2, "{}.expert_used_count": 1}
    found = open_checkpoint(write_gguf(tmp_path / "m.gguf", tensors, counts)).tensors
    first, second = (tensor for name, tensor in found.items() if ".experts." in name)
    expected = gguf.dequantize(data, Type.NVFP4) * scales[:, None, None]
    for tensor, index in ((first, 0), (second, 1), (found["lm_head.weight"], 1)):
        np.testing.assert_allclose(tensor.read(), expected[index], rtol=2e-7)
    with pytest.raises(CheckpointError, match=r"output\.scale as F32 of shape \(2,\)"):
        open_checkpoint(write_gguf(tmp_path / "n.gguf", tensors | {"output.scale": scales}, counts))


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0])
def test_names_and_rotary_rows_are_restored(tmp_path, kind):
    tensors = {name: (gguf.quantize(tensor, kind), kind) for name, tensor in CONVERTED.items()}
    expected = {
        name: gguf.dequantize(gguf.quantize(tensor.astype(np.float32), kind), kind)
        for name, tensor in TENSORS.items()
    }
    path = write_gguf(tmp_path / "m.gguf", tensors, {"general.alignment": 256})
    assert_same_weights(open_checkpoint(path), expected)


def test_config_is_in_the_spelling_of_transformers(tmp_path):
    sampling = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", metadata=sampling))
    expected = CONFIG | {"rms_norm_eps": float(np.float32(1e-5))}
    rope = {"rope_type": "default", "rope_theta": expected.pop("rope_theta")}
    assert {key: checkpoint.config[key] for key in expected} == expected
    assert checkpoint.config["rope_parameters"] == rope
    assert checkpoint.generation_config == {"temperature": 0.7, "top_k": 20}


def test_llama3_factors_move_into_the_config(tmp_path):
    tensors = CONVERTED | {"rope_freqs.weight": np.array([1, 1, 2.5, 8], np.float32)}
    del tensors["output.weight"]
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", tensors))
    rope = {"rope_type": "factors", "factors": [1, 1, 2.5, 8], "rope_theta": 10000}
    assert checkpoint.config["rope_parameters"] == rope
    assert checkpoint.config["tie_word_embeddings"] is True
    assert set(checkpoint.tensors) == set(TENSORS) - {"lm_head.weight"}


def test_a_split_model_opens_from_any_part_or_its_folder(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for model in (*parts, tmp_path, f"{tmp_path}:m"):
        assert_same_weights(open_checkpoint(str(model)), TENSORS)
    renamed = parts[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(CheckpointError, match=r"renamed\.gguf: it is part 1 of 4"):
        open_checkpoint(str(renamed))
    with pytest.raises(CheckpointError, match=parts[0].name):
        open_checkpoint(str(parts[1]))


def test_a_file_needs_no_suffix(tmp_path):
    assert_same_weights(open_checkpoint(write_gguf(tmp_path / "sha256:0123")), TENSORS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba' is not one of llama"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"metadata": {"general.type": "adapter"}}, "not a model"),
        ({"metadata": {"{}.block_count": None}}, "llama.block_count"),
        ({"metadata": {"{}.block_count": 2**30}}, "1073741824 blocks"),
        (
            {"metadata": {"{}.attention.head_count": [4, 4]}},
            r"head_count' in its metadata is \[4, 4\]",
        ),
        ({"metadata": {"{}.attention.head_count": 3}}, "attn_q.weight in a wrong shape"),
        ({"metadata": {"{}.rope.scaling.type": "new", "{}.rope.scaling.factor": 2.0}}, "'new'"),
        ({"metadata": {"{}.rope.scaling.attn_factor": 1.2}}, "attn_factor"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer is 'rwkv'"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "pre-tokenizer 'new'"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "vocabulary is damaged"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 300}}, "EOS token 300"),
        ({"tensors": CONVERTED | {"blk.0.new.weight": np.ones(4, "f")}}, "blk.0.new.weight"),
        ({"tensors": CONVERTED | {"output.weight": np.ones((4, 4), "i")}}, "GGML type 26"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, options, message):
    with pytest.raises(CheckpointError, match=rf"m\.gguf.*{message}"):
        open_checkpoint(write_gguf(tmp_path / "m.gguf", **options))


def test_a_file_opens_before_anything_else_is_imported(tmp_path):
    script = (
        "import sys; from tokenmill.checkpoints import open_checkpoint; "
        "print(open_checkpoint(sys.argv[1]).config['model_type'])"
    )
    command = [sys.executable, "-c", script, write_gguf(tmp_path / "m.gguf")]
    assert subprocess.check_output(command, text=True, timeout=60) == "llama\n"


def test_an_infinite_scale_is_damage(tmp_path):
    data = random_blocks(Type.Q8_0, 4, 32)
    data[2, :2] = np.array([np.inf], np.float16).view(np.uint8)
    path = write_gguf(tmp_path / "m.gguf", CONVERTED | {"output.weight": (data, Type.Q8_0)})
    with pytest.raises(CheckpointError, match=r"m\.gguf is damaged: output\.weight"):
        open_checkpoint(path).tensors["lm_head.weight"].read()
