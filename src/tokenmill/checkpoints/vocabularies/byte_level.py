"""Byte-level BPE, and the ways in which models split text before it, by llama.cpp's names."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from tokenmill.checkpoints.vocabularies.assembly import Merges, bpe


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each splits the pieces of the one before into its matches and the text between them."""
    ignore_merges: bool
    """A piece that is in the vocabulary is used as it is."""
    nfc: bool
    bos: bool
    """Whether BOS is added when a GGUF file does not say."""


_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
CHARACTER_OF_BYTE: Mapping[int, str] = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + index) for index, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}
"""Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_DEEPSEEK_SCRIPTS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_CJK = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_PUNCTUATION = r" ?[\p{P}\p{S}]+[\r\n]*"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The original lists the cased letters one by one, and lacks these.
    r"\s?[\x{295}\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}"
    r"\x{2D00}-\x{2D2D}\x{A790}-\x{AB6F}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}"
    r"\x{16E40}-\x{1DFFF}]]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+\z",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"


def _gpt4(digits: str, letter: str = r"\p{L}", symbols: str = _SYMBOLS) -> str:
    return f"{_CONTRACTION}|{_LEAD}{letter}+|{digits}|{symbols}|{_SPACES}"


def _cased_words(suffix: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _cased(digits: str, suffix: str = "") -> str:
    return rf"{_cased_words(suffix)}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def _split(
    *patterns: str, ignore_merges: bool = False, nfc: bool = False, bos: bool = False
) -> PreTokenizer:
    return PreTokenizer(patterns, ignore_merges, nfc, bos)


_GPT4O = _cased(_DIGITS, f"{_CONTRACTION}?")
_KIMI_WORDS = _cased_words(f"{_CONTRACTION}?", *(rf"[{c}&&\P{{Han}}]" for c in (_UPPER, _LOWER)))
_BY_NAMES = {
    "gpt-2 phi-2 granite-docling gigachat a.x-4.0 mellum exaone4 jais trillion": _split(_GPT2),
    "roberta-bpe": _split(_GPT2),
    "mpt olmo modern-bert": _split(_GPT2, nfc=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _split(_DIGIT, _GPT2),
    "falcon": _split(r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": _split(
        _gpt4(_DIGITS), ignore_merges=True, bos=True
    ),
    "smaug-bpe glm4 glm5": _split(_gpt4(_DIGITS), ignore_merges=True),
    "dbrx chatglm-bpe": _split(_gpt4(_DIGITS)),
    "minicpm5": _split(_DIGITS, _gpt4(r"\p{N}+"), ignore_merges=True),
    "k2-horizon": _split(_gpt4(_DIGITS, r"[\p{L}\p{M}\x{200C}\x{200D}]")),
    "qwen2 deepseek-r1-qwen": _split(_gpt4(_DIGIT), nfc=True),
    "kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": _split(_gpt4(_DIGIT)),
    "bailingmoe bailingmoe2 llada-moe": _split(_gpt4(_DIGIT)),
    "qwen35": _split(_gpt4(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": _split(_gpt4(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}]+")),
    "ufakzeka": _split(_gpt4(_DIGIT).removeprefix(f"{_CONTRACTION}|")),
    "laguna": _split(r"\n+", _gpt4(_DIGIT)),
    "tekken pixtral": _split(_cased(_DIGIT), ignore_merges=True, bos=True),
    "tekken-num3": _split(
        _cased(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"), ignore_merges=True, bos=True
    ),
    "gpt-4o inkling2": _split(_GPT4O, ignore_merges=True),
    "llama4 kanana2 minimax-m2 talkie": _split(_GPT4O),
    "kimi-k2": _split(
        rf"\p{{Han}}+|{_KIMI_WORDS}|{_DIGITS}|{_SYMBOLS}|{_SPACES}", ignore_merges=True
    ),
    "tiny_aya cohere2moe": _split(r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O),
    "flint": _split(_DIGITS, _CJK, f"{_cased_words(f'{_CONTRACTION}?')}|{_PUNCTUATION}|{_SPACES}"),
    "deepseek-llm": _split(*_DEEPSEEK_LLM),
    "deepseek-coder": _split(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": _split(
        _DIGITS, _CJK, f"{_DEEPSEEK_WORDS}|{_PUNCTUATION}|{_SPACES}"
    ),
    "bloom poro-chat gpt3-finnish": _split(_BLOOM),
    "viking": _split(_BLOOM, _DIGIT),
    "superbpe": _split(r"\p{N}+", r"(?=(?:\d{3})+(?!\d))"),
    "zonos3": _split(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
}
PRE_TOKENIZERS: Mapping[str, PreTokenizer] = {
    name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names.split()
}


def byte_level(
    file: str,
    ids: dict[str, int],
    merges: Merges,
    preset: PreTokenizer,
    *,
    add_prefix_space: bool = False,
) -> Tokenizer:
    tokenizer = bpe(file, ids, merges, ignore_merges=preset.ignore_merges)
    if preset.nfc:
        tokenizer.normalizer = normalizers.NFC()
    split_as(tokenizer, preset, add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def split_as(tokenizer: Tokenizer, preset: PreTokenizer, *, add_prefix_space: bool = False) -> None:
    # GPT-2's pattern is built into this step, which adds the space before it splits.
    is_built_in = preset.patterns == (_GPT2,)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=is_built_in)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in preset.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*([] if is_built_in else splits), to_bytes])
