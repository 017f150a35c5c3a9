import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file

from tests.support.small_models import assert_same_weights, write_folder, write_json
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import CheckpointError


@pytest.mark.parametrize("shards", [1, 3])
def test_reads_what_safetensors_wrote(tmp_path, shards):
    tensors = write_folder(tmp_path, shards)
    checkpoint = open_checkpoint(str(tmp_path))
    assert_same_weights(checkpoint, tensors)
    assert {t.read().dtype for t in checkpoint.tensors.values()} == {np.dtype(ml_dtypes.bfloat16)}
    assert all(checkpoint.tensors[name].nbytes == t.nbytes for name, t in tensors.items())


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_arrays_are_aligned_wherever_they_start(folder, padding):
    rng = np.random.default_rng(0)
    tensors = {
        "mapped": rng.random((300, 301), np.float32),
        "half": rng.random(7).astype(np.float16),
        "double": rng.random(3),
        "scalar": np.array(2, np.float32),
        "empty": np.zeros((0, 4), np.float32),
    }
    data = save(tensors)
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" " * padding
    (folder / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + data[end:]
    )
    checkpoint = open_checkpoint(str(folder))
    assert_same_weights(checkpoint, tensors)
    assert all(t.read().flags.aligned for t in checkpoint.tensors.values())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs procfs")
def test_dropping_an_array_unmaps_it(folder):
    save_file({"large": np.ones((512, 512), np.float32)}, folder / "model.safetensors")
    checkpoint = open_checkpoint(str(folder))
    array = checkpoint.tensors["large"].read()
    assert str(folder) in Path("/proc/self/maps").read_text()
    del array
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_a_file_that_shrinks_after_opening(folder):
    save_file({"large": np.ones((512, 512), np.float32)}, folder / "model.safetensors")
    checkpoint = open_checkpoint(str(folder))
    os.truncate(folder / "model.safetensors", 5000)
    with pytest.raises(CheckpointError, match="cut short"):
        checkpoint.tensors["large"].read()


def test_integers_are_not_mistaken_for_weights(folder):
    save_file({"codes": np.ones((4, 4), np.int8)}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="codes as I8"):
        open_checkpoint(str(folder)).tensors["codes"].read()


def test_identity_follows_the_weights(folder, monkeypatch):
    before = open_checkpoint(str(folder)).identity
    monkeypatch.chdir(folder)
    assert open_checkpoint(".").identity == before
    os.utime("model.safetensors", ns=(1, 1))
    assert open_checkpoint(".").identity != before


def test_every_eos_id_counts(tmp_path):
    write_folder(tmp_path, eos_token_id=[7, 8], text_config={"eos_token_id": 9})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [8, 0], "top_k": 5})
    checkpoint = open_checkpoint(str(tmp_path))
    assert checkpoint.eos_token_ids == {0, 2, 7, 8, 9}
    assert checkpoint.generation_config["top_k"] == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_as_people_save_them(tmp_path, encoding):
    tensors = write_folder(tmp_path, shards=2, note="naïve 模型")
    template = "{{ 'é' }}\n{{ messages }}\n"
    (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8")
    clean = open_checkpoint(str(tmp_path))
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    saved = open_checkpoint(str(tmp_path))
    assert_same_weights(saved, tensors)
    assert saved.config == clean.config
    assert saved.text.chat_templates == {"default": template}
    assert saved.text.tokenizer.to_str() == clean.text.tokenizer.to_str()


SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def index(shard):
    return json.dumps({"weight_map": {"x": shard}}).encode()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"", "config.json is not valid JSON"),
        ("config.json", b'{"a": 1,\n}', "config.json is not valid JSON.*line"),
        ("config.json", b"[" * 100_000, "config.json is not valid JSON"),
        ("config.json", b"[]", "config.json must hold a JSON object"),
        ("config.json", b'{"a": "\xe9"}', "config.json is not Unicode"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "in generation_config.json"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", b"{}", "tokenizer.json is not a valid tokenizer"),
        ("tokenizer.json", POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "tokenizer_config.json must be"),
        (SHARD, None, f"lacks 1 of the 2 shards.*{SHARD}"),
        (SHARD, POINTER, f"{SHARD} is a Git LFS pointer.*git lfs pull"),
        (SHARD, b"", f"{SHARD} is not a safetensors file"),
        (SHARD, b"<!DOCTYPE html><title>404</title>", f"{SHARD} is not a safetensors file"),
        (INDEX, None, "neither model.safetensors nor"),
        (INDEX, b"{}", "no weight_map"),
        (INDEX, index(SHARD), f"{SHARD} lacks x"),
        (INDEX, index(f"../{SHARD}"), "puts x in '../"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(tmp_path, file, content, message):
    write_folder(tmp_path, shards=2)
    if content is None:
        (tmp_path / file).unlink()
    else:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(str(tmp_path))


def test_autogptq_names_its_file_after_its_settings(folder):
    names = set(open_checkpoint(str(folder)).tensors)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    assert set(open_checkpoint(str(folder)).tensors) == names


def test_a_near_miss_gets_a_pointer(folder):
    with pytest.raises(CheckpointError, match="its folder model has"):
        open_checkpoint(str(folder.parent))
    with pytest.raises(CheckpointError, match="Give its folder"):
        open_checkpoint(str(folder / "model.safetensors"))


@pytest.mark.parametrize(
    "model",
    ["", " ", "./absent", "/absent", "~absent/x", "a/b/c", "x.gguf", "a\0", "x" * 5000],
    ids=lambda model: repr(model[:12]),
)
def test_a_missing_path_is_not_sent_to_a_hub(hub, model):
    with pytest.raises(CheckpointError, match="is not a file or folder"):
        open_checkpoint(model)
    assert hub.requests == []
