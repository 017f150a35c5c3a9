import sys
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.support.small_models import assert_same_weights, write_folder, write_json
from tokenmill import LLM, SamplingParams
from tokenmill.checkpoints import open_adapter, open_checkpoint, views
from tokenmill.errors import CheckpointError

PICKLE = "pytorch_model.bin"


def write_pickles(folder, shards=1, **options):
    """Returns the tensors. The matrices are views of other layouts, as training can leave them."""
    tensors = write_folder(folder)
    (folder / "model.safetensors").unlink()
    state = {name: torch.tensor(t.astype(np.float32)).bfloat16() for name, t in tensors.items()}
    state["lm_head.weight"] = state["lm_head.weight"].T.contiguous().T
    state["model.norm.weight"] = torch.nn.Parameter(state["model.norm.weight"].repeat(2)[32:])
    files = [f"pytorch_model-{index}.bin" for index in range(shards)] if shards > 1 else [PICKLE]
    places = {name: files[index % shards] for index, name in enumerate(state)}
    for file in files:
        torch.save({n: t for n, t in state.items() if places[n] == file}, folder / file, **options)
    if shards > 1:
        write_json(folder / f"{PICKLE}.index.json", {"weight_map": places})
    return tensors


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}])
def test_a_pickle_holds_the_same_weights(tmp_path, options):
    tensors = write_pickles(tmp_path, **options)
    checkpoint = open_checkpoint(str(tmp_path))
    assert_same_weights(checkpoint, tensors)
    rows = views.rows(checkpoint.tensors["lm_head.weight"], range(7, 9))
    assert rows.format == "bfloat16"
    assert np.array_equal(rows.read(), tensors["lm_head.weight"][7:9])


@pytest.mark.parametrize("shards", [1, 2])
def test_asking_for_safetensors_refuses_a_pickle(tmp_path, shards):
    write_pickles(tmp_path, shards)
    with pytest.raises(CheckpointError, match=r"load_format is 'safetensors', but .* pickle"):
        LLM(tmp_path, load_format="safetensors")
    tensors = write_folder(tmp_path)
    assert_same_weights(open_checkpoint(str(tmp_path), load_format="safetensors"), tensors)


def test_a_pickle_replies_as_its_safetensors_do(folder, tmp_path):
    write_pickles(tmp_path / "pickled")
    replies = []
    for model in (folder, tmp_path / "pickled"):
        with LLM(model, num_threads=1, kv_cache_memory_bytes=2**20) as llm:
            params = SamplingParams(temperature=0, max_tokens=3, logprobs=2)
            replies.append(llm.generate("Hello", params, use_tqdm=False)[0].outputs)
    assert replies[0] == replies[1]


def test_an_archive_that_was_compressed_is_not_mapped(tmp_path):
    tensors = write_pickles(tmp_path)
    with zipfile.ZipFile(tmp_path / PICKLE) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(tmp_path / PICKLE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    assert_same_weights(open_checkpoint(str(tmp_path)), tensors)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": torch.ones(2), "ratio": Fraction(1, 3)}, "is damaged, or holds more than"),
        ({"state_dict": {"weight": torch.ones(2)}}, "is not a state dict"),
        ({"weight": torch.ones(2, dtype=torch.complex64)}, "stores weight in a form"),
        (b"", "is truncated"),
        (b"PK\x03\x04", "is truncated"),
        (b"<!DOCTYPE html>", "is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_but_tensors_is_refused(folder, content, message):
    (folder / "model.safetensors").unlink()
    path = folder / PICKLE
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(CheckpointError, match=f"{PICKLE} {message}"):
        open_checkpoint(str(folder))


@pytest.mark.parametrize("shards", [1, 2])
def test_without_pytorch_the_extra_is_named_before_the_download(hub, monkeypatch, shards):
    write_pickles(hub.root / "main", shards)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match=r"pickle \(pytorch_model.*tokenmill\[torch\]"):
        open_checkpoint("owner/model")
    assert not any(name.endswith(".bin") for name in hub.downloads)


def test_an_old_pytorch_is_not_trusted(tmp_path, monkeypatch):
    write_pickles(tmp_path)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(CheckpointError, match=r"needs PyTorch 2\.11"):
        open_checkpoint(str(tmp_path))


def test_a_single_number_may_be_a_view_with_any_stride(tmp_path):
    write_json(tmp_path / "adapter_config.json", {})
    torch.save({"one": torch.arange(9.0).view(3, 3)[1:2, 2]}, tmp_path / "adapter_model.bin")
    assert open_adapter(str(tmp_path)).tensors["one"].read().tolist() == [5]


def test_a_pickled_adapter_outlives_its_file(tmp_path):
    write_json(tmp_path / "adapter_config.json", {})
    torch.save({"large": torch.ones(512, 512)}, tmp_path / "adapter_model.bin")
    tensor = open_adapter(str(tmp_path)).tensors["large"]
    (tmp_path / "adapter_model.bin").write_bytes(b"")
    assert tensor.read().sum() == 512 * 512
