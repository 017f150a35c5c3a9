"""Transformers' tokenizer classes, each of which makes a tokenizer of its own vocabulary files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import Tokenizer

from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.source import Source
from tokenmill.checkpoints.vocabularies import sentencepiece, tekken, tiktoken
from tokenmill.checkpoints.vocabularies.assembly import (
    BERT_PAIR,
    ROBERTA_PAIR,
    add_bos_and_eos,
    frame,
    wordpiece,
)
from tokenmill.checkpoints.vocabularies.byte_level import PRE_TOKENIZERS, byte_level
from tokenmill.config.json import JsonObject, read_object
from tokenmill.errors import CheckpointError
from tokenmill.files import read_text

GENERIC = "TokenizersBackend"
LLAMA = "LlamaTokenizer"

_Read = Callable[[Sequence[Path], Settings], Tokenizer]


@dataclass(frozen=True)
class TokenizerClass:
    files: tuple[str, ...]
    read: _Read
    """From those files and the tokenizer's settings. It leaves added tokens to its caller."""
    special_tokens: JsonObject = field(default_factory=dict)
    """Those that the settings need not name."""
    pair: str | None = None
    """An encoder's template for two texts. Other models get BOS and EOS as the settings say."""
    normalizes_added_tokens: bool = True
    """False where the normalizer adds a prefix, which would become part of such a token."""

    def complete(self, settings: JsonObject) -> JsonObject:
        """The settings as this class takes them."""
        settings, added = {**self.special_tokens, **settings}, settings.get("added_tokens_decoder")
        if self.normalizes_added_tokens or not isinstance(added, dict):
            return settings
        raw = {id: t | {"normalized": False} if type(t) is dict else t for id, t in added.items()}
        return {**settings, "added_tokens_decoder": raw}

    def add_frame(self, tokenizer: Tokenizer, settings: Settings, named: Mapping[str, str]) -> None:
        """`named` holds the special tokens, which `tokenizer` must have by now."""
        if self.pair is None:
            ends = ("bos_token", "eos_token")
            bos, eos = (named.get(end) if settings.flag(f"add_{end}") else None for end in ends)
            add_bos_and_eos(tokenizer, bos, eos)
            return
        for name in {"cls_token", "sep_token"} - named.keys():
            raise settings.refuse(name, "a token")
        tokens = {"cls": named["cls_token"], "sep": named["sep_token"]}
        frame(tokenizer, "cls $A sep", self.pair, tokens)


def _read_wordpiece(paths: Sequence[Path], settings: Settings) -> Tokenizer:
    # A token's id is its line's number, and tokens such as U+2028 would end a line for splitlines.
    tokens = [line.rstrip(" \t") for line in read_text(paths[0]).rstrip(" \t\n").split("\n")]
    named = settings.get("unk_token")
    unknown = named.get("content") if isinstance(named, Mapping) else named
    if not isinstance(unknown, str) or unknown not in tokens:
        raise CheckpointError(f"{paths[0]} must list one token a line, and {unknown!r} among them.")
    return wordpiece(tokens, unknown)


def _byte_level_reader(pre_tokenizer: str) -> _Read:
    def read(paths: Sequence[Path], settings: Settings) -> Tokenizer:
        vocabulary, listed = paths
        found = read_object(vocabulary)
        ids = {token: id for token, id in found.items() if type(id) is int and 0 <= id < 2**31}
        for token in found.keys() - ids.keys():
            raise CheckpointError(
                f"{vocabulary} must map each token to its id, but {token!r:.80} has "
                f"{found[token]!r:.80}."
            )
        merges = []
        for number, line in enumerate(read_text(listed).split("\n"), 1):
            match line.split():
                case [] | ["#version:", *_]:
                    pass
                case [left, right] if left in ids and right in ids and left + right in ids:
                    merges.append((left, right))
                case _:
                    raise CheckpointError(
                        f"{listed}, line {number}: {line!r:.80} is not two tokens of "
                        f"{vocabulary.name} that join to a third."
                    )
        if not merges:
            raise CheckpointError(f"{listed} has no merges.")
        preset, prefix = PRE_TOKENIZERS[pre_tokenizer], settings.flag("add_prefix_space")
        return byte_level(str(vocabulary), ids, merges, preset, add_prefix_space=prefix)

    return read


def _named(**tokens: str) -> JsonObject:
    return {f"{role}_token": token for role, token in tokens.items()}


_BPE_FILES, _SENTENCEPIECE_FILES = ("vocab.json", "merges.txt"), ("tokenizer.model",)
_END = "<|endoftext|>"
_LLAMA_TOKENS = _named(bos="<s>", eos="</s>", unk="<unk>")
_ROBERTA_TOKENS = {**_LLAMA_TOKENS, **_named(cls="<s>", sep="</s>", pad="<pad>", mask="<mask>")}
_BERT = TokenizerClass(
    ("vocab.txt",),
    _read_wordpiece,
    _named(unk="[UNK]", cls="[CLS]", sep="[SEP]", pad="[PAD]", mask="[MASK]"),
    BERT_PAIR,
)
_SENTENCEPIECE = TokenizerClass(
    _SENTENCEPIECE_FILES, sentencepiece.read_generic, normalizes_added_tokens=False
)
_CLASSES: Mapping[str, TokenizerClass] = {
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "ElectraTokenizer": _BERT,
    "MPNetTokenizer": TokenizerClass(
        _BERT.files, _read_wordpiece, {**_ROBERTA_TOKENS, "unk_token": "[UNK]"}, ROBERTA_PAIR
    ),
    "GPT2Tokenizer": TokenizerClass(
        _BPE_FILES, _byte_level_reader("gpt-2"), _named(bos=_END, eos=_END, unk=_END)
    ),
    "RobertaTokenizer": TokenizerClass(
        _BPE_FILES, _byte_level_reader("gpt-2"), _ROBERTA_TOKENS, ROBERTA_PAIR
    ),
    "Qwen2Tokenizer": TokenizerClass(
        _BPE_FILES, _byte_level_reader("qwen2"), _named(eos=_END, unk=_END, pad=_END)
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        ("sentencepiece.bpe.model",), sentencepiece.read_xlm_roberta, _ROBERTA_TOKENS, ROBERTA_PAIR
    ),
    LLAMA: TokenizerClass(_SENTENCEPIECE_FILES, sentencepiece.read_llama, _LLAMA_TOKENS),
    "GemmaTokenizer": _SENTENCEPIECE,
    "TikTokenTokenizer": TokenizerClass(("tiktoken.model",), tiktoken.read_kimi),
    GENERIC: _SENTENCEPIECE,
}
_TEKKEN = TokenizerClass(
    (tekken.TEKKEN,),
    tekken.read_tekken,
    {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True},
)
"""Mistral publishes this file without naming a class."""
_OF_MODEL_TYPE = {
    **dict.fromkeys(("bert", "distilbert", "nomic_bert"), "BertTokenizer"),
    "mpnet": "MPNetTokenizer",
    "gpt2": "GPT2Tokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}
_NOT_LLAMA = ("mistral", "mixtral", "phi3", "granite", "granitemoe")
"""`AutoTokenizer` follows these models' files, even where they name `LlamaTokenizer`."""


def class_name(settings: JsonObject, config: JsonObject) -> str:
    """The class that `AutoTokenizer` would use."""
    model_type = str(config.get("model_type"))
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = str(declared or _OF_MODEL_TYPE.get(model_type, GENERIC)).removesuffix("Fast")
    is_generic = name == "PreTrainedTokenizer" or (name == LLAMA and model_type in _NOT_LLAMA)
    return GENERIC if is_generic else name


def find_class(source: Source, name: str) -> TokenizerClass:
    """For a source without a tokenizer.json. It has the files of the result."""
    kind = _CLASSES.get(name)
    for candidate in (kind, _TEKKEN):
        if candidate and all(file in source.files for file in candidate.files):
            return candidate
    if kind is None:
        problem = f"its class {name} is not one of {', '.join(_CLASSES)}"
    elif name == GENERIC:
        problem = "neither a tokenizer.model nor a tokenizer_class in its tokenizer_config.json"
    else:
        problem = "no " + " or ".join(file for file in kind.files if file not in source.files)
    raise CheckpointError(
        f"{source.name} has no tokenizer.json, and {problem}. Name a model that has the tokenizer, "
        "such as the one that this was tuned from, with tokenizer=... (--tokenizer)."
    )
