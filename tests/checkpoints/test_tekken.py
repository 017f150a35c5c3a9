"""Mistral's `tekken.json`, alone and beside a tokenizer.json."""

import base64

import pytest
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.checkpoints.test_tiktoken import ranks
from tests.support.small_models import AWKWARD_TEXTS, write_json
from tokenmill.checkpoints import open_checkpoint
from tokenmill.checkpoints.vocabularies.byte_level import PRE_TOKENIZERS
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


def test_its_pattern_overrules_that_of_tokenizer_json(folder):
    def pieces():
        split = open_checkpoint(str(folder)).text.tokenizer.pre_tokenizer.pre_tokenize_str
        return [piece for piece, _ in split("'the12")]

    assert pieces() == ["'t", "he", "12"]
    write_json(folder / "tekken.json", tekken())
    assert pieces() == ["'the", "1", "2"]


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
