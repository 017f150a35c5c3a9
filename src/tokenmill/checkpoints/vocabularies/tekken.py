"""Mistral's `tekken.json`: special tokens, then byte strings by rank, and a pattern to split by."""

import base64
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders

from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.source import Source
from tokenmill.checkpoints.vocabularies.assembly import merges_by_rank, numbered
from tokenmill.checkpoints.vocabularies.byte_level import (
    CHARACTER_OF_BYTE,
    PRE_TOKENIZERS,
    PreTokenizer,
    byte_level,
    split_as,
)
from tokenmill.config.json import read_object
from tokenmill.errors import CheckpointError

logger = logging.getLogger(__name__)

TEKKEN = "tekken.json"
_UNLISTED = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
"""The special tokens of the older files, which do not list them."""


def read_tekken(paths: Sequence[Path], settings: Settings) -> Tokenizer:
    file = _open(paths[0])
    config = file.section("config")
    size, num_special = map(config.count, ("default_vocab_size", "default_num_special_tokens"))
    special = _UNLISTED.split()
    if file.get("special_tokens") is not None:
        special = _ranked(file, "special_tokens", "token_str")
    encoded = _ranked(file, "vocab", "token_bytes")
    if not len(special) <= num_special < size <= num_special + len(encoded):
        raise config.refuse("default_vocab_size", "sizes that fit the file's tokens")
    special += [f"<SPECIAL_{id}>" for id in range(len(special), num_special)]
    try:
        data = [base64.b64decode(token, validate=True) for token in encoded[: size - num_special]]
    except ValueError:
        raise file.refuse("vocab", "tokens in base64") from None
    tokens = [token.decode("latin-1").translate(CHARACTER_OF_BYTE) for token in data]
    ids, merges = numbered(special + tokens), merges_by_rank(tokens)
    tokenizer = byte_level(str(paths[0]), ids, merges, _pre_tokenizer(config))
    tokenizer.add_special_tokens(special)
    return tokenizer


def follow_tekken(tokenizer: Tokenizer, source: Source) -> None:
    """Some of Mistral's tokenizer.json files have Llama 3's pattern in place of the model's own.

    That shows without the large tekken.json, since only Mistral's cuts a word before a capital.
    """
    splitter = tokenizer.pre_tokenizer
    if not isinstance(tokenizer.decoder, decoders.ByteLevel) or (
        splitter and len(splitter.pre_tokenize_str("eBay")) > 1
    ):
        return
    try:
        preset = _pre_tokenizer(_open(source.fetch([TEKKEN]) / TEKKEN).section("config"))
    except CheckpointError as error:
        logger.warning("Splitting text by Mistral's usual pattern. %s", error)
        preset = PRE_TOKENIZERS["tekken"]
    split_as(tokenizer, preset)


def _open(path: Path) -> Settings:
    return Settings(str(path.parent), read_object(path), path.name)


def _pre_tokenizer(config: Settings) -> PreTokenizer:
    pattern = config.text("pattern")
    try:
        Regex(pattern)
    except Exception:  # The library raises nothing more specific.
        raise config.refuse("pattern", "a regular expression") from None
    return replace(PRE_TOKENIZERS["tekken"], patterns=(pattern,))


def _ranked(file: Settings, key: str, field: str) -> list[str]:
    """One field of each entry of a list in which an entry's rank is its place."""
    entries, found = file.get(key), []
    for rank, entry in enumerate(entries if isinstance(entries, list) else [None]):
        text = entry.get(field) if isinstance(entry, dict) and entry.get("rank") == rank else None
        if not isinstance(text, str):
            raise file.refuse(key, f"a list of objects with a {field}, in the order of their ranks")
        found.append(text)
    return found
