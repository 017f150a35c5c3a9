import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from tests.support.small_models import assert_same_weights, write_folder, write_gguf, write_json
from tokenmill import LLM
from tokenmill.checkpoints import open_adapter, open_checkpoint
from tokenmill.errors import CheckpointError
from tokenmill.models.registry import describe_model, open_supported

REPO = "owner/model"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture(params=["huggingface", "modelscope"])
def branch(request, hub, monkeypatch):
    """The folder behind the default branch of each hub."""
    if request.param == "huggingface":
        return hub.root / "main"
    monkeypatch.setenv("TOKENMILL_USE_MODELSCOPE", "1")
    return hub.root / "master"


def test_downloads_only_what_it_needs(hub, branch):
    tensors = write_folder(branch, shards=2)
    needed = sorted(path.name for path in branch.iterdir())
    for name in ("pytorch_model.bin", "consolidated.safetensors", "model.py", "model-Q8_0.gguf"):
        (branch / name).write_bytes(b"unwanted")
    assert_same_weights(open_checkpoint(REPO), tensors)
    assert sorted(hub.downloads) == needed


def test_an_unknown_architecture_costs_only_its_config(hub, branch):
    write_folder(branch, architectures=["MambaForCausalLM"])
    with pytest.raises(CheckpointError, match="'MambaForCausalLM' is not supported"):
        LLM(REPO)
    assert hub.downloads == ["config.json"]


def test_a_cached_model_needs_neither_network_nor_client(hub, branch):
    write_folder(branch)
    identity = open_checkpoint(REPO).identity
    hub.requests.clear()
    script = (
        "import sys; from tokenmill.checkpoints import open_checkpoint;"
        f"print(open_checkpoint({REPO!r}).identity,"
        "{'huggingface_hub', 'modelscope_hub', 'gguf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == (
        f"{identity} set()\n"
    )
    assert hub.requests == []


@pytest.mark.parametrize("lost", [SHARDS[1], "generation_config.json", "chat_template.jinja"])
def test_an_interrupted_download_continues(hub, branch, lost, monkeypatch):
    tensors = write_folder(branch, shards=2)
    (branch / "generation_config.json").write_text('{"eos_token_id": 3}')
    (branch / "chat_template.jinja").write_text("template")
    hub.refused = {lost}
    with pytest.raises(CheckpointError, match=REPO):
        open_checkpoint(REPO)
    hub.refused = set()
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(CheckpointError, match="offline mode"):
            open_checkpoint(REPO)
    checkpoint = open_checkpoint(REPO)
    assert_same_weights(checkpoint, tensors)
    assert checkpoint.eos_token_ids == {2, 3}
    assert checkpoint.text.chat_templates == {"default": "template"}
    assert len(hub.downloads) == len(set(hub.downloads))


def test_pooling_files_are_fetched_and_cached(hub, branch, monkeypatch):
    write_folder(branch)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    write_json(branch / "modules.json", modules)
    (branch / "1_Pooling").mkdir()
    write_json(branch / "1_Pooling/config.json", {"pooling_mode": "max"})
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert describe_model(open_checkpoint(REPO)).head.pooling == "max"


def test_an_adapter_comes_from_either_hub(hub, branch):
    tensors = write_folder(branch)
    (branch / "model.safetensors").rename(branch / "adapter_model.safetensors")
    write_json(branch / "adapter_config.json", {"r": 4})
    adapter = open_adapter(REPO)
    assert adapter.config == {"r": 4}
    assert_same_weights(adapter, tensors)
    assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors"]


def test_revisions_are_kept_apart(hub, branch):
    write_folder(branch, note="default")
    write_folder(hub.root / "v2", note="second")
    for revision, note in [(None, "default"), ("v2", "second"), (hub.commit("v2"), "second")] * 2:
        assert open_checkpoint(REPO, revision).config["note"] == note
    with pytest.raises(CheckpointError, match="v3"):
        open_checkpoint(REPO, "v3")
    with pytest.raises(CheckpointError, match="not the name of a branch"):
        open_checkpoint(REPO, "../v2")


def test_a_misspelt_repository(hub, branch):
    with pytest.raises(CheckpointError, match=r"owner/modle .*Check the spelling"):
        open_checkpoint("owner/modle")


def test_offline_mode_sends_nothing(hub, branch, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    with pytest.raises(CheckpointError, match="Unset HF_HUB_OFFLINE"):
        open_checkpoint(REPO)
    assert hub.requests == []


def test_an_unreadable_format_is_refused_before_its_weights_download(hub, branch):
    write_folder(branch, quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(CheckpointError, match="bitsandbytes"):
        open_checkpoint(REPO)
    assert hub.downloads == ["config.json"]


def test_a_quant_selects_its_files(hub, branch):
    (branch / "Q8_0").mkdir(parents=True)
    for name in ("m-Q4_K_M", "m-BF16", "m.f16", "mmproj-f16", "m-IQ4_K_M"):
        write_gguf(branch / f"{name}.gguf", metadata={"general.name": name})
    write_gguf(branch / "Q8_0/m-Q8_0.gguf", split_max_tensors=11)
    for quant, files in {
        "q4_k_m": ["m-Q4_K_M.gguf"],
        "F16": ["m.f16.gguf"],
        "m-BF16.gguf": ["m-BF16.gguf"],
        "Q8_0": ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"],
    }.items():
        hub.downloads.clear()
        assert len(open_supported(f"{REPO}:{quant}").tensors) == 21
        assert hub.downloads == files
    for model in (REPO, f"{REPO}:Q5_0"):
        with pytest.raises(CheckpointError, match="m-BF16, m-IQ4_K_M, m-Q4_K_M"):
            open_checkpoint(model)


@pytest.mark.parametrize("modelscope", ["0", "1"])
def test_a_gguf_file_that_cannot_run_costs_only_its_header(hub, monkeypatch, modelscope):
    monkeypatch.setenv("TOKENMILL_USE_MODELSCOPE", modelscope)
    (branch := hub.root / ("master" if modelscope == "1" else "main")).mkdir()
    long = {"general.description": "a header that needs a second look" * 40_000}
    unknown = {"output.weight": (np.zeros((1, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)}
    write_gguf(branch / "m-type.gguf", unknown, long)
    write_gguf(branch / "m-family.gguf", metadata=long, architecture="rwkv6")
    write_gguf(branch / "m-good.gguf", metadata=long)
    for quant, message in (("type", "in GGML type 15"), ("family", "architecture 'rwkv6'")):
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(f"{REPO}:{quant}")
    assert hub.downloads == []
    for _ in range(2):
        assert len(open_checkpoint(f"{REPO}:good").tensors) == 21
    assert (hub.downloads, hub.previews.count("m-good.gguf")) == (["m-good.gguf"], 2)


def test_a_gated_repository_needs_its_token(hub, monkeypatch):
    tensors = write_folder(hub.root / "main")
    hub.token = "hf_member"
    with pytest.raises(CheckpointError, match=r"is gated.*HF_TOKEN"):
        open_checkpoint(REPO)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert_same_weights(open_checkpoint(REPO), tensors)


def test_a_cache_from_another_tool_works_while_the_hub_is_down(hub, tmp_path):
    tensors = write_folder(hub.root / "main")
    open_checkpoint(REPO)
    shutil.rmtree(tmp_path / "own-cache")
    hub.shutdown()
    hub.server_close()
    assert_same_weights(open_checkpoint(REPO), tensors)
    with pytest.raises(CheckpointError, match=r"Cannot download owner/other.*network"):
        open_checkpoint("owner/other")


def test_only_the_client_writes_to_its_cache(hub, tmp_path):
    from huggingface_hub import hf_hub_download

    write_folder(hub.root / "main")
    open_checkpoint(REPO)
    for name in list(hub.downloads):
        hf_hub_download(REPO, name, cache_dir=tmp_path / "theirs", endpoint=hub.url)
    ours, theirs = (
        {path.relative_to(tmp_path / cache) for path in (tmp_path / cache).rglob("*")}
        for cache in ("cache", "theirs")
    )
    assert ours == theirs


def test_a_file_list_that_an_earlier_release_left_is_used_offline(hub, tmp_path, monkeypatch):
    tensors = write_folder(hub.root / "main")
    open_checkpoint(REPO)
    shutil.rmtree(tmp_path / "own-cache")
    listing = tmp_path / f"cache/models--owner--model/tokenmill/{hub.commit('main')}.json"
    listing.parent.mkdir()
    write_json(listing, {"files": hub.downloads})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same_weights(open_checkpoint(REPO), tensors)
    write_json(listing, {"files": [*hub.downloads, "generation_config.json"]})
    with pytest.raises(CheckpointError, match=r"generation_config\.json .* not in the cache"):
        open_checkpoint(REPO)


def test_a_branch_that_moves_during_the_listing_opens_as_it_will_next_time(hub):
    write_folder(hub.root / "main")
    hub.commit = lambda branch: ("a" if len(hub.requests) < 2 else "b") * 40
    assert [open_checkpoint(REPO).source.commit for _ in range(2)] == ["b" * 40] * 2


def test_the_hub_client_reads_our_cache_and_refreshes_it(hub, tmp_path):
    from huggingface_hub import hf_hub_download, scan_cache_dir

    write_folder(hub.root / "main", note="old")
    open_checkpoint(REPO)
    assert scan_cache_dir(tmp_path / "cache").warnings == []
    write_folder(hub.root / "main", note="new")
    hub.commit = lambda branch: "f" * 40
    assert open_checkpoint(REPO).config["note"] == "old"
    hf_hub_download(REPO, "config.json", cache_dir=tmp_path / "cache", endpoint=hub.url)
    assert open_checkpoint(REPO).config["note"] == "new"


def test_modelscope_names_its_extra(hub, monkeypatch):
    monkeypatch.setenv("TOKENMILL_USE_MODELSCOPE", "1")
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(CheckpointError, match=r"tokenmill\[modelscope\]"):
        open_checkpoint(REPO)
