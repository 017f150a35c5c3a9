"""Kimi's tokenizer, from its `tiktoken.model` and from GGUF."""

import base64
import json
import re

import pytest

from tests.support.small_models import (
    AWKWARD_TEXTS,
    CONFIG,
    small_tokenizer,
    write_folder,
    write_gguf,
    write_json,
)
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import CheckpointError

SETTINGS = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
}
PIECES = ["漢字", "Hello", "World's", " the", "中", "。", "123", "4", " ", " (\n", "def", "\n\n"]


def tokens():
    return list(json.loads(small_tokenizer())["model"]["vocab"])[4:]


def ranks():
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for rank, token in enumerate(tokens())}


def by_definition(piece, ranks):
    """Join the neighbours of the lowest rank, until no two make a token."""
    parts = [piece] if piece in ranks else [bytes([byte]) for byte in piece]
    while joins := [
        (ranks[joined], at)
        for at in range(len(parts) - 1)
        if (joined := parts[at] + parts[at + 1]) in ranks
    ]:
        _, at = min(joins)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [ranks[part] for part in parts]


def kimi(folder, edit=str, **settings):
    write_folder(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    lines = [f"{base64.b64encode(data).decode()} {rank}\n" for data, rank in ranks().items()]
    (folder / "tiktoken.model").write_text(edit("".join(lines)))
    added = {0: "[BOS]", 1: "[EOS]", 6: "<think>"}
    declared = {
        str(len(lines) + offset): {"content": text, "special": offset < 6, "normalized": False}
        for offset, text in added.items()
    }
    settings = SETTINGS | {"added_tokens_decoder": declared} | settings
    write_json(folder / "tokenizer_config.json", settings)
    return open_checkpoint(str(folder)).text


def from_gguf(folder):
    values = {"pre": "kimi-k2", "merges": None, "tokens": tokens(), "token_type": None}
    values |= {"bos_token_id": None, "eos_token_id": None}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return open_checkpoint(
        str(write_gguf(folder / "m.gguf", metadata=metadata, config=CONFIG))
    ).text


@pytest.mark.parametrize("read", [kimi, from_gguf])
def test_text_gets_the_ids_that_the_ranks_define(tmp_path, read):
    tokenizer, known = read(tmp_path).tokenizer, ranks()
    text = "".join(PIECES)
    spans = [span for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    assert [text[start:end] for start, end in spans] == PIECES
    words = re.findall(r" ?[a-z]+", " ".join(AWKWARD_TEXTS))
    assert any(1 < len(by_definition(word.encode(), known)) < len(word) for word in words)
    for piece in [*PIECES, *words]:
        assert tokenizer.encode(piece).ids == by_definition(piece.encode(), known)


def test_special_tokens_keep_their_ids_across_the_gaps(tmp_path):
    text, first = kimi(tmp_path), len(tokens())
    ids = text.tokenizer.encode(f"[EOS]<think><|reserved_token_{first + 2}|>").ids
    assert ids == [first + 1, first + 6, first + 2]
    assert text.tokenizer.decode(ids) == "<think>"
    assert text.special_tokens == {"bos_token": "[BOS]", "eos_token": "[EOS]"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"auto_map": {"AutoTokenizer": ["other.TikTokenTokenizer", None]}}, "'auto_map'"),
        ({"edit": lambda text: text.replace(" 1\n", " 2\n")}, "line 2"),
        ({"edit": lambda text: "<html> 0\n"}, "line 1"),
        ({"added_tokens_decoder": {"9999": {"content": "[BOS]"}}}, "cannot have the id 9999"),
    ],
)
def test_refusals(tmp_path, options, cause):
    with pytest.raises(CheckpointError, match=cause):
        kimi(tmp_path, **options)
