"""Kimi's `tiktoken.model`: a line for each token, with its bytes in base64 and its rank."""

import base64
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.vocabularies.assembly import merges_by_rank, numbered
from tokenmill.checkpoints.vocabularies.byte_level import (
    CHARACTER_OF_BYTE,
    PRE_TOKENIZERS,
    byte_level,
)
from tokenmill.errors import CheckpointError
from tokenmill.files import read_text

_MODULES = ("tokenization_kimi", "tokenization_moonshot")
_NUM_SPECIAL_IDS = 256


def read_kimi(paths: Sequence[Path], settings: Settings) -> Tokenizer:
    """The class is code in the model's repository, and only that code has the pattern that splits
    text. It is never run, so a class of the same name from another module is refused."""
    origin = str(settings.get("auto_map"))
    if not any(f"{module}." in origin for module in _MODULES):
        raise settings.refuse("auto_map", f"the class in {' or '.join(_MODULES)}")
    tokens = _read_ranks(paths[0])
    merges, declared = merges_by_rank(tokens), settings.section("added_tokens_decoder")
    reserved = []
    for id in range(len(tokens), len(tokens) + _NUM_SPECIAL_IDS):
        if declared.get(str(id)) is None:
            reserved.append(f"<|reserved_token_{id}|>")
            tokens.append(reserved[-1])
        else:
            tokens.append(declared.section(str(id)).text("content"))
    ids = numbered(tokens)
    for key in declared.values:
        if str(ids.get(text := declared.section(key).text("content"))) != key:
            raise CheckpointError(
                f"{paths[0]} has {len(tokens) - _NUM_SPECIAL_IDS} tokens, so {text!r} cannot have "
                f"the id {key} that the tokenizer's settings give it. Fetch both files again."
            )
    tokenizer = byte_level(str(paths[0]), ids, merges, PRE_TOKENIZERS["kimi-k2"])
    tokenizer.add_special_tokens(reserved)
    return tokenizer


def _read_ranks(path: Path) -> list[str]:
    """The tokens in the order of their ranks, spelled as byte-level BPE spells them."""
    tokens: list[str] = []
    for number, line in enumerate(read_text(path).rstrip().split("\n"), 1):
        encoded, _, rank = line.strip().partition(" ")
        try:
            data = base64.b64decode(encoded, validate=True)
        except ValueError:
            data = b""
        if not data or rank != str(len(tokens)):
            raise CheckpointError(
                f"{path}, line {number}: {line!r:.80} is not a token in base64 and the rank "
                f"{len(tokens)}."
            )
        tokens.append(data.decode("latin-1").translate(CHARACTER_OF_BYTE))
    return tokens
