"""A GGUF file's vocabulary, rebuilt as the tokenizer that it was converted from."""

import logging
import re
from dataclasses import dataclass
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.checkpoints.settings import Settings

logger = logging.getLogger(__name__)


class _TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class _PreTokenizer:
    """How byte-level BPE splits text before it merges. GGUF stores only a name for this."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """A piece that is in the vocabulary is used as it is."""
    nfc: bool = False
    bos: bool = False
    """Whether BOS is added when the file does not say."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 granite-docling": _PreTokenizer((_GPT2,)),
        "mpt olmo": _PreTokenizer((_GPT2,), nfc=True),
        "smollm starcoder refact": _PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _PreTokenizer((_gpt4(r"\p{N}{1,3}"),), True, bos=True),
        "smaug-bpe": _PreTokenizer((_gpt4(r"\p{N}{1,3}"),), True),
        "dbrx": _PreTokenizer((_gpt4(r"\p{N}{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((_gpt4(r"\p{N}"),), nfc=True),
        "tekken pixtral": _PreTokenizer((_cased(r"\p{N}"),), True, bos=True),
        "gpt-4o": _PreTokenizer((_cased(r"\p{N}{1,3}", f"{_CONTRACTION}?"),), True),
    }.items()
    for name in names.split()
}

_NAMED_IDS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}

# GGUF keeps one of a model's EOS ids, so llama.cpp recognizes the others by their text.
_EOS_TOKENS = frozenset(
    ["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"]
) | {"<end_of_turn>", "<eos>"}


def load_vocabulary(metadata: Settings) -> tuple[TextAssets, frozenset[int]]:
    """Returns the text assets and the ids that end a reply."""
    tokens = metadata.items("tokenizer.ggml.tokens", str)
    kinds = metadata.items("tokenizer.ggml.token_type", int) or [_TokenType.NORMAL] * len(tokens)
    if not tokens or len(kinds) != len(tokens):
        raise metadata.error(f"its vocabulary has {len(tokens)} tokens and {len(kinds)} types")
    # The converter pads the vocabulary to the embedding table with tokens that have no text.
    size = len(tokens)
    while size > 1 and kinds[size - 1] == _TokenType.UNUSED:
        size -= 1
    tokens = tokens[:size]

    model = metadata.text("tokenizer.ggml.model")
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    ids = defaults | _declared_ids(metadata, size)
    ids = {role: id for role, id in ids.items() if id < size}
    if model == "gpt2":
        tokenizer, bos = _byte_level(metadata, tokens)
    elif model == "llama":
        tokenizer, bos = _sentencepiece(metadata, tokens, kinds, ids.get("unknown", 0)), True
    else:
        raise metadata.error(f"its tokenizer is {model!r}; 'gpt2' and 'llama' are supported")

    whole = {_TokenType.UNKNOWN, _TokenType.CONTROL, _TokenType.USER_DEFINED}
    added = [id for id in range(size) if kinds[id] in whole]
    strips = model == "llama" and _is_phi3(metadata)
    tokenizer.add_tokens(
        [
            AddedToken(
                tokens[id],
                special=kinds[id] != _TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and tokens[id] not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for id in added
        ]
    )
    _add_post_processor(metadata, tokenizer, tokens, ids, bos)
    special_tokens = {name: tokens[ids[role]] for name, role in _NAMED_IDS.items() if role in ids}
    eos_ids = {ids[role] for role in ("eos", "eot", "eom") if role in ids}
    eos_ids.update(id for id in added if tokens[id] in _EOS_TOKENS)
    return TextAssets(tokenizer, special_tokens, _templates(metadata)), frozenset(eos_ids)


def _is_phi3(metadata: Settings) -> bool:
    """Its added tokens swallow the white space after them, which GGUF does not record."""
    names = (metadata.optional(f"general.{key}", str) or "" for key in ("architecture", "name"))
    return any(re.search(r"\bphi[- _]?3", name, re.IGNORECASE) for name in names)


def _declared_ids(metadata: Settings, size: int) -> dict[str, int]:
    ids = {}
    for role in (*_NAMED_IDS.values(), "eot", "eom"):
        id = metadata.optional(f"tokenizer.ggml.{role}_token_id", int)
        if id is not None and 0 <= id < size:
            ids[role] = id
        elif id is not None and role == "eos":
            raise metadata.error(f"its EOS token {id} is outside its vocabulary of {size}")
    return ids


def _bpe(
    metadata: Settings, tokens: list[str], merges: list[tuple[str, str]], **options: bool | str
) -> Tokenizer:
    try:
        return Tokenizer(BPE(dict(zip(tokens, range(len(tokens)), strict=True)), merges, **options))
    except Exception as error:  # The library raises nothing more specific.
        raise metadata.error(f"its vocabulary is damaged ({error})") from error


def _byte_level(metadata: Settings, tokens: list[str]) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether its kind adds BOS by default."""
    name = metadata.optional("tokenizer.ggml.pre", str) or "default"
    if name == "default":
        logger.warning(
            "%s does not name its pre-tokenizer, so GPT-2's is used. If the model has another, "
            "its replies will be worse; convert it again with a current llama.cpp.",
            metadata.source,
        )
        name = "gpt-2"
    if name not in _PRE_TOKENIZERS:
        known = ", ".join(_PRE_TOKENIZERS)
        raise metadata.error(f"its pre-tokenizer {name!r} is not one of {known}")
    preset = _PRE_TOKENIZERS[name]
    merges = [merge.partition(" ")[::2] for merge in metadata.items("tokenizer.ggml.merges", str)]
    if not merges:
        raise metadata.error("tokenizer.ggml.merges is missing")
    tokenizer = _bpe(metadata, tokens, merges, ignore_merges=preset.ignore_merges)
    if preset.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in preset.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, preset.bos


def _sentencepiece(
    metadata: Settings, tokens: list[str], kinds: list[int], unknown: int
) -> Tokenizer:
    """SentencePiece joins the neighbours that make the best-scored piece, leftmost first."""
    scores = metadata.items("tokenizer.ggml.scores", float)
    if len(scores) != len(kinds):
        raise metadata.error(f"its vocabulary has {len(kinds)} tokens and {len(scores)} scores")
    pieces = {
        token: scores[id] for id, token in enumerate(tokens) if kinds[id] == _TokenType.NORMAL
    }
    # Runs of spaces share one score. A longer left side first makes them grow from the left.
    ranked = sorted(
        (-score, -cut, piece)
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    merges = [(piece[:-cut], piece[-cut:]) for _, cut, piece in ranked]
    tokenizer = _bpe(
        metadata, tokens, merges, unk_token=tokens[unknown], fuse_unk=True, byte_fallback=True
    )
    encode: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decode = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.optional("tokenizer.ggml.add_space_prefix", bool) is not False:
        encode.insert(0, normalizers.Prepend("▁"))
        decode.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encode)
    tokenizer.decoder = decoders.Sequence(decode)
    return tokenizer


def _add_post_processor(
    metadata: Settings, tokenizer: Tokenizer, tokens: list[str], ids: dict[str, int], bos: bool
) -> None:
    declared = metadata.optional("tokenizer.ggml.add_bos_token", bool)
    bos = bos if declared is None else declared
    eos = metadata.optional("tokenizer.ggml.add_eos_token", bool)
    before = ["bos"] if bos and "bos" in ids else []
    after = ["eos"] if eos and "eos" in ids else []
    if before or after:
        tokenizer.post_processor = TemplateProcessing(
            single=[*before, "$A", *after],
            pair=[*before, "$A", *after, *before, "$B", *after],
            special_tokens=[
                {"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]}
                for role in before + after
            ],
        )


def _templates(metadata: Settings) -> dict[str, str]:
    prefix = "tokenizer.chat_template"
    keys = [key for key in metadata.values if key == prefix or key.startswith(f"{prefix}.")]
    return {key[len(prefix) + 1 :] or "default": metadata.text(key) for key in keys}
