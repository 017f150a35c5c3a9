"""Weights reach the device through pinned buffers, in runs of rows."""

import json
import shutil
import tracemalloc
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.coded import ggml_blocks
from tests.support.cuda import write_model
from tests.support.live import open_llm
from tests.support.models import TINY_LLAMA, llama_tensors
from tests.support.ops import error, normal, stored
from tokenmill.backends.torch.cuda import uploads
from tokenmill.backends.torch.cuda.backend import CudaBackend
from tokenmill.backends.torch.cuda.platform import CUDA
from tokenmill.backends.torch.weights import loading
from tokenmill.backends.torch.weights.matrix import quantize
from tokenmill.checkpoints import QuantizedMatrix, open_checkpoint, safetensors, views, weight_files
from tokenmill.checkpoints.checkpoint import Reader, StoredTensor
from tokenmill.checkpoints.gguf.blocks import block_type
from tokenmill.checkpoints.gguf.header import Entry
from tokenmill.checkpoints.gguf.tensors import stored_tensor
from tokenmill.checkpoints.safetensors import read_entries
from tokenmill.errors import CheckpointError

SAMPLES = sorted((Path(__file__).parents[2] / "checkpoints/packed").glob("*.safetensors"))
GGML_TYPES = {"Q2_K": 10, "Q4_K": 12, "NVFP4": 40}
VIEWS = {
    "whole": lambda t: t,
    "rows": lambda t: views.rows(t, range(3, t.shape[0] - 2)),
    "columns": lambda t: views.columns(t, range(t.shape[1] // 64 * 32, t.shape[1])),
    "permuted rows": lambda t: views.permuted_rows(t, [row ^ 1 for row in range(t.shape[0])]),
    "permuted columns": lambda t: views.permuted_columns(t, [1, 0]),
}


@pytest.fixture
def small(monkeypatch):
    """Every matrix takes several runs, and every run of floats several buffers."""
    monkeypatch.setattr(loading, "RUN_WEIGHTS", 700)
    monkeypatch.setattr(uploads, "BUFFER_BYTES", 1024)


def loader(quantization=None, dtype=torch.float32):
    gpu = CUDA.open(0)
    return loading.Weights(dtype, gpu.place, quantization, uploads.PinnedUploader(gpu))


def dense(matrix):
    CUDA.open(0).mark()()  # The fake now checks that no buffer changed before its copy was awaited.
    return matrix.dense(torch.float32).cpu().numpy()


def in_safetensors(folder, array):
    save_file({"weight": array}, folder / "weight.safetensors")
    return read_entries(folder / "weight.safetensors")["weight"].stored()


def in_sample(folder, path):
    with safe_open(path, "numpy") as file:
        quantization = json.loads(file.metadata()["quantization_config"])
    write_model(folder)
    config = TINY_LLAMA | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copyfile(path, folder / "model.safetensors")
    return open_checkpoint(str(folder)).tensors["layer.weight"]


def in_gguf(folder, name, *shape):
    ggml_blocks(name, *shape).tofile(folder / name)
    return stored_tensor(
        "weight", Entry(folder / name, "w", block_type(GGML_TYPES[name]), shape, 0)
    )


def assert_loads(tensor):
    for name, view in VIEWS.items():
        part = view(tensor)
        expected, held = part.read_float32(), loader()
        (joined,), stack = held.side_by_side([part, part]), held.stack([part, part])
        assert error(dense(joined), np.tile(expected, (2, 1))) < 1e-6, name
        assert error(dense(stack.select(1)), expected) < 1e-6, name
        if part.coded or not isinstance(part.format, str):
            assert joined.values.nbytes <= 2 * expected.size, name
    transposed = loader().token_table(views.transposed(tensor))
    assert error(dense(transposed), tensor.read_float32().T) < 1e-6


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_quantized_checkpoints_and_their_shards(tmp_path, path):
    assert_loads(in_sample(tmp_path, path))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    "path", [p for p in SAMPLES if not p.stem.startswith(("gptq", "awq"))], ids=lambda p: p.stem
)
def test_a_run_maps_only_its_own_codes(tmp_path, monkeypatch, path):
    """GPTQ and AWQ store a matrix transposed, so there a run is spread over all of it."""
    tensor, sizes = in_sample(tmp_path, path), []

    def read_range(file, offset, size, *rest):
        sizes.append(size)
        return weight_files.read_range(file, offset, size, *rest)

    monkeypatch.setattr(safetensors, "read_range", read_range)
    loader().token_table(tensor)
    entries = read_entries(path)
    assert max(sizes) < (entries.get("layer.weight") or entries["layer.weight_packed"]).nbytes


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("name", GGML_TYPES)
def test_gguf_blocks_and_their_shards(tmp_path, name):
    assert_loads(in_gguf(tmp_path, name, 12, 512))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_floats_and_their_shards(tmp_path, dtype):
    array = normal(40, 128).astype(dtype)
    tensor = in_safetensors(tmp_path, array)
    assert_loads(tensor)
    assert np.array_equal(dense(loader().token_table(views.transposed(tensor))), array.T)
    assert np.array_equal(views.transposed(tensor).narrow(range(3, 9)).read(), array.T[3:9])
    stack = loader().floats(views.in_memory("stack", array.reshape(4, 10, 128)))
    assert np.array_equal(stack.cpu(), array.reshape(4, 10, 128).astype(np.float32))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_in_runs_gives_the_bits_of_rounding_at_once(bits):
    array = normal(40, 128)
    whole = quantize(torch.tensor(array, device=CUDA.open(0).place), bits)
    assert np.array_equal(
        dense(loader(f"int{bits}").stack([stored(array)]).select(0)), dense(whole)
    )
    array[-1, -1] = np.nan
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        loader(f"int{bits}").stack([stored(array)])


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("view", [*VIEWS, "transposed"])
def test_a_tensor_that_cannot_be_read_in_part_is_read_once(view):
    codes = np.random.default_rng(0).integers(16, size=(40, 128), dtype=np.uint8)
    data, reads = QuantizedMatrix(4, codes, normal(40, 4), normal(40, 4)), []
    reader = Reader(lambda: reads.append(1) or data, lambda: data.format)
    tensor = VIEWS.get(view, views.transposed)(StoredTensor("weight", data.codes.shape, 0, reader))
    matrix = loader().token_table(tensor)
    assert len(reads) == 1
    assert error(dense(matrix), tensor.read_float32()) < 1e-6


def test_an_update_fits_scales_that_happened_to_be_powers_of_two():
    """In a matrix of one row, such as a classifier's, that is so once in about a hundred."""
    array, held = normal(1, 128), loader("fp8")
    tensor = stored(array * np.float32(448 / 1024 / np.abs(array).max()))
    (matrix,) = held.side_by_side([tensor])
    assert matrix.scales.item() == 1 / 1024
    held.table.update({tensor.name: stored(array)})
    assert np.array_equal(dense(matrix), dense(loader("fp8").side_by_side([stored(array)])[0]))


@pytest.mark.usefixtures("small")
def test_runs_may_differ_in_their_need_of_offsets_and_of_wide_scales():
    codes = np.random.default_rng(0).integers(16, size=(2, 512), dtype=np.uint8)
    scales = np.float32([[0.5], [0.1]])
    parts = [
        QuantizedMatrix(4, codes[:1], scales[:1]),
        QuantizedMatrix(4, codes[1:], scales[1:], -scales[1:]),
    ]
    reader = Reader(lambda: pytest.fail("it was read whole"), lambda: parts[1].format)
    tensor = StoredTensor("weight", codes.shape, 0, reader, lambda rows: stored(parts[rows.start]))
    expected = np.concatenate([part.dequantize() for part in parts])
    assert error(dense(loader().token_table(tensor)), expected) < 1e-6


def test_threads_share_the_filling_of_a_buffer(monkeypatch):
    monkeypatch.setattr(uploads, "BUFFER_BYTES", 1 << 12)
    monkeypatch.setattr(uploads, "_BYTES_PER_THREAD", 500)
    array = normal(10_007)
    assert np.array_equal(loader().uploader.upload(array).cpu(), array)


@pytest.mark.no_gpu
@pytest.mark.usefixtures("small")
def test_the_host_reads_on_while_copies_are_in_flight(gpu):
    array, in_flight = normal(40, 64), []

    def narrow(rows):
        def read():
            in_flight.append(len(gpu.copies) - gpu.num_finished)
            return array[rows.start : rows.stop]

        return StoredTensor("run", (len(rows), 64), 0, Reader(read, lambda: "float32"))

    tensor = StoredTensor("weight", array.shape, 0, Reader(None, lambda: "float32"), narrow)
    assert np.array_equal(dense(loader().token_table(tensor)), array)
    assert in_flight == [0, 3, 3, 3]
    assert len(gpu._pinned) == uploads.NUM_BUFFERS


@pytest.mark.no_gpu
@pytest.mark.usefixtures("small")
def test_the_fake_notices_a_buffer_that_is_refilled_too_early(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "mark", lambda: lambda: None)
        matrix = loader().token_table(stored(normal(40, 64)))
    with pytest.raises(AssertionError, match="changed while it was being copied"):
        dense(matrix)


class DeviceBytes(TorchDispatchMode):
    """The most that tensors made within it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("kind", "view"),
    [(None, "whole"), ("fp8", "permuted columns"), ("int4", "permuted rows"), ("Q2_K", "columns")],
)
def test_no_side_holds_a_second_copy(tmp_path, gpu, monkeypatch, kind, view):
    """On the host that is NumPy's memory and the mapped pages; on the device, PyTorch's."""
    run, shape, mapped, mmap = 1 << 16, (2048, 1024), [], weight_files.mmap.mmap
    is_gguf = kind in GGML_TYPES
    array = np.ones(shape, np.float16)
    tensor = VIEWS[view](
        in_gguf(tmp_path, kind, *shape) if is_gguf else in_safetensors(tmp_path, array)
    )
    monkeypatch.setattr(loading, "RUN_WEIGHTS", run)
    monkeypatch.setattr(weight_files, "_SMALLEST_MAPPING", 1)
    monkeypatch.setattr(
        weight_files.mmap, "mmap", lambda f, n, *a, **k: mapped.append(n) or mmap(f, n, *a, **k)
    )
    monkeypatch.setattr(gpu, "copy", torch.Tensor.copy_)  # It would keep a snapshot of each.
    held = loader(None if is_gguf else kind, torch.bfloat16)
    with DeviceBytes() as device:
        matrix = held.stack([tensor, tensor])
    tracemalloc.start()
    try:
        held.table.update({tensor.name: tensor})
        host = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size = sum(field.nbytes for field in matrix if field is not None)
    assert size <= device.peak < size + 24 * run
    assert host + max(mapped) < 12 * run < array.nbytes / 4


@pytest.mark.no_gpu
@pytest.mark.usefixtures("no_warm_up")
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_every_weight_passes_through_pinned_memory(tmp_path, gpu, monkeypatch, quantization):
    """While copies from pinned memory deliver zeros, no weight arrives, by any of three ways."""
    backends, start, copy = [], CudaBackend.start, gpu.copy
    monkeypatch.setattr(CudaBackend, "start", lambda b, *a: backends.append(b) or start(b, *a))
    tensors = llama_tensors(TINY_LLAMA | {"vocab_size": 320, "intermediate_size": 96})

    def losing(target, source):
        copy(target, source)
        target.zero_()

    def arrived():
        """Zeros are rounded to a code of their own, but with a scale of zero."""
        table = backends[0].weights
        return {
            bool(m.any())
            for w in table
            if w.role != "exact"
            for m in w.memory
            if m.is_floating_point()
        }

    monkeypatch.setattr(gpu, "copy", losing)
    options = {"enable_sleep_mode": True, "enforce_eager": True, "quantization": quantization}
    with open_llm(write_model(tmp_path), device="cuda", **options) as llm:
        exact = [m for w in backends[0].weights if w.role == "exact" for m in w.memory]
        assert exact
        assert not any(memory.any() for memory in exact)
        assert arrived() == {False}
        llm.update_weights(tensors)
        assert arrived() == {False}
        gpu.copy = copy
        llm.update_weights(tensors)
        assert arrived() == {True}
        llm.sleep(1)
        gpu.copy = losing
        llm.wake_up()
        assert arrived() == {False}
    gpu.mark()()
