"""Mistral's `tekken.json`, alone and beside a tokenizer.json."""

import base64

import pytest
from tokenizers import Tokenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.checkpoints.test_tiktoken import ranks
from tests.support.small_models import AWKWARD_TEXTS, write_folder, write_json
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.source import Folder
from tokenmill.checkpoints.vocabularies.byte_level import PRE_TOKENIZERS, split_as
from tokenmill.checkpoints.vocabularies.classes import find_class
from tokenmill.errors import CheckpointError

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[THINK]"]


def tekken(**changes):
    config = {"default_vocab_size": len(ranks()) + 25 - 3, "default_num_special_tokens": 25}
    return {
        "config": config | {"pattern": PRE_TOKENIZERS["tekken"].patterns[0]},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for token, rank in ranks().items()
        ],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(SPECIAL)],
    } | changes


def alone(folder, contents):
    for file in folder.glob("*token*"):
        file.unlink()
    write_json(folder / "tekken.json", contents)
    return open_checkpoint(str(folder)).text


def test_the_ids_are_those_of_transformers_after_bos(folder):
    ours = alone(folder, tekken())
    theirs = MistralConverter(str(folder / "tekken.json")).converted()
    assert ours.tokenizer.get_vocab() == theirs.get_vocab()
    assert ours.special_tokens["eos_token"] == "</s>"
    for text in [*AWKWARD_TEXTS, "[INST]The 'Fox' 1234[THINK]<SPECIAL_20></s>"]:
        ids = ours.tokenizer.encode(text).ids
        assert ids == [1, *theirs.encode(text).ids]
        assert ours.tokenizer.decode(ids[1:], skip_special_tokens=False) == text


def test_an_older_file_has_the_usual_special_tokens(folder):
    tokenizer = alone(folder, tekken(special_tokens=None)).tokenizer
    assert tokenizer.encode("[TOOL_CALLS][SYSTEM_PROMPT]<SPECIAL_20>").ids == [1, 9, 17, 20]


def pieces(model):
    split = open_checkpoint(str(model)).text.tokenizer.pre_tokenizer.pre_tokenize_str
    return [piece for piece, _ in split("'the12")]


def test_its_pattern_overrules_that_of_tokenizer_json(folder):
    assert pieces(folder) == ["'t", "he", "12"]
    write_json(folder / "tekken.json", tekken())
    assert pieces(folder) == ["'the", "1", "2"]
    write_json(folder / "tekken.json", tekken(config={"pattern": "e"}))
    assert pieces(folder) == ["'th", "e", "12"]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"vocab": tekken()["vocab"][1:]}, "vocab"),
        ({"vocab": tekken()["vocab"][:9]}, "default_vocab_size"),
        ({"vocab": [{"rank": 0, "token_bytes": "?"}, *tekken()["vocab"][1:]]}, "vocab"),
        ({"special_tokens": "<s>"}, "special_tokens"),
        ({"config": tekken()["config"] | {"pattern": "("}}, "pattern"),
    ],
)
def test_a_damaged_file_is_refused_by_key(folder, changes, key):
    with pytest.raises(CheckpointError, match=f"'{key}' in tekken.json"):
        alone(folder, tekken(**changes))


def test_a_tokenizer_json_that_splits_as_mistral_does_needs_no_tekken_json(hub):
    write_folder(branch := hub.root / "main")
    tokenizer = Tokenizer.from_file(str(branch / "tokenizer.json"))
    split_as(tokenizer, PRE_TOKENIZERS["tekken"])
    tokenizer.save(str(branch / "tokenizer.json"))
    write_json(branch / "tekken.json", tekken())
    assert pieces("owner/model") == ["'the", "1", "2"]
    assert "tekken.json" not in hub.downloads


def test_a_model_that_was_cached_without_its_tekken_json_loads_offline(hub, monkeypatch, caplog):
    write_folder(branch := hub.root / "main")
    write_json(branch / "tekken.json", tekken())
    expected = pieces("owner/model")
    (cached,) = hub.root.parent.rglob("snapshots/*/tekken.json")
    cached.unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pieces("owner/model") == expected
    assert "offline mode" in caplog.text


def test_a_tekken_json_that_git_lfs_has_not_fetched_does_not_stop_the_model(folder):
    (folder / "tekken.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert pieces(folder) == ["'the", "1", "2"]


def test_the_files_of_a_named_class_come_before_it(tmp_path):
    def chosen(*files):
        return find_class(Folder("model", tmp_path, frozenset(files)), "LlamaTokenizer").files

    assert chosen("tekken.json") == ("tekken.json",)
    assert chosen("tekken.json", "tokenizer.model") == ("tokenizer.model",)
