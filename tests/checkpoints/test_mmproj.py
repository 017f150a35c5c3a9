"""GGUF models with their mmproj files, against the same SmolVLM in safetensors."""

import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.support.connectors import transfer_config
from tests.support.mmproj import mmproj_tensors, write_mmproj
from tests.support.models import llama_tensors
from tests.support.small_models import (
    CONFIG,
    bpe_metadata,
    small_tokenizer,
    write_folder,
    write_gguf,
    write_json,
)
from tests.support.vision import ImageEngine, picture, scores_of, siglip_tensors
from tokenmill import LLM
from tokenmill.checkpoints import open_checkpoint
from tokenmill.cli.main import main
from tokenmill.config.checkpoint import CheckpointOptions, MediaOptions
from tokenmill.errors import CheckpointError

REPO = "owner/model"
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
TEXT = "Some words that fill more than two blocks of the cache, {} and as many that come after it."


def tokenizer():
    made = Tokenizer.from_str(small_tokenizer())
    made.add_special_tokens(["<image>", "<fake_token_around_image>"])
    return made


def tower(seed=0):
    connector = np.random.default_rng(seed).normal(0, 0.1, (32, 128)).astype(np.float32)
    tensors = siglip_tensors(VISION, "model.vision_model", seed)
    return tensors | {"model.connector.modality_projection.proj.weight": connector}


def write_text(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = bpe_metadata(tokenizer().to_str(), "gpt-2") | {"general.name": path.name}
    return write_gguf(path, metadata=metadata)


def write_tower(path, seed=0, kind="idefics3", width=32, change=lambda t: t, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    own = {
        "clip.vision.projector.scale_factor": 2,
        "clip.vision.preproc_image_size": 64,
        "clip.vision.image_mean": [0.25, 0.5, 0.75],
    }
    tensors = change(mmproj_tensors(tower(seed)))
    return write_mmproj(path, kind, VISION, width, tensors, own | metadata)


def chosen(model, name=None, **media):
    options = CheckpointOptions(media=MediaOptions(projector=name, **media))
    return open_checkpoint(str(model), options=options).media.projector


def scores(model, **options):
    with ImageEngine(model, **options) as engine:
        return scores_of(*engine.run(engine.request(TEXT, picture(), prompt_logprobs=0)))


@pytest.fixture
def model(tmp_path):
    return write_text(tmp_path / "model" / "tiny-2B-Q4_K_M.gguf")


@pytest.fixture
def beside(tmp_path, model):
    return tmp_path / "model"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("safetensors")
    text = {n.replace("model.", "model.text_model."): t for n, t in llama_tensors(CONFIG).items()}
    tensors = {name: tensor.astype(np.float32) for name, tensor in (text | tower()).items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "idefics3", "text_config": CONFIG, "vision_config": VISION}
    write_json(folder / "config.json", config | {"image_token_id": 300})
    processor = {"size": {"longest_edge": 64}, "image_mean": [0.25, 0.5, 0.75]}
    write_json(folder / "preprocessor_config.json", processor)
    tokenizer().save(str(folder / "tokenizer.json"))
    return scores(folder)


def swap_mlps(tensors):
    other = {"up": "down", "down": "up"}
    return {re.sub("up|down", lambda m: other[m[0]], n): t for n, t in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [lambda t: t, swap_mlps, lambda t: t | {"a.blk.0.attn_q.weight": np.ones(4, np.float32)}],
    ids=["as it is", "from an early converter", "with sound"],
)
def test_it_has_the_bits_of_safetensors(model, beside, expected, change):
    write_tower(beside / "mmproj-F32.gguf", change=change)
    assert scores(model) == expected


def test_a_worker_process_takes_the_named_file(model, beside, tmp_path, expected):
    write_tower(beside / "mmproj-F16.gguf", seed=1)
    elsewhere = write_tower(tmp_path / "tower.gguf")
    assert scores(beside, mmproj=elsewhere, distributed_executor_backend="mp") == expected


def test_a_quantized_tower_keeps_its_codes(model, beside, expected):
    def quantize(tensors):
        kind = gguf.GGMLQuantizationType.Q8_0
        is_matrix = {n: t.ndim == 2 and "embd" not in n for n, t in tensors.items()}
        return {
            n: (gguf.quantize(t, kind), kind) if is_matrix[n] else t for n, t in tensors.items()
        }

    write_tower(beside / "mmproj-Q8_0.gguf", change=quantize)
    connector = open_checkpoint(model).tensors["model.connector.modality_projection.proj.weight"]
    assert connector.format.bits == 8
    assert 0 < np.abs(np.subtract(scores(model), expected))[:-6].mean() < 0.02


def test_the_best_of_several_is_chosen(beside):
    model = write_text(beside / "Q4" / "tiny-2B-Q4_0.gguf")
    best_first = [
        "Q4/mmproj-F32.gguf",
        "tiny-2B.mmproj-Q8_0.gguf",
        "mmproj-BF16.gguf",
        "mmproj-model-f16.gguf",
        "MMPROJ-Q8_0.GGUF",
        "mmproj-F32.gguf",
        "mmproj-tiny-2B-tuned-BF16.gguf",
    ]
    for name in (*best_first, "Q5/mmproj-BF16.gguf", "._mmproj-BF16.gguf"):
        write_tower(beside / name)
    write_tower(beside / "mmproj-tiny-2B-BF16.gguf", width=64)
    assert chosen(model) == "mmproj-F32.gguf"
    assert chosen(f"{beside}:Q4_0", "q8_0") == "tiny-2B.mmproj-Q8_0.gguf"
    for name in best_first:
        assert chosen(f"{beside}:Q4_0") == name
        (beside / name).unlink()
    assert chosen(f"{beside}:Q4_0") is None


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"width": 64}, "belongs to another model: it gives embeddings of 64 numbers, and .* 32"),
        ({"kind": "pixtral"}, "its projector type 'pixtral' is not one of .*idefics3"),
        ({"clip.has_vision_encoder": False}, "it has no vision encoder"),
        ({"change": lambda t: t | {"v.new": np.ones(4, np.float32)}}, "it has a tensor v.new"),
        ({"clip.vision.block_count": None}, "'clip.vision.block_count' in its metadata is missing"),
    ],
)
def test_a_file_that_does_not_fit_is_an_error_only_if_named(model, beside, caplog, fault, cause):
    file = write_tower(beside / "mmproj.gguf", **fault)
    with pytest.raises(CheckpointError, match=f"mmproj.gguf: .*{cause}"):
        chosen(model, file)
    assert chosen(model) is None
    assert re.search(f"takes only text.*{cause}", caplog.text)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("a lost tensor", "post_layernorm.bias.* missing"),
        ("a wrong shape", "post_layernorm.bias.* shape"),
        (0, "not a GGUF file"),
        (100, "truncated"),
        (-100, "truncated"),
    ],
)
def test_a_damaged_file_gives_way_to_the_next(model, beside, caplog, fault, cause):
    def change(tensors):
        bias = tensors.pop("v.post_ln.bias")
        if fault != "a lost tensor":
            tensors["v.post_ln.bias"] = bias[:8] if fault == "a wrong shape" else bias
        return tensors

    write_tower(file := beside / "mmproj-BF16.gguf", change=change)
    if isinstance(fault, int):
        file.write_bytes(file.read_bytes()[:fault])
    with pytest.raises(CheckpointError, match=cause):
        LLM(str(model), mmproj=str(file))
    assert chosen(model) is None
    assert re.search(f"takes only text.*mmproj-BF16.gguf.*{cause}", caplog.text)
    write_tower(beside / "mmproj-F32.gguf")
    assert chosen(model) == "mmproj-F32.gguf"


def test_files_in_the_wrong_place_are_named(model, beside, tmp_path, caplog):
    file = write_tower(beside / "mmproj-F16.gguf")
    plain = write_gguf(beside / "plain.gguf")
    write_folder(tmp_path / "folder")
    assert (chosen(plain), caplog.text) == (None, "")
    for given, name, cause in [
        (plain, file, r"plain.gguf lacks a token that marks its images \(<image>"),
        (file, None, "it is an mmproj file, which holds only a vision tower"),
        (model, plain, "plain.gguf: it is not an mmproj file"),
        (model, "Q8_0", "mmproj is 'Q8_0', which is not a file.* It has mmproj-F16.gguf"),
        (write_tower(beside / "alone" / "mmproj.gguf")[:-11], None, "no GGUF model to go with it"),
        (tmp_path / "folder", file, "mmproj is only for GGUF models"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            chosen(given, name)


def test_text_keeps_its_stored_entries_and_towers_share_none(model, beside, tmp_path):
    store = {"kv_transfer_config": transfer_config("disk", path=str(tmp_path / "kv"))}

    def ask():
        with ImageEngine(model, **store, weight_cache=str(tmp_path / "weights")) as engine:
            request = engine.request(TEXT, picture())
            (outputs,) = engine.run(request)
        return request, outputs[0].num_cached_tokens, scores_of(outputs)

    with LLM(model, num_threads=1, **store) as llm:
        llm.generate(TEXT)
        fingerprints = {llm.fingerprint}
    results = []
    for seed in (0, 1, 0):
        write_tower(beside / "mmproj.gguf", seed)
        results.append(ask())
    (request, first_hit, first), (_, other_hit, other), (_, last_hit, last) = results
    assert first_hit >= 32
    assert other_hit <= request.media[0].start
    assert last_hit > request.media[-1].end
    assert first == last != other
    with LLM(model, num_threads=1) as llm:
        assert llm.fingerprint not in fingerprints


def test_a_hub_gives_one_file_and_only_if_it_is_used(hub, monkeypatch, caplog, capsys):
    branch, long = hub.root / "main", {"general.description": "large enough to preview" * 50_000}
    for quant in ("Q4_0", "Q8_0"):
        write_text(branch / f"m-{quant}.gguf")
    write_tower(branch / "mmproj-BF16.gguf", kind="pixtral", **long)
    for seed, width in enumerate(["F16", "Q8_0"]):
        write_tower(branch / f"mmproj-{width}.gguf", seed, **long)
    assert chosen(f"{REPO}:Q8_0", is_enabled=False) is None
    assert (hub.downloads, hub.previews) == (["m-Q8_0.gguf"], [])

    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert chosen(f"{REPO}:Q8_0") is None
    assert "offline mode is on" in caplog.text

    main(["models", "pull", f"{REPO}:Q4_0"])
    assert hub.downloads[1:] == ["m-Q4_0.gguf", "mmproj-F16.gguf"]
    hub.refused.add("mmproj-Q8_0.gguf")
    with pytest.raises(SystemExit):
        main(["models", "pull", f"{REPO}:Q4_0", "--mmproj", "Q8_0"])
    assert "Cannot download mmproj-Q8_0.gguf" in capsys.readouterr().err

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    main(["models", "rm", f"{REPO}:Q4_0"])
    assert chosen(f"{REPO}:Q8_0") == "mmproj-F16.gguf"
    main(["models", "rm", f"{REPO}:Q8_0"])
    assert not list((hub.root.parent / "cache").rglob("*.gguf"))
