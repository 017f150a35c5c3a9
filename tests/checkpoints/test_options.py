"""`tokenizer`, `hf_overrides`, `download_dir` and `hf_token`."""

import logging
import shutil

import numpy as np
import pytest

from tests.support.adapters import llama_modules, write_adapter
from tests.support.connectors import transfer_config
from tests.support.sentencepiece import sentencepiece_tokenizer
from tests.support.small_models import CONFIG, write_folder, write_gguf, write_json
from tokenmill import LLM, EngineArgs, LoRARequest, SamplingParams
from tokenmill.checkpoints.overrides import overridden
from tokenmill.checkpoints.settings import Settings
from tokenmill.engine.options import checkpoint_options
from tokenmill.errors import CheckpointError, ConfigError
from tokenmill.models.families.gemma import Gemma3
from tokenmill.models.registry import open_supported
from tokenmill.models.rotary import read_rotary

REPO, TOKEN = "owner/model", "hf_member"
PROMPT = list(range(10, 50))
YARN = {"rope_type": "yarn", "factor": 4.0}


def open_with(model, **options):
    args = EngineArgs(model, **options)
    return open_supported(args.model, args.revision, args.load_format, checkpoint_options(args))


def start(model, **options):
    return LLM(model, num_threads=1, kv_cache_memory_bytes=2**20, **options)


def ask(llm, **request):
    """The tokens that came from a cache, and the reply."""
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2)
    (output,) = llm.generate([PROMPT], params, use_tqdm=False, **request)
    return output.num_cached_tokens, output.outputs


def run(model, **options):
    with start(model, **options) as llm:
        return ask(llm)


def test_another_tokenizer_brings_its_template_and_its_eos(folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    write_json(
        base / "tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": "{{1}}"}
    )
    (folder / "tokenizer.json").unlink()
    gguf = write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "new"})
    for model in (folder, gguf):
        with pytest.raises(CheckpointError, match="--tokenizer"):
            open_with(model)
        checkpoint = open_with(model, tokenizer=base)
        assert checkpoint.text.chat_templates == {"default": "{{1}}"}
        assert checkpoint.eos_token_ids == {2, 3}
    assert open_with(folder, tokenizer=base, load_format="dummy").eos_token_ids == {2, 3}
    for wrong, message in (
        (base / "tokenizer.json", "Give its folder"),
        ("./none", "The tokenizer"),
    ):
        with pytest.raises(CheckpointError, match=message):
            open_with(folder, tokenizer=wrong)


def test_a_gguf_file_needs_no_vocabulary_beside_a_tokenizer(folder, tmp_path):
    absent = {f"tokenizer.ggml.{key}": None for key in ("model", "tokens", "token_type", "merges")}
    gguf = write_gguf(tmp_path / "m.gguf", metadata=absent)
    assert open_with(gguf, tokenizer=folder).eos_token_ids == {2}
    assert open_with(gguf, skip_tokenizer_init=True).eos_token_ids == {2}


def test_the_config_beside_a_tokenizer_decides_on_its_class(folder, tmp_path):
    base = tmp_path / "base"
    write_folder(base, model_type="mistral")
    (base / "tokenizer.json").write_text(sentencepiece_tokenizer().to_str(), encoding="utf-8")
    write_json(base / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    own, lent = open_with(base).text, open_with(folder, tokenizer=base).text
    assert lent.tokenizer.encode("</s>a").ids == own.tokenizer.encode("</s>a").ids


def test_a_tokenizer_that_is_too_large_gets_a_warning(folder, tmp_path, caplog):
    write_folder(tmp_path / "small", vocab_size=299)
    open_with(folder, tokenizer=tmp_path / "small")
    assert not caplog.text
    open_with(tmp_path / "small", tokenizer=folder)
    assert "has 300 tokens, but the model has 299" in caplog.text


def test_a_model_may_be_named_as_its_own_tokenizer(tmp_path):
    gguf = write_gguf(tmp_path / "m.gguf")
    assert open_with(gguf, tokenizer=gguf).text.special_tokens["eos_token"] == "</s>"


def test_the_fingerprint_follows_the_tokenizer(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    write_json(other / "tokenizer_config.json", {"eos_token": "</s>", "pad_token": "ab"})
    with start(folder, tokenizer=folder) as own, start(folder, tokenizer=other) as llm:
        assert own.fingerprint != llm.fingerprint


def test_a_tokenizer_has_a_revision_and_costs_no_weights(hub, folder):
    for branch in ("main", "v2"):
        write_folder(hub.root / branch)
        (hub.root / branch / "chat_template.jinja").write_text(branch)

    def template(model, **options):
        return open_with(model, **options).text.chat_templates["default"]

    assert template(folder, tokenizer=REPO) == "main"
    assert template(folder, tokenizer=REPO, revision="v2") == "v2"
    assert "model.safetensors" not in hub.downloads
    assert template(REPO, tokenizer_revision="v2") == "v2"
    assert template(REPO, revision="v2", tokenizer_revision="main") == "main"


def test_overrides_replace_objects_but_merge_the_text_config():
    config = {"id2label": {"0": "a", "1": "b"}, "text_config": {"a": 1, "b": {"c": 2, "d": 3}}}
    overrides = {"id2label": {"0": "z"}, "text_config": {"b": {"c": 4}}, "new": None}
    assert overridden(config, overrides) == overrides | {
        "text_config": {"a": 1, "b": {"c": 4, "d": 3}}
    }


@pytest.mark.parametrize(
    "own",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2.0}},
    ],
    ids=["Transformers 4", "Transformers 5"],
)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, YARN),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, YARN | {"rope_theta": 9.0}),
        ({"rope_theta": 9.0}, {"rope_theta": 9.0, "rope_type": "linear", "factor": 2.0}),
        ({"rope_scaling": None}, {}),
    ],
)
def test_rotary_overrides_hold_in_either_spelling(own, overrides, meant):
    ours, expected = (
        read_rotary(Settings("", {"max_position_embeddings": 64, **config}), 16).spec
        for config in (overridden(own, overrides), {"rope_parameters": {"rope_theta": 500} | meant})
    )
    assert np.array_equal(ours.frequencies, expected.frequencies)
    assert ours.magnitude == expected.magnitude


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_theta": 9.0},
        {"rope_scaling": None},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    ],
)
def test_rotary_overrides_reach_the_global_layers_of_gemma_3(overrides):
    scaling = {"rope_type": "linear", "factor": 8.0}
    by_kind = {"full_attention": scaling | {"rope_theta": 500.0}, "sliding_attention": {}}
    old, new = (
        Gemma3(Settings("", overridden(CONFIG | own, overrides)), None).rope.spec
        for own in ({"rope_theta": 500.0, "rope_scaling": scaling}, {"rope_parameters": by_kind})
    )
    assert np.array_equal(old.frequencies, new.frequencies)
    assert old.magnitude == new.magnitude


def test_overrides_come_before_the_architecture_is_checked(tmp_path):
    write_folder(tmp_path, architectures=["MyOwnForCausalLM"])
    overrides = {"architectures": ("LlamaForCausalLM",), "eos_token_id": 7}
    assert open_with(tmp_path, hf_overrides=overrides).eos_token_ids == {2, 7}
    overrides = {"max_position_embeddings": 9, "eos_token_id": 7}
    gguf = open_with(write_gguf(tmp_path / "m.gguf"), hf_overrides=overrides)
    assert (gguf.config["max_position_embeddings"], gguf.eos_token_ids) == (9, {2, 3, 7})


def test_only_overrides_that_change_the_config_miss_stored_blocks(folder, tmp_path):
    disk = {"kv_transfer_config": transfer_config("disk", path=str(tmp_path / "kv"))}
    _, plain = run(folder, **disk)
    cached, changed = run(folder, hf_overrides={"rope_theta": 50.0}, **disk)
    assert (cached, changed == plain) == (0, False)
    assert run(folder, hf_overrides={"rope_theta": 50.0}, **disk) == (32, changed)
    assert run(folder, hf_overrides={"rope_theta": CONFIG["rope_theta"]}, **disk) == (32, plain)
    assert run(folder, **disk) == (32, plain)


def test_an_adapter_on_the_embedding_hits_only_its_own_stored_blocks(folder, tmp_path):
    table = {"model.embed_tokens": (CONFIG["hidden_size"], CONFIG["vocab_size"])}
    first, second = (
        LoRARequest(f"a{seed}", seed, write_adapter(tmp_path / f"a{seed}", table, seed=seed))
        for seed in (1, 2)
    )
    disk = {"kv_transfer_config": transfer_config("disk", path=str(tmp_path / "kv"))}
    with start(folder, enable_lora=True, **disk) as llm:
        (_, plain), (cached, adapted) = ask(llm), ask(llm, lora_request=first)
    assert (cached, adapted == plain) == (0, False)
    with start(folder, enable_lora=True, **disk) as llm:
        assert ask(llm, lora_request=second)[0] == 0
        assert (ask(llm, lora_request=first), ask(llm)) == ((32, adapted), (32, plain))


def test_a_worker_process_gets_every_option(hub, folder, tmp_path, monkeypatch, capfd, caplog):
    write_folder(hub.root / "main")
    (hub.root / "main/tokenizer.json").unlink()
    write_adapter(hub.root / "main", llama_modules(CONFIG))
    write_folder(tmp_path / "edited", rope_theta=50.0)
    hub.token, hub.has_workers = TOKEN, True
    monkeypatch.setenv("TOKENMILL_USAGE_RECORD", str(tmp_path / "usage"))
    caplog.set_level(logging.DEBUG, "tokenmill")
    options = {"tokenizer": folder, "hf_overrides": {"rope_theta": 50.0}, "enable_lora": True}
    options |= {"download_dir": tmp_path / "downloads", "hf_token": f"{TOKEN}\n"}
    with start(REPO, distributed_executor_backend="mp", **options) as llm:
        plain, adapted = ask(llm), ask(llm, lora_request=LoRARequest("a", 1, REPO))
        shown = repr(llm.args) + repr(checkpoint_options(llm.args))
    assert run(tmp_path / "edited") == plain != adapted
    assert (tmp_path / "downloads/models--owner--model").is_dir()
    assert not (tmp_path / "cache").exists()
    assert (
        TOKEN
        not in shown + caplog.text + str(capfd.readouterr()) + (tmp_path / "usage").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize("split", ["data_parallel_size", "pipeline_parallel_size"])
def test_every_replica_and_stage_gets_the_overrides(folder, tmp_path, split):
    write_folder(tmp_path / "edited", rope_theta=50.0)
    (folder / "tokenizer.json").unlink()
    options = {"tokenizer": tmp_path / "edited", "hf_overrides": {"rope_theta": 50.0}, split: 2}
    prompts = [[first, *PROMPT] for first in range(8)]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2)
    with start(folder, **options) as llm, start(tmp_path / "edited") as edited:
        ours, expected = (each.generate(prompts, params, use_tqdm=False) for each in (llm, edited))
    assert [output.outputs for output in ours] == [output.outputs for output in expected]


def test_the_token_may_be_the_users_own_or_none(hub, monkeypatch):
    write_folder(hub.root / "main")
    hub.token = TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(CheckpointError, match="is gated"):
        open_with(REPO, hf_token=False)
    assert open_with(REPO, hf_token=True).tensors


def test_modelscope_downloads_into_the_download_dir(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_USE_MODELSCOPE", "1")
    write_folder(hub.root / "master")
    assert open_with(REPO, download_dir=tmp_path / "own").source.folder.is_relative_to(
        tmp_path / "own"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hf_token": f"{TOKEN}\nmore"}, "hf_token must be printable"),
        ({"hf_token": f"“{TOKEN}”"}, "hf_token must be printable"),
        ({"hf_token": TOKEN.encode()}, "hf_token must be a string"),
        ({"hf_overrides": {"dtype": np.float16}}, "hf_overrides must hold only JSON"),
        ({"hf_overrides": lambda config: config}, "hf_overrides must be a mapping"),
        ({"download_dir": "a\0"}, "download_dir"),
    ],
)
def test_a_bad_value_is_named_without_the_token(folder, options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        open_with(folder, **options)
    assert TOKEN not in str(caught.value)
