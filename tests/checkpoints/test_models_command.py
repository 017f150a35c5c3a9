"""`tokenmill models`, against a hub on loopback and against real loads."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from huggingface_hub import scan_cache_dir
from safetensors.numpy import save_file

from tests.support.models import llama_tensors, write_llama
from tests.support.small_models import CONFIG, gguf_tensors, write_folder, write_gguf
from tests.support.speech import write_whisper
from tokenmill import LLM
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.hubs import huggingface
from tokenmill.cli.main import main
from tokenmill.config.args import EngineArgs
from tokenmill.engine.footprint import estimate_memory

REPO = "owner/model"


@pytest.fixture
def models(capsys):
    """Runs the command. Returns its output, or with `fails` its error."""

    def run(*argv, fails=False):
        capsys.readouterr()
        if not fails:
            main(["models", *map(str, argv)])
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match="1"):
            main(["models", *map(str, argv)])
        return capsys.readouterr().err

    return run


def rows(table):
    return {cells[0]: cells[1:] for cells in (re.split(" {2,}", r) for r in table.splitlines())}


def write_quants(folder):
    folder.mkdir()
    floats = gguf_tensors(llama_tensors(CONFIG))
    for kind in (gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0):
        tensors = {
            n: (gguf.quantize(t, kind), kind) if t.ndim > 1 else t for n, t in floats.items()
        }
        tensors["rope_freqs.weight"] = np.ones(4, np.float32)
        write_gguf(folder / f"tiny-1B-{kind.name}.gguf", tensors)


def test_pull_fetches_what_a_load_needs_and_no_more(hub, models, monkeypatch):
    assert "has no models" in models("list")
    write_folder(hub.root / "main", shards=2)
    needed = sorted(path.name for path in (hub.root / "main").iterdir())
    for name in ("pytorch_model.bin", "model.onnx", "README.md"):
        (hub.root / "main" / name).write_bytes(b"unwanted")
    models("pull", REPO)
    assert sorted(hub.downloads) == needed
    assert len(rows(models("list"))[REPO]) == 2  # No note.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    LLM(REPO, num_threads=1).close()


def test_a_pulled_embedder_has_its_modules_offline(hub, models, monkeypatch):
    write_folder(folder := hub.root / "main")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    files = {
        "modules.json": [{"type": f"sentence_transformers.{k}", "path": paths[k]} for k in paths],
        "1_Pooling/config.json": {"pooling_mode": "mean"},
        "2_Dense/config.json": {"out_features": 8, "bias": False},
    }
    for name, value in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))
    weight = np.ones((8, CONFIG["hidden_size"]), np.float32)
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    models("fit", REPO)
    assert all(name.endswith(".json") for name in hub.downloads)
    models("pull", REPO)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with LLM(REPO, num_threads=1) as llm:
        assert len(llm.embed({"prompt_token_ids": [1, 2]})[0].outputs.embedding) == 8


def test_a_pulled_vision_model_takes_images_offline(hub, models, monkeypatch, tiny_vision_model):
    shutil.copytree(tiny_vision_model, hub.root / "main")
    models("pull", REPO)
    assert "preprocessor_config.json" in hub.downloads
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with LLM(REPO, num_threads=1) as llm:
        assert llm.takes_images


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculators_model_type": "eagle3"}, "not a whole model"),
        ({"hidden_act": "unheard"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "unheard"}}, "unheard"),
    ],
)
def test_pull_refuses_what_cannot_run_before_its_weights(hub, models, changes, cause):
    write_folder(hub.root / "main", **changes)
    assert cause in models("pull", REPO, fails=True)
    assert hub.downloads == ["config.json"]
    assert rows(models("list"))[REPO][-1] == "no weights that can be loaded"


def test_pull_moves_to_a_newer_commit_only_once_it_is_whole(hub, models, monkeypatch):
    write_folder(hub.root / "main")
    models("pull", REPO)
    write_folder(hub.root / "main", shards=2, rope_theta=5.0)
    (hub.root / "main" / "model.safetensors").unlink()
    monkeypatch.setattr(hub, "commit", lambda branch: "1" * 40)
    hub.refused = {"model-00002-of-00002.safetensors"}
    assert "Cannot download" in models("pull", REPO, fails=True)
    assert open_checkpoint(REPO).config["rope_theta"] == CONFIG["rope_theta"]
    hub.refused = set()
    models("pull", REPO)
    assert open_checkpoint(REPO).config["rope_theta"] == 5


def test_gguf_models_are_pulled_listed_and_removed_one_by_one(hub, models, tmp_path):
    write_quants(hub.root / "main")
    assert "several GGUF models" in models("pull", REPO, fails=True)
    models("pull", f"{REPO}:q4_0")
    assert hub.downloads == ["tiny-1B-Q4_0.gguf"]
    models("pull", f"{REPO}:Q8_0")
    assert list(rows(models("list"))) == ["Model", f"{REPO}:Q4_0", f"{REPO}:Q8_0"]
    for wrong in (f"{REPO}:", f"{REPO}:Q5_0", "owner/other", "owner--model", tmp_path):
        models("rm", f"{REPO}:Q4_0", wrong, fails=True)
    models("rm", f"{REPO}:Q4_0")
    assert list(rows(models("list"))) == ["Model", f"{REPO}:Q8_0"]
    (blob,) = (tmp_path / "cache").glob("*/blobs/*")
    assert blob.read_bytes() == (hub.root / "main" / "tiny-1B-Q8_0.gguf").read_bytes()


def test_rm_spares_other_revisions_and_a_copy_with_the_same_commits(hub, models, tmp_path):
    def cached():
        found = scan_cache_dir(tmp_path / "cache")
        assert not found.warnings
        return {repo.repo_id: sorted(repo.refs) for repo in found.repos}

    write_folder(hub.root / "main")
    write_folder(hub.root / "old", rope_theta=5.0)
    models("pull", REPO)
    models("pull", REPO, "--revision", "old")
    for copy in ("a--copy", "z--copy"):
        folders = (tmp_path / "cache" / f"models--{name}" for name in ("owner--model", copy))
        shutil.copytree(*folders, symlinks=True)
    copies = {"a/copy": ["main", "old"], "z/copy": ["main", "old"]}
    assert "no revision 'new'" in models("rm", REPO, "--revision", "new", fails=True)
    models("rm", REPO, "--revision", "old")
    assert cached() == {REPO: ["main"], **copies}
    models("rm", REPO)
    assert cached() == copies


def test_rm_takes_an_mmproj_file_with_the_last_models_and_nothing_of_the_users(
    hub, models, tmp_path
):
    write_quants(hub.root / "main")
    for quant in ("Q4_0", "Q8_0"):
        models("pull", f"{REPO}:{quant}")
    (snapshot,) = (tmp_path / "cache").glob("*/snapshots/*")
    (own := tmp_path / "mmproj-F16.gguf").write_bytes(b"mine")
    (snapshot / own.name).symlink_to(own)
    models("rm", REPO, "--revision", "", fails=True)  # As from a shell variable that is not set.
    models("rm", f"{REPO}:Q4_0", f"{REPO}:Q8_0")
    assert not [*snapshot.iterdir(), *(tmp_path / "cache").glob("*/blobs/*")]
    assert own.exists()


def test_a_damaged_copy_is_listed_and_can_be_removed(hub, models, tmp_path):
    write_folder(hub.root / "main")
    models("pull", REPO)
    size = rows(models("list"))[REPO][0]
    (snapshot,) = (tmp_path / "cache").glob("*/snapshots/*")
    (snapshot / "gone.json").symlink_to("../../blobs/gone")
    assert rows(models("list"))[REPO] == [size, "damaged"]
    assert size in models("rm", REPO)
    assert "has no models" in models("list")


def test_fit_and_a_failed_pull_leave_another_tools_copy_in_use(hub, models, monkeypatch, tmp_path):
    write_quants(hub.root / "main")
    models("pull", f"{REPO}:Q4_0")
    shutil.rmtree(tmp_path / "own-cache")  # Other tools keep no list of files.
    (old,) = scan_cache_dir(tmp_path / "cache").repos
    monkeypatch.setattr(hub, "commit", lambda branch: "1" * 40)
    monkeypatch.setattr(huggingface, "SMALLEST_PREVIEWED", 0)
    models("fit", f"{REPO}:Q8_0")
    models("pull", f"{REPO}:Q5_0", fails=True)
    (new,) = scan_cache_dir(tmp_path / "cache").repos
    assert new.refs["main"].commit_hash == old.refs["main"].commit_hash


def test_pull_tells_of_a_branch_that_moved_meanwhile(hub, models, monkeypatch):
    write_folder(hub.root / "main")
    monkeypatch.setattr(hub, "commit", lambda _: "12"["model.safetensors" in hub.downloads] * 40)
    assert "Pull it again" in models("pull", REPO, fails=True)


def test_fit_counts_a_window_of_sound_in_the_cache_and_not_in_the_context(models, tmp_path):
    model = write_whisper(tmp_path)
    assert "One request of 48 tokens and a window of sound" in models("fit", model)
    options = {"max_model_len": -1, "kv_cache_memory_bytes": 9 * 2**13, "num_threads": 1}
    with LLM(model, **options) as llm:
        longest = llm.model_config.max_model_len
    assert estimate_memory(EngineArgs(model, **options)).room(2**40).longest_request == longest < 48
    assert estimate_memory(EngineArgs(model, kv_cache_memory_bytes=2**15)).room(2**40) is None


def test_fit_downloads_no_weights(hub, models, monkeypatch):
    monkeypatch.setattr(huggingface, "SMALLEST_PREVIEWED", 0)
    write_folder(hub.root / "main")
    write_folder(hub.root / "awq", quantization_config={"quant_method": "awq", "bits": 4})
    write_quants(hub.root / "gguf")
    assert "--quantization int4" in rows(models("fit", REPO))
    assert "as stored" in rows(models("fit", f"{REPO}:Q4_0", "--revision", "gguf"))
    stored = (hub.root / "awq" / "model.safetensors").stat().st_size
    assert estimate_memory(EngineArgs(REPO, revision="awq")).weights == stored
    local = estimate_memory(EngineArgs(str(hub.root / "gguf" / "tiny-1B-Q4_0.gguf")))
    assert estimate_memory(EngineArgs(f"{REPO}:Q4_0", revision="gguf")).weights == local.weights
    assert set(hub.downloads) == {"config.json"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Large enough that padding is a small part of its weights."""
    changes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 2048}
    return write_llama(tmp_path_factory.mktemp("wide"), **changes, num_hidden_layers=4)


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "int8", "kv_cache_dtype": "int8"}, {"quantization": "int4"}]
)
def test_the_estimates_are_those_of_a_real_load(wide, options):
    options |= {"kv_cache_memory_bytes": 2**21, "num_threads": 1, "skip_tokenizer_init": True}
    footprint = estimate_memory(EngineArgs(wide, **options))
    with LLM(wide, **options) as llm:
        packed = int(re.search(r"\((\d+) MiB\)", str(llm.config.numerics))[1])
        assert footprint.weights / 2**20 == pytest.approx(packed, abs=1)
        longest = llm.config.scheduler.max_request_len
        assert footprint.room(2**40).longest_request == longest < 2048


def test_a_vision_tower_counts_unless_it_is_left_out(tiny_vision_model):
    def weights(**options):
        return estimate_memory(
            EngineArgs(str(tiny_vision_model), dtype="float32", **options)
        ).weights

    stored = open_checkpoint(str(tiny_vision_model)).tensors
    sizes = {name: 4 * np.prod(tensor.shape) for name, tensor in stored.items()}
    tower = sum(size for name, size in sizes.items() if "vision" in name or "connector" in name)
    assert weights() - weights(language_model_only=True) == pytest.approx(tower, rel=0.02)


def test_fit_tells_which_widths_and_contexts_fit(models, tmp_path):
    """Llama 3.1 8B: 8.03 billion parameters, and 128 KiB of cache for each token."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    shape |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    write_folder(tmp_path, **shape, max_position_embeddings=2**17)
    text = models("fit", tmp_path, "--max-model-len", "32K", "--memory-bytes", "12GiB")
    assert "8.0 billion parameters. One request of 32,768 tokens takes 4.0 GiB" in text
    table = rows(text)
    assert table["default"] == ["15.0 GiB", "19.1 GiB", "no"]
    assert re.fullmatch(r"with --max-model-len 15\d\d\d", table["--quantization int8"][-1])
    assert table["--quantization int4"][-1].endswith("or with --kv-cache-memory-bytes 4096MiB")
    text = models("fit", tmp_path, "--max-model-len", "4K", "--memory-bytes", "12GiB")
    assert rows(text)["--quantization int8"][-1] == "yes, with 3 such requests at once"
