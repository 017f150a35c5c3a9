"""The tokenizer, special tokens and chat templates of a Transformers folder."""

import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE, WordPiece
from tokenizers.normalizers import BertNormalizer

from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.source import Replacements, Source, read_optional
from tokenmill.checkpoints.vocabularies.classes import LLAMA, class_name, find_class
from tokenmill.checkpoints.vocabularies.sentencepiece import follow_llama_settings
from tokenmill.checkpoints.vocabularies.tekken import TEKKEN, follow_tekken
from tokenmill.config.json import Json, JsonObject, read_object
from tokenmill.errors import CheckpointError
from tokenmill.files import read_text

logger = logging.getLogger(__name__)

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_TEMPLATE_FOLDER = "additional_chat_templates/"
# In the order in which Transformers gives ids to those that the vocabulary lacks.
_STANDARD_NAMES: JsonObject = {
    f"{role}_token": None for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
_CALL_ENDINGS = {"<|return|>": "<|call|>", "<turn|>": "<|tool_response>"}
"""gpt-oss and Gemma 4 end a tool call with a token of its own, which not every config lists."""
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def find_eos_ids(
    name: str, config: JsonObject, generation_config: JsonObject, text: TextAssets
) -> frozenset[int]:
    """All that the configs and the tokenizer name, and any that takes their place after a call."""
    ids = [text.tokenizer.token_to_id(text.special_tokens.get("eos_token", ""))]
    for file, section in (
        ("config.json", config),
        ("config.json", config.get("text_config")),
        ("generation_config.json", generation_config),
    ):
        declared = section.get("eos_token_id") if isinstance(section, dict) else None
        for value in declared if isinstance(declared, list) else [declared]:
            if value is not None and type(value) is not int:
                raise CheckpointError(
                    f"eos_token_id in {file} of {name} must be an integer or a list of "
                    f"integers, not {declared!r}."
                )
            ids.append(value)
    for ending, after_call in _CALL_ENDINGS.items():
        if (id := text.tokenizer.token_to_id(ending)) is not None and id in ids:
            ids.append(text.tokenizer.token_to_id(after_call))
    return frozenset(id for id in ids if id is not None and id >= 0)


def replaced_text(given: Replacements, config: JsonObject) -> TextAssets | None:
    """What the operator puts in place of the model's own tokenizer, if anything."""
    if given.skips_tokenizer:
        return TextAssets(Tokenizer(BPE()), {}, {})
    if given.tokenizer is None:
        return None
    # As in `AutoTokenizer`, the config beside a tokenizer decides on its class.
    own_config = read_optional(given.tokenizer, "config.json")
    text = load_text_assets(given.tokenizer, own_config or config)
    size, most = text.tokenizer.get_vocab_size(with_added_tokens=False), config.get("vocab_size")
    if isinstance(most, int) and size > most:
        logger.warning(
            "The tokenizer of %s has %d tokens, but the model has %d. Is it another model's?",
            given.tokenizer.name,
            size,
            most,
        )
    return text


def load_text_assets(source: Source, config: JsonObject) -> TextAssets:
    """From tokenizer.json or, without one, from the vocabulary files of the tokenizer's class."""
    names = [name for name in sorted(source.files) if name in _FILES or _is_template(name)]
    folder, kind = source.fetch(names), None
    if "tokenizer.json" in names:
        tokenizer = _read_tokenizer(folder / "tokenizer.json")
        settings = _read_settings(folder, names, _added_tokens(tokenizer))
        if class_name(settings, config) == LLAMA:
            follow_llama_settings(tokenizer, _typed(source, settings))
        if TEKKEN in source.files:
            follow_tekken(tokenizer, source)
    else:
        settings = _read_settings(folder, names, ())
        kind = find_class(source, class_name(settings, config))
        settings = kind.complete(settings)
        folder = source.fetch(kind.files)
        tokenizer = kind.read([folder / file for file in kind.files], _typed(source, settings))
    _adjust_normalizer(tokenizer, settings)
    if added := _declared_tokens(settings, _added_tokens(tokenizer)):
        tokenizer.add_tokens(added)
    tokenizer.encode_special_tokens = settings.get("split_special_tokens") is True
    special_tokens = _special_token_names(tokenizer, settings, config)
    if kind and isinstance(tokenizer.model, WordPiece):
        _check_lines(folder / kind.files[0], tokenizer, settings, config)
    if kind:
        kind.add_frame(tokenizer, _typed(source, settings), special_tokens)
    return TextAssets(tokenizer, special_tokens, _read_templates(folder, names, settings))


def _typed(source: Source, settings: JsonObject) -> Settings:
    return Settings(source.name, settings, "tokenizer_config.json")


def _added_tokens(tokenizer: Tokenizer) -> dict[str, AddedToken]:
    return {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}


def _check_lines(
    file: Path, tokenizer: Tokenizer, settings: JsonObject, config: JsonObject
) -> None:
    """In vocab.txt, a line too many or too few would silently shift every id after it."""
    lines = max(tokenizer.get_vocab(with_added_tokens=False).values()) + 1
    if isinstance(size := config.get("vocab_size"), int) and lines > size:
        raise CheckpointError(
            f"{file} has {lines} lines, but the model has {size} tokens. A line's number is its "
            "token's id, so remove any blank line or title."
        )
    by_id = settings.get("added_tokens_decoder")
    for declared, value in by_id.items() if isinstance(by_id, dict) else ():
        if (token := _token(value)) and str(id := tokenizer.token_to_id(token.content)) != declared:
            raise CheckpointError(
                f"With {file}, {token.content!r} gets the id {id}, but the tokenizer's settings "
                f"say {declared}. Fetch the tokenizer's files again."
            )


def _special_token_names(
    tokenizer: Tokenizer, settings: JsonObject, config: JsonObject
) -> dict[str, str]:
    special_tokens = {name: token.content for name, token in _named_tokens(settings)}
    # Older checkpoints leave these to their tokenizer's class, and give only ids in config.json.
    for name in ("bos_token", "eos_token"):
        id = config.get(f"{name}_id")
        content = tokenizer.id_to_token(id) if type(id) is int and 0 <= id < 2**32 else None
        if content and name not in settings:
            special_tokens[name] = content
    return special_tokens


def _is_template(name: str) -> bool:
    return name.startswith(_TEMPLATE_FOLDER) and name.endswith(".jinja")


def _read_settings(folder: Path, names: Collection[str], known: Collection[str]) -> JsonObject:
    settings: dict[str, Json] = {}
    if "tokenizer_config.json" in names:
        settings |= read_object(folder / "tokenizer_config.json")
    # Transformers reads the older files, and lets them win, only if this key is absent.
    if "added_tokens_decoder" in settings:
        return settings
    if "special_tokens_map.json" in names:
        settings |= read_object(folder / "special_tokens_map.json")
    if "added_tokens.json" in names:
        special = {token.content for token in _special_tokens(settings)}
        settings["added_tokens_decoder"] = {
            str(id): content if content in special else {"content": content}
            for content, id in read_object(folder / "added_tokens.json").items()
            if content not in known
        }
    return settings


def _read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _adjust_normalizer(tokenizer: Tokenizer, settings: JsonObject) -> None:
    """BERT's tokenizer classes let their settings overrule the file, and models are tuned so."""
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, BertNormalizer) and settings.get("tokenizer_class") not in _GENERIC:
        for key, attribute in _BERT_SETTINGS.items():
            if isinstance(value := settings.get(key), bool):
                setattr(normalizer, attribute, value)


def _token(value: Json) -> AddedToken | None:
    if isinstance(value, str) and value:
        return AddedToken(value, special=True, normalized=False)
    if isinstance(value, dict) and isinstance(content := value.get("content"), str) and content:
        flags = {flag: value[flag] is True for flag in _TOKEN_FLAGS if flag in value}
        return AddedToken(content, **flags)
    return None


def _named_tokens(settings: JsonObject) -> Iterator[tuple[str, AddedToken]]:
    extra = settings.get("extra_special_tokens")
    named = {**_STANDARD_NAMES, **settings, **(extra if isinstance(extra, dict) else {})}
    for name, value in named.items():
        if name.endswith("_token") and (token := _token(value)):
            token.special = True
            yield name, token


def _special_tokens(settings: JsonObject) -> Iterator[AddedToken]:
    yield from (token for _, token in _named_tokens(settings))
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := settings.get(key), list):
            yield from filter(None, map(_token, listed))


def _declared_tokens(settings: JsonObject, known: Mapping[str, AddedToken]) -> list[AddedToken]:
    """Fine-tunes often declare tokens, or change their flags, outside tokenizer.json."""
    added: dict[str, AddedToken] = {}
    if isinstance(by_id := settings.get("added_tokens_decoder"), dict):
        for key in sorted(by_id, key=lambda digits: (len(digits), digits)):
            if (token := _token(by_id[key])) and repr(token) != repr(known.get(token.content)):
                added[token.content] = token
    for token in _special_tokens(settings):
        if token.content not in known:
            added.setdefault(token.content, token)
    return list(added.values())


def _read_templates(folder: Path, names: Collection[str], settings: JsonObject) -> dict[str, str]:
    templates = {Path(name).stem: read_text(folder / name) for name in names if _is_template(name)}
    if "chat_template.jinja" in names:
        templates["default"] = read_text(folder / "chat_template.jinja")
    if templates:
        return templates
    file, declared = "tokenizer_config.json", settings.get("chat_template")
    if not declared and "chat_template.json" in names:
        file = "chat_template.json"
        declared = read_object(folder / file).get("chat_template")
    if isinstance(declared, dict):
        declared = [{"name": name, "template": template} for name, template in declared.items()]
    elif not isinstance(declared, list):
        declared = [{"name": "default", "template": declared}] if declared else []
    for entry in declared:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise CheckpointError(
                    f"chat_template in {folder / file} must be a string, or a list of objects "
                    "with a name and a template."
                )
    return templates
