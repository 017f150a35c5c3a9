"""`StoredTensor.format` against what `read` returns, for every reader and every view."""

from contextlib import contextmanager
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints.test_gguf import CONVERTED, random_blocks
from tests.checkpoints.test_quantized import SAMPLES, open_sample
from tests.support.small_models import CONFIG, write_gguf, write_json
from tokenmill.checkpoints import (
    QuantizedFormat,
    QuantizedMatrix,
    StoredTensor,
    dummy,
    open_checkpoint,
    safetensors,
    views,
)
from tokenmill.checkpoints.gguf import tensors as gguf_tensors
from tokenmill.checkpoints.gguf.blocks import block_type
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import open_supported

Type = gguf.GGMLQuantizationType
DESCRIBING_PARTS = ("g_idx", "qzeros", "zero_point")


@contextmanager
def no_weights_read():
    read = safetensors.Entry.read

    def refuse(*args, **kwargs):
        pytest.fail("A weight was read")

    def guarded(entry):
        return read(entry) if entry.name.endswith(DESCRIBING_PARTS) else refuse()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors.Entry, "read", guarded)
        patch.setattr(gguf_tensors, "read_range", refuse)
        patch.setattr(dummy, "_noise", refuse)
        yield


def shuffled(count):
    return np.random.default_rng(0).permutation(count).tolist()


def views_of(tensor):
    yield from (views.rows(tensor, range(1, 5)), views.plus_one(tensor))
    yield views.reshaped(tensor, 1, *tensor.shape)
    if len(tensor.shape) == 3:
        yield views.item(tensor, 1)
        yield views.rows(tensor, range(tensor.shape[1] - 1, tensor.shape[1] + 1))
    else:
        yield views.permuted_rows(tensor, shuffled(tensor.shape[0]))
    if len(tensor.shape) == 2:
        yield views.transposed(tensor)
        for start, stop in ((0, 32), (16, 64), (5, 21), (5, 40)):
            if stop <= tensor.shape[1]:
                yield views.columns(tensor, range(start, stop))


def assert_formats_are_foretold(tensor):
    """Of the tensor, its views and their views."""
    with no_weights_read():
        first = list(views_of(tensor))
        second = [inner for view in first if view.shape[0] >= 5 for inner in views_of(view)]
        foretold = [(view, view.format) for view in (tensor, *first, *second)]
    for view, format in foretold:
        data = view.read()
        if isinstance(data, QuantizedMatrix):
            size = data.codes.shape[1] // data.scales.shape[1]
            found = QuantizedFormat(data.bits, size, data.offsets is not None, data.column_order)
            assert (format, view.shape) == (found, data.codes.shape), view.name
        else:
            assert (format, view.shape) == (data.dtype.name, data.shape), view.name


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(8,), (8, 64), (2, 8, 64)])
def test_safetensors(folder, dtype, shape):
    save_file({"weight": np.ones(shape, dtype)}, folder / "model.safetensors")
    assert_formats_are_foretold(open_checkpoint(str(folder)).tensors["weight"])


def test_integers_without_a_quantization_config_have_no_format(folder):
    save_file({"weight": np.ones(4, np.int8)}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="no quantization_config"):
        _ = open_checkpoint(str(folder)).tensors["weight"].format


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(8,), (8, 64), (2, 8, 64)])
def test_dummy(dtype, shape):
    assert_formats_are_foretold(dummy.inventor("model", {"dtype": dtype})("a.weight", shape))


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_quantized_safetensors(folder, name):
    assert_formats_are_foretold(open_sample(folder, name)["layer.weight"])


def test_offsets_belong_to_the_rows_that_need_them(folder):
    def move_last_zero_points(words):
        words[:, -1] = 0
        return words

    weight = open_sample(folder, "gptq-4", {"qzeros": move_last_zero_points})["layer.weight"]
    assert weight.format.has_offsets
    assert not views.rows(weight, range(1, 5)).format.has_offsets
    assert_formats_are_foretold(weight)


def test_quantized_experts_in_one_tensor(folder):
    write_json(folder / "config.json", CONFIG | {"quantization_config": {"quant_method": "fp8"}})
    name = "mlp.experts.down_proj"
    parts = {name: np.ones((2, 8, 64), np.int8), f"{name}_scale": np.ones((2, 8, 1), np.float32)}
    save_file(parts, folder / "model.safetensors")
    stack = open_checkpoint(str(folder)).tensors[name]
    assert (stack.format, views.item(stack, 1).format) == ("float32", QuantizedFormat(8, 64))
    assert_formats_are_foretold(stack)


@pytest.mark.parametrize("kind", [kind for kind in Type if block_type(kind)], ids=lambda k: k.name)
def test_gguf(tmp_path, kind):
    blocks = random_blocks(kind, 8, 256)
    own = {
        "output.weight": (blocks, kind),
        "output_norm.weight": (blocks[0], kind),
        "blk.0.attn_q.weight": (blocks, kind),
    }
    tensors = open_supported(write_gguf(tmp_path / "m.gguf", CONVERTED | own)).tensors
    for name in ("lm_head", "model.norm", "model.layers.0.self_attn.q_proj"):
        with np.errstate(all="ignore"):
            assert_formats_are_foretold(tensors[f"{name}.weight"])


def test_gguf_norms_that_are_stored_plus_one(tmp_path):
    tensors = CONVERTED | {"output_norm.weight": np.ones(32, np.float16)}
    path = write_gguf(tmp_path / "m.gguf", tensors, architecture="gemma2")
    assert_formats_are_foretold(open_supported(path).tensors["model.norm.weight"])


def test_a_tensor_with_its_own_read_function_is_read_once(folder):
    weight, reads = open_sample(folder, "gptq-4")["layer.weight"], []

    def read():
        reads.append(1)
        return weight.read_float32().astype(np.float16)

    assert weight.format == QuantizedFormat(4, 32)
    for own in (replace(weight, read=read), StoredTensor("own", weight.shape, 0, read)):
        reads.clear()
        view = views.transposed(own)
        assert not reads
        assert (own.format, view.format, len(reads)) == ("float16", "float16", 1)
    assert StoredTensor("own", weight.shape, 0, lambda: weight.read()).format == weight.format


def test_the_rows_of_a_tensor_come_from_its_new_read_function(folder):
    weight = open_sample(folder, "gptq-4")["layer.weight"]
    doubled, span = 2 * weight.read_float32(), range(2, 5)
    own = replace(weight, read=lambda: doubled)
    for tensor in (own, replace(own, name="renamed")):
        assert np.array_equal(views.rows(tensor, span).read(), doubled[2:5])
    assert replace(weight, name="renamed").narrow(span) is not None
    assert replace(weight, read=own.read, narrow=lambda rows: own).narrow(span) is own


def test_formats_compare_their_column_orders():
    orders = [np.array(order, np.int32) for order in ([0, 1], [0, 1], [1, 0])]
    first, same, other = (QuantizedFormat(4, 16, False, order) for order in orders)
    assert first == same != other
    assert len({first, same, other, QuantizedFormat(4, 16), "float32"}) == 4


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_permuted_rows_keep_their_values_and_their_format(folder, name):
    tensors = open_sample(folder, name)
    weight, expected = tensors["layer.weight"], tensors["expected"].read()
    order = shuffled(len(expected))
    permuted = views.permuted_rows(weight, order)
    assert (permuted.format, permuted.nbytes) == (weight.format, weight.nbytes)
    assert np.array_equal(permuted.read_float32(), expected[order])
    assert np.array_equal(views.rows(permuted, range(3, 6)).read_float32(), expected[order[3:6]])
    assert len({weight.name, permuted.name, views.permuted_rows(weight, order[::-1]).name}) == 3


def test_a_vector_is_permuted_and_reshaped():
    vector = StoredTensor("bias", (4,), 8, lambda: np.arange(4, dtype=np.float16))
    assert views.permuted_rows(vector, [2, 0, 3, 1]).read().tolist() == [2, 0, 3, 1]
    square = views.reshaped(vector, 2, 2)
    assert (square.read().tolist(), square.format) == ([[0, 1], [2, 3]], "float16")
    assert square.name != vector.name
    with pytest.raises(ValueError, match=r"bias from \(4,\) to \(3,\)"):
        views.reshaped(vector, 3)
