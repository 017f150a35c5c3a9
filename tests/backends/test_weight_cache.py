"""A launch from the weight cache has the bits of one without it, whatever the folder holds."""

import errno
import fcntl
import logging
import os
import re
import shutil
import struct
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from xxhash import xxh3_128_digest

from tests.support.families import CONFIGS, PROMPT, random_network, save
from tests.support.models import TINY_LLAMA, llama_tensors, write_llama
from tests.support.numa import fake_machine, policy_at, real_node
from tests.support.packing import write_quantized
from tests.support.small_models import write_json
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu import _native, backend, memory, weight_cache, weight_file
from tokenmill.backends.weights import WeightTable
from tokenmill.config.machine import Machine
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.registry import open_supported

SMALL = {"vocab_size": 320}
MIB = 1 << 20


class Launcher:
    def __init__(self, cache, monkeypatch, caplog):
        self.cache, self.folder, self._caplog = cache, cache / "tokenmill-weights", caplog
        caplog.set_level(logging.INFO, weight_cache.__name__)
        fill, start = WeightTable.fill, backend.CpuBackend.start

        def counted_fill(table):
            self.num_packed += 1
            fill(table)

        def noted_start(loaded, *args):
            self.backend = loaded
            return start(loaded, *args)

        monkeypatch.setattr(WeightTable, "fill", counted_fill)
        monkeypatch.setattr(backend.CpuBackend, "start", noted_start)

    def start(self, model, **options):
        self.num_packed = 0
        self._caplog.clear()
        plain = {"device": "cpu", "num_threads": 2, "skip_tokenizer_init": True}
        return LLM(model, **plain | {"weight_cache": self.cache} | options)

    def __call__(self, model, **options):
        with self.start(model, **options) as llm:
            return bits(llm)

    @property
    def log(self):
        return self._caplog.text

    @property
    def entries(self):
        return sorted(self.folder.glob("*-*.weights"))


def bits(llm):
    llm.reset_prefix_cache()
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=5, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": PROMPT[:20]}, params, use_tqdm=False)
    return output.outputs[0].logprobs, llm.fingerprint


def write_weights(model, seed):
    save_file(llama_tensors(TINY_LLAMA | SMALL, seed), f"{model}/model.safetensors")


def patch(path, offset, change):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ change]))


@pytest.fixture
def launch(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(weight_file, "lacks_huge_pages", lambda mapped: False)
    return Launcher(tmp_path / "new/cache", monkeypatch, caplog)


@pytest.fixture
def model(tmp_path):
    write_weights(folder := write_llama(tmp_path / "llama", **SMALL), 0)
    return folder


def check_second_launch(launch, model, **options):
    expected = launch(model, **options, weight_cache=None)
    assert launch(model, **options) == expected
    assert launch.num_packed
    assert launch(model, **options) == expected
    assert not launch.num_packed
    assert "the packed weights from" in launch.log


@pytest.mark.parametrize("way", ["Mapped", "Read"])
def test_each_format_has_an_entry_of_its_own(launch, model, monkeypatch, way):
    monkeypatch.setattr(weight_file, "lacks_huge_pages", lambda mapped: way == "Read")
    monkeypatch.setattr(memory, "_ARENA_CHUNK", 50_000)  # Several segments, of several blocks.
    monkeypatch.setattr(weight_file, "_READ_BLOCK", 10_000)
    formats = [{}, {"quantization": "int8"}, {"quantization": "int4"}, {"dtype": "float32"}]
    formats.append({"load_format": "dummy"})
    for name in _native.instruction_sets():
        monkeypatch.setenv("TOKENMILL_CPU_ISA", name)
        for options in formats:
            check_second_launch(launch, model, **options)
            assert f"{way} the packed weights" in launch.log
    assert len(launch.entries) == len(formats) * len(_native.instruction_sets())
    launch(model, num_threads=1, max_model_len=64, enable_lora=True)
    assert not launch.num_packed


@pytest.mark.parametrize("case", ["llama-biases", "granite-moe", "lfm2", "gemma4", "gpt-oss"])
def test_other_kinds_of_layer(launch, tmp_path, case):
    check_second_launch(launch, save(random_network(CONFIGS[case]), tmp_path / case))


def test_a_quantized_checkpoint(launch, tmp_path):
    dense = save(random_network(CONFIGS["llama-biases"]), tmp_path / "dense")
    (tmp_path / "gptq").mkdir()
    check_second_launch(launch, str(write_quantized(dense, tmp_path / "gptq", "gptq")[0]))


def test_a_draft_model(launch, model, tmp_path):
    draft = write_llama(tmp_path / "draft", **SMALL, num_hidden_layers=1)
    speculation = {"method": "draft_model", "model": draft, "num_speculative_tokens": 2}
    check_second_launch(launch, model, speculative_config=speculation)
    assert [entry.name.split("-")[0] for entry in launch.entries] == ["draft", "llama"]


@pytest.mark.parametrize(
    ("layout", "count"),
    [
        ({"data_parallel_size": 2}, 1),
        ({"pipeline_parallel_size": 2}, 2),
        pytest.param({"tensor_parallel_size": 2}, 2, marks=pytest.mark.slow),
    ],
)
def test_replicas_share_an_entry_and_shards_do_not(launch, model, layout, count):
    def inodes():
        return [(entry.name, entry.stat().st_ino) for entry in launch.entries]

    expected, first = launch(model, **layout, num_threads=1), inodes()
    assert len(first) == count
    assert launch(model, **layout, num_threads=1) == expected
    assert inodes() == first
    assert len(list(launch.folder.glob("*.used"))) == count
    assert not list(launch.folder.glob("*.draft"))


DAMAGE = {
    "empty": (lambda path: os.truncate(path, 0), "header is damaged"),
    "short": (lambda path: os.truncate(path, path.stat().st_size - 1), "bytes, not"),
    "header alone": (lambda path: os.truncate(path, 100), "bytes, not"),
    "long": (lambda path: os.truncate(path, path.stat().st_size + 1), "bytes, not"),
    "magic": (lambda path: patch(path, 0, 1), "header is damaged"),
    "version": (lambda path: patch(path, 8, 3), "version 2, not 1"),
    "layout": (lambda path: patch(path, 12, 1), "other tensors"),
    "checksum": (lambda path: patch(path, 75, 1), "checksum is wrong"),
    "vector": (lambda path: patch(path, 2 * MIB + 3, 64), "checksum is wrong"),
    "matrix": (lambda path: patch(path, 4 * MIB + 1, 64), "checksum is wrong"),
    "last byte": (lambda path: patch(path, -1, 1), "checksum is wrong"),
    "pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "Illegal seek"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_entry_is_rebuilt(launch, model, case):
    damage, reason = DAMAGE[case]
    expected, (entry,) = launch(model), launch.entries
    whole = entry.read_bytes()
    damage(entry)
    assert launch(model) == expected
    assert f"Rebuilding {entry}" in launch.log
    assert reason in launch.log
    assert entry.read_bytes() == whole


def test_new_weights_of_the_same_size_and_time_replace_the_entry(launch, model, monkeypatch):
    monkeypatch.setattr("tokenmill.checkpoints.digest._SETTLED_NS", 0)
    old, file = launch(model), Path(model, "model.safetensors")
    assert list(launch.folder.glob("digests/*"))
    facts = file.stat()
    time.sleep(0.02)  # File times are coarse.
    write_weights(model, 1)
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    new = launch(model)
    assert "the checkpoint has changed" in launch.log
    assert old != new == launch(model, weight_cache=None)
    assert len(launch.entries) == 1


def test_new_weights_of_a_dense_module_replace_the_entry(launch, model):
    kinds = {"": "Transformer", "pool": "Pooling", "dense": "Dense"}
    listed = [{"path": path, "type": f"sentence_transformers.{k}"} for path, k in kinds.items()]
    write_json(Path(model, "modules.json"), listed)
    for path, config in ("pool", {"pooling_mode": "mean"}), ("dense", {"out_features": 8}):
        Path(model, path).mkdir()
        write_json(Path(model, path, "config.json"), config | {"bias": False})

    def write_dense(seed):
        weight = np.random.default_rng(seed).standard_normal((8, TINY_LLAMA["hidden_size"]), "f")
        save_file({"linear.weight": weight / 100}, f"{model}/dense/model.safetensors")

    def embed(**options):
        with launch.start(model, **options) as llm:
            (output,) = llm.embed([PROMPT[:20]], use_tqdm=False)
        return list(output.outputs.embedding)

    write_dense(0)
    old = embed()
    assert embed() == old
    assert not launch.num_packed
    write_dense(1)
    assert old != embed(weight_cache=None) == embed()
    assert "the checkpoint has changed" in launch.log


def test_weights_that_change_while_they_are_packed_are_not_kept(launch, model, monkeypatch):
    fill = WeightTable.fill
    monkeypatch.setattr(WeightTable, "fill", lambda table: (write_weights(model, 1), fill(table)))
    with pytest.raises(CheckpointError, match="changed while the model was loading"):
        launch(model)
    assert not [*launch.entries, *launch.folder.glob("*.draft")]


@pytest.mark.parametrize("changed", ["kernels", "backends/cpu/packing.py", "models/x.py", "family"])
def test_other_code_makes_an_entry_stale(launch, model, tmp_path, monkeypatch, changed):
    (file := tmp_path / "code" / changed).parent.mkdir(parents=True)
    monkeypatch.setattr(weight_cache, "_PACKAGE", tmp_path / "code")
    if changed == "kernels":
        monkeypatch.setattr(_native, "__file__", str(file))
    if changed == "family":
        monkeypatch.setattr("tokenmill.models.families.llama.__file__", str(file))
    for text, is_stale in ("1", True), ("1", False), ("2", True):
        file.write_text(text)
        monkeypatch.setattr(weight_cache, "IMPORTED_AT_NS", time.time_ns())
        launch(model)
        assert launch.num_packed == is_stale
    assert "another build of tokenmill" in launch.log


@pytest.mark.parametrize("reason", ["has changed since this process started", "cannot be read"])
def test_a_process_whose_code_is_unknown_leaves_the_entry_alone(
    launch, model, tmp_path, monkeypatch, reason
):
    expected, (entry,) = launch(model), launch.entries
    whole = entry.read_bytes()
    if reason == "cannot be read":
        monkeypatch.setattr(_native, "__file__", str(tmp_path / "uninstalled"))
    else:
        monkeypatch.setattr(weight_cache, "IMPORTED_AT_NS", 0)
    assert launch(model) == expected
    assert launch.num_packed
    assert f"{_native.__file__} {reason}" in launch.log
    assert entry.read_bytes() == whole


def test_using_an_entry_leaves_its_times(launch, model):
    launch(model)
    os.utime(launch.entries[0], (1, 1))
    launch(model)
    assert not launch.num_packed
    assert launch.entries[0].stat().st_mtime == 1


def test_a_running_model_and_its_entry_do_not_change_each_other(launch, model, tmp_path):
    write_weights(other := shutil.copytree(model, tmp_path / "other"), 1)
    updated = launch(str(other), quantization="int4", weight_cache=None)[0]
    expected, (entry,) = launch(model, quantization="int4"), launch.entries
    whole = entry.read_bytes()
    with launch.start(model, quantization="int4") as bystander:
        with launch.start(model, quantization="int4") as llm:
            assert str(entry) in Path("/proc/self/maps").read_text()
            llm.update_weights(other)
            assert bits(llm)[0] == updated
        assert entry.read_bytes() == whole
        write_weights(model, 2)
        assert launch(model, quantization="int4") != expected
        assert entry.read_bytes() != whole
        assert bits(bystander) == expected


def test_mapped_weights_are_no_room_for_the_kv_cache(launch, model, monkeypatch):
    def num_blocks(available):
        monkeypatch.setattr(Machine, "available_memory", lambda self: available)
        with launch.start(model) as llm:
            return llm.config.scheduler.num_blocks

    packed = num_blocks(MIB)
    assert num_blocks(MIB) < packed
    assert num_blocks(MIB + launch.backend.mapped_bytes) == packed


def test_over_several_numa_nodes_an_entry_is_read(launch, model, tmp_path, monkeypatch):
    machine = fake_machine(tmp_path, monkeypatch, [node := real_node(), 63])
    monkeypatch.setattr("tokenmill.backends.cpu.packing.Machine", lambda: machine)
    check_second_launch(launch, model, quantization="int4")
    assert not launch.backend.mapped_bytes
    assert policy_at(next(iter(launch.backend.weights)).memory[-1]) == f"interleave:{node}"
    expected = launch(model, quantization="int4")
    patch(launch.entries[0], -1, 1)
    assert launch(model, quantization="int4") == expected
    assert "checksum is wrong" in launch.log


def test_only_a_mapping_with_small_pages_lacks_huge_ones(monkeypatch):
    mapped = memory.reserve(8 * MIB)
    record = "%08x-7fff r--p 0 fe:00 1 /entry\nFilePmdMapped:  %d kB\nVmFlags: rd\n"

    def lacks(setting, kibibytes):
        records = record % (1, 9999), record % (mapped.ctypes.data, kibibytes), record % (2, 9999)
        monkeypatch.setattr(Path, "read_text", lambda path: setting)
        monkeypatch.setattr(Path, "read_bytes", lambda path: "".join(records).encode())
        return memory.lacks_huge_pages(mapped)

    assert lacks("always [madvise] never", 2048)
    assert not lacks("always [madvise] never", 8192)
    assert not lacks("always madvise [never]", 0)


def test_an_entry_is_hashed_once_and_before_the_checkpoint_opens(launch, model, monkeypatch):
    launch(model)
    events, start = [], weight_file._Hashing.__init__
    monkeypatch.setattr(
        weight_file._Hashing, "__init__", lambda *args: (events.append("hash"), start(*args))[1]
    )
    monkeypatch.setattr(
        "tokenmill.frontend.loaded.open_supported",
        lambda *args: (events.append("open"), open_supported(*args))[1],
    )
    launch(model)
    assert events == ["hash", "open"]
    assert not launch.num_packed
    with pytest.raises(ConfigError, match="max_model_len"):
        launch(model, max_model_len=10**6)
    assert launch.entries[0] not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


def test_a_page_that_cannot_be_read_is_an_error_and_no_signal(tmp_path):
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14):
        pytest.skip("needs MADV_POPULATE_READ")
    pages = memory.reserve(MIB)
    with (tmp_path / "short").open("wb+") as file:
        memory.map_over(pages, file.fileno(), 0)
    with pytest.raises(OSError, match="Input/output error"):
        memory.prefault(pages)


def test_a_live_writer_is_left_to_it_and_a_killed_one_is_cleared_away(launch, model):
    launch(model)
    (entry,) = launch.entries
    draft = entry.rename(f"{entry}.0123456789abcdef.draft")
    os.utime(draft, (1, 1))
    with draft.open("ab") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        launch(model)
        assert "Another process" in launch.log
        assert not entry.exists()
        launch(model, quantization="int8")
        assert draft.exists()
    launch(model)
    assert entry.exists()
    assert not draft.exists()


def test_an_entry_that_arrives_during_packing_is_not_written_again(launch, model, monkeypatch):
    launch(model)
    (entry,), fill = launch.entries, WeightTable.fill
    aside = entry.rename(entry.with_name("aside"))
    monkeypatch.setattr(WeightTable, "fill", lambda table: (fill(table), os.link(aside, entry)))
    launch(model)
    assert "Another process" in launch.log
    assert entry.samefile(aside)


def test_entries_unused_for_a_month_go_when_another_is_written(launch, model):
    launch(model)
    (unused,) = launch.entries
    launch(model, quantization="int8")
    launch(model)
    foreign = [launch.folder / name for name in ("yolo.weights", "notes.draft", "digests/notes")]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for path in launch.folder.rglob("*"):
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    launch(model, quantization="int8")
    launch(model, quantization="int4")
    assert len(launch.entries) == 2
    assert not unused.exists()
    assert not Path(f"{unused}.used").exists()
    assert all(path.exists() for path in foreign)


@pytest.mark.parametrize("case", ["no room", "fills up", "read-only", "under a file"])
def test_a_folder_that_cannot_be_written_is_a_warning(launch, model, monkeypatch, case):
    def fail(code):
        def call(*args, **kwargs):
            raise OSError(code, os.strerror(code))

        return call

    expected = launch(model, weight_cache=None)
    if case == "no room":
        disk = SimpleNamespace(f_blocks=10**6, f_bavail=10, f_frsize=4096)
        monkeypatch.setattr(os, "statvfs", lambda path: disk)
    elif case == "fills up":
        monkeypatch.setattr(weight_file, "write_entry", fail(errno.ENOSPC))
    elif case == "read-only":  # Permissions would not stop root.
        monkeypatch.setattr(Path, "mkdir", fail(errno.EROFS))
    else:
        launch.cache.parent.touch()
    assert launch(model) == expected
    assert f"Cannot keep the packed weights in {launch.folder}" in launch.log
    assert not [*launch.entries, *launch.folder.glob("*.draft")]


@pytest.mark.parametrize("value", [__file__, "", "a\0b", "~no-such-user/x", 5, True])
def test_a_value_that_names_no_folder_is_refused(launch, model, value):
    with pytest.raises(ConfigError, match="weight_cache"):
        launch(model, weight_cache=value)


def test_a_backend_that_does_not_pack_says_so(launch, model):
    launch(model, backend="torch")
    assert "weight_cache=" in launch.log
    assert "has no effect" in launch.log
    assert not launch.cache.exists()


def test_version_1_is_as_documented(tmp_path, monkeypatch):
    assert weight_file._HASHED_BLOCK == 1024 * MIB
    monkeypatch.setattr(weight_file, "_HASHED_BLOCK", 4 * MIB)
    parts = [np.arange(size, dtype=np.uint8) for size in (10, 2 * MIB + 5, 3)]
    stamp = weight_file.Stamp(b"L" * 16, b"W" * 16, b"C" * 16)
    with (tmp_path / "entry").open("wb") as file:
        weight_file.write_entry(file, stamp, parts, 3)

    first, second, third = (part.tobytes() for part in parts)
    data = first.ljust(2 * MIB, b"\0") + second.ljust(4 * MIB, b"\0") + third
    checksum = xxh3_128_digest(xxh3_128_digest(data[: 4 * MIB]) + xxh3_128_digest(data[4 * MIB :]))
    assert checksum.hex() == "061caf09b20ea42ad5263fc5cd8e733e"
    header = b"TMILLWT\n" + struct.pack("<I", 1) + b"".join(stamp) + checksum
    assert (tmp_path / "entry").read_bytes() == header.ljust(2 * MIB, b"\0") + data
