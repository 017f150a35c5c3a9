"""A GGUF file's vocabulary, rebuilt as the tokenizer that it was converted from."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tokenizers import AddedToken, Tokenizer, normalizers

from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.vocabularies.assembly import (
    BERT_PAIR,
    ROBERTA_PAIR,
    Merges,
    add_bos_and_eos,
    bpe,
    frame,
    merges_by_rank,
    numbered,
    wordpiece,
)
from tokenmill.checkpoints.vocabularies.byte_level import PRE_TOKENIZERS, byte_level
from tokenmill.checkpoints.vocabularies.sentencepiece import (
    SPACE,
    piece_decoder,
    scored_merges,
    unigram,
)
from tokenmill.checkpoints.vocabularies.spm_file import TokenType

logger = logging.getLogger(__name__)

_NAMED_IDS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
_ENCODER_IDS = {"cls_token": "cls", "sep_token": "seperator", "mask_token": "mask"}  # Sic.
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "eos": 102},
    "t5": {"unknown": 2, "eos": 1},
}

# GGUF keeps one of a model's EOS ids, so llama.cpp recognizes the others by their text.
_EOS_TOKENS = frozenset(
    ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"]
) | {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[EOS]", "[EOT]", "[e~["}
_HARMONY_ENDINGS = frozenset(["<|return|>", "<|call|>"])
"""Where a vocabulary has both, as gpt-oss's does, `<|end|>` only ends one message of a reply."""
_TURN_OPENERS = frozenset(
    ["<|im_start|>", "<start_of_turn>", "<|start_header_id|>", "<|end_header_id|>", "<|turn>"]
)
_MARKER = re.compile(r"<.+>|\[.+\]")
_OTHER_TOKENIZER = "Name its original model with tokenizer=... (--tokenizer)"


class Vocabulary:
    """Reading it is quick. Only `text` builds a tokenizer."""

    def __init__(self, metadata: Settings, *, is_encoder: bool = False) -> None:
        self._is_encoder = is_encoder
        self._names = _NAMED_IDS | _ENCODER_IDS if is_encoder else _NAMED_IDS
        tokens = metadata.items("tokenizer.ggml.tokens", str)
        types = metadata.items("tokenizer.ggml.token_type", int) or [TokenType.NORMAL] * len(tokens)
        if not tokens or len(types) != len(tokens):
            raise metadata.error(f"its vocabulary has {len(tokens)} tokens and {len(types)} types")
        # The converter pads the vocabulary to the embedding table with tokens that have no text.
        size = len(tokens)
        while size > 1 and types[size - 1] == TokenType.UNUSED:
            size -= 1
        self._model = metadata.text("tokenizer.ggml.model")
        if self._model == "bert":
            tokens = list(map(_as_wordpiece, tokens, types))
        self._metadata, self._tokens, self._types = metadata, tokens[:size], types
        declared_ids = _declared_ids(metadata, size, self._names.values())
        ids = _DEFAULT_IDS.get(self._model, {}) | declared_ids
        self._ids = {role: id for role, id in ids.items() if id < size}

        # Fine-tuning tools type some markers as normal tokens, which text would never encode to.
        named = {tokens[id] for id in self._ids.values() if _MARKER.fullmatch(tokens[id])}
        endings = _EOS_TOKENS
        if _HARMONY_ENDINGS.issubset(tokens):
            endings = (endings | _HARMONY_ENDINGS) - {"<|end|>"}
        markers = named | endings | _TURN_OPENERS
        found = [id for id in range(size) if tokens[id] in markers]
        for id in found:
            if types[id] == TokenType.NORMAL:
                types[id] = TokenType.CONTROL
        declared = [id for role, id in self._ids.items() if role in ("eos", "eot", "eom")]
        self.eos_ids = frozenset([*declared, *(id for id in found if tokens[id] in endings)])
        """The ids that end a reply."""

    def text(self) -> TextAssets:
        metadata, tokens, types = self._metadata, self._tokens, self._types
        if self._model == "gpt2":
            tokenizer, usual_bos = self._byte_level()
        elif self._model == "llama":
            tokenizer, usual_bos = self._sentencepiece(), True
        elif self._model == "gemma4":
            tokenizer, usual_bos = self._pieces(self._merges(), has_prefix=False), True
        elif self._model == "bert":
            tokenizer, usual_bos = self._wordpiece(), True
        elif self._model == "t5":
            tokenizer, usual_bos = self._unigram(), False
        else:
            raise metadata.error(
                f"its tokenizer is {self._model!r}; 'gpt2', 'llama', 'gemma4', 'bert' and 't5' are "
                f"supported. {_OTHER_TOKENIZER}"
            )
        whole = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
        strips = self._model == "llama" and _is_phi3(metadata)
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=types[id] != TokenType.USER_DEFINED,
                    normalized=False,
                    lstrip=id == self._ids.get("mask"),
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for id, token in enumerate(tokens)
                if types[id] in whole
            ]
        )
        ids = self._ids
        named = {name: tokens[ids[role]] for name, role in self._names.items() if role in ids}
        if self._is_encoder:
            self._add_frame(tokenizer, named)
            return TextAssets(tokenizer, named, _templates(metadata))
        # Early conversions of Gemma 4 say that it takes no BOS, which llama.cpp overrules too.
        adds_bos = self._model == "gemma4" or self._adds("bos_token", usual_bos)
        add_bos_and_eos(
            tokenizer,
            named.get("bos_token") if adds_bos else None,
            named.get("eos_token") if self._adds("eos_token") else None,
        )
        return TextAssets(tokenizer, named, _templates(metadata))

    def _add_frame(self, tokenizer: Tokenizer, named: Mapping[str, str]) -> None:
        """GGUF does not record how a pair is joined, which follows from the kind of encoder."""
        first = named.get("cls_token", named.get("bos_token"))
        last = named.get("sep_token", named.get("eos_token"))
        if first is None or last is None:
            raise self._metadata.error(
                f"it names no tokens to go around a text. {_OTHER_TOKENIZER}"
            )
        is_modern = self._metadata.get("general.architecture") == "modern-bert"
        pair = BERT_PAIR if self._model == "bert" or is_modern else ROBERTA_PAIR
        frame(tokenizer, "cls $A sep", pair, {"cls": first, "sep": last})

    def _adds(self, what: str, default: bool = False) -> bool:
        return self._metadata.flag(f"tokenizer.ggml.add_{what}", default)

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        """Returns the tokenizer, and whether its kind adds BOS by default."""
        metadata = self._metadata
        name = metadata.optional("tokenizer.ggml.pre", str) or "default"
        if name == "default":
            logger.warning(
                "%s does not name its pre-tokenizer, so GPT-2's is used. If the model has another, "
                "its replies will be worse; convert it again with a current llama.cpp.",
                metadata.source,
            )
            name = "gpt-2"
        if name not in PRE_TOKENIZERS:
            raise metadata.error(f"its pre-tokenizer {name!r} is not known. {_OTHER_TOKENIZER}")
        preset = PRE_TOKENIZERS[name]
        if metadata.flag("tokenizer.ggml.normalizer.nfc"):
            preset = replace(preset, nfc=True)
        # Kimi's is a tiktoken vocabulary, whose ids are its ranks. Not every file lists merges.
        merges = merges_by_rank(self._tokens) if name == "kimi-k2" else self._merges()
        return byte_level(metadata.source, numbered(self._tokens), merges, preset), preset.bos

    def _merges(self) -> Merges:
        if lines := self._metadata.items("tokenizer.ggml.merges", str):
            return [line.partition(" ")[::2] for line in lines]
        raise self._metadata.error("tokenizer.ggml.merges is missing")

    def _wordpiece(self) -> Tokenizer:
        metadata, prefix = self._metadata, "tokenizer.ggml.normalizer."
        return wordpiece(
            self._tokens,
            self._tokens[self._ids.get("unknown", 0)],
            metadata.flag(prefix + "lowercase", True),
            metadata.optional(prefix + "strip_accents", bool),
        )

    def _unigram(self) -> Tokenizer:
        table = self._metadata.items("tokenizer.ggml.precompiled_charsmap", int)
        return unigram(
            self._metadata.source,
            list(zip(self._tokens, self._scores(), strict=False)),
            self._ids.get("unknown", 0),
            bytes(value % 256 for value in table),  # They may be signed.
            has_prefix=self._adds("space_prefix", True),
        )

    def _scores(self) -> list[float]:
        scores, size = self._metadata.items("tokenizer.ggml.scores", float), len(self._types)
        if len(scores) != size:
            raise self._metadata.error(f"its vocabulary has {size} tokens and {len(scores)} scores")
        return scores

    def _sentencepiece(self) -> Tokenizer:
        tokens, types, scores = self._tokens, self._types, self._scores()
        normal = {
            text: scores[id] for id, text in enumerate(tokens) if types[id] == TokenType.NORMAL
        }
        return self._pieces(scored_merges(normal), has_prefix=self._adds("space_prefix", True))

    def _pieces(self, merges: Merges, *, has_prefix: bool) -> Tokenizer:
        """BPE over whole characters, with a mark for each space, and bytes for what is unknown."""
        tokenizer = bpe(
            self._metadata.source,
            numbered(self._tokens),
            merges,
            unk_token=self._tokens[self._ids.get("unknown", 0)],
            fuse_unk=True,
            byte_fallback=True,
        )
        prefix = [normalizers.Prepend(SPACE)] if has_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        tokenizer.decoder = piece_decoder(has_prefix=has_prefix)
        return tokenizer


def _is_phi3(metadata: Settings) -> bool:
    """Its added tokens swallow the white space after them, which GGUF does not record."""
    names = (metadata.optional(f"general.{key}", str) or "" for key in ("architecture", "name"))
    return any(re.search(r"\bphi[- _]?3", name, re.IGNORECASE) for name in names)


def _as_wordpiece(token: str, kind: int) -> str:
    """The converter marks the start of a word, where WordPiece marks the pieces after it."""
    if token.startswith(SPACE):
        return token[1:]
    return f"##{token}" if kind == TokenType.NORMAL and not _MARKER.fullmatch(token) else token


def _declared_ids(metadata: Settings, size: int, roles: Iterable[str]) -> dict[str, int]:
    ids = {}
    for role in (*roles, "eot", "eom"):
        id = metadata.optional(f"tokenizer.ggml.{role}_token_id", int)
        if id is not None and 0 <= id < size:
            ids[role] = id
        elif id is not None and role == "eos":
            raise metadata.error(f"its EOS token {id} is outside its vocabulary of {size}")
    return ids


def _templates(metadata: Settings) -> dict[str, str]:
    prefix = "tokenizer.chat_template"
    keys = [key for key in metadata.values if key == prefix or key.startswith(f"{prefix}.")]
    return {key[len(prefix) + 1 :] or "default": metadata.text(key) for key in keys}
