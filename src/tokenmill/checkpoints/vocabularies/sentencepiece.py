"""SentencePiece vocabularies, as pipelines of the `tokenizers` library."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram

from tokenmill.checkpoints.settings import Settings
from tokenmill.checkpoints.vocabularies.assembly import Merges, bpe, cuts, merges_by_rank, numbered
from tokenmill.checkpoints.vocabularies.spm_file import SpmModel, TokenType, read_spm
from tokenmill.errors import CheckpointError

SPACE = "▁"
_SPACE_MARKERS = ([normalizers.Prepend, normalizers.Replace], [normalizers.Replace])


def scored_merges(scores: Mapping[str, float]) -> Merges:
    """SentencePiece joins the neighbours that make the best-scored piece, leftmost first."""
    # Runs of spaces share one score. A longer left side first makes them grow from the left.
    ranked = sorted((-scores[piece], -cut, piece) for piece, cut in cuts(scores))
    return [(piece[:-cut], piece[-cut:]) for _, cut, piece in ranked]


def _merges_by_score(model: SpmModel) -> Merges:
    """As Transformers has them: unlike in `scored_merges`, equal scores go by id."""
    scores = {piece.text: piece.score for piece in model.pieces if piece.type == TokenType.NORMAL}
    ranked = sorted(cuts(scores), key=lambda found: -scores[found[0]])
    return [(piece[:cut], piece[cut:]) for piece, cut in ranked]


def _merges_by_id(model: SpmModel) -> Merges:
    """As `LlamaTokenizer` has them. Llama's runs of spaces have low ids, but the worst score."""
    return merges_by_rank([piece.text for piece in model.pieces])


def piece_decoder(*, has_prefix: bool) -> decoders.Decoder:
    """`has_prefix` tells whether encoding puts a space before the text."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)


def read_generic(paths: Sequence[Path], settings: Settings) -> Tokenizer:
    """Encodes as the file says. With `legacy`, the text after an added token is a new text."""
    model = _renamed(read_spm(paths[0]), settings)
    tokenizer, legacy = _tokenizer(paths[0], model, _merges_by_score), settings.flag("legacy", True)
    normalize = _character_map(paths[0], model.precompiled_charsmap)
    if model.remove_extra_whitespaces:
        normalize.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if model.add_dummy_prefix and legacy:
        normalize.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*normalize, normalizers.Replace(" ", SPACE)])
    split: list[pre_tokenizers.PreTokenizer] = []
    if model.add_dummy_prefix and not legacy:
        split.append(pre_tokenizers.Metaspace(SPACE, "first", split=False))
    if whole := sorted(model.texts(TokenType.USER_DEFINED), key=len, reverse=True):
        split.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(split)
    tokenizer.decoder = piece_decoder(has_prefix=model.add_dummy_prefix)
    return tokenizer


def read_llama(paths: Sequence[Path], settings: Settings) -> Tokenizer:
    model = _renamed(read_spm(paths[0]), settings)
    tokenizer = _tokenizer(paths[0], model, _merges_by_id)
    _set_llama_spaces(tokenizer, settings, by_default=True)
    whole = model.texts(TokenType.USER_DEFINED)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in whole])
    return tokenizer


def follow_llama_settings(tokenizer: Tokenizer, settings: Settings) -> None:
    """They overrule a tokenizer.json only if all that it does to a text is to mark its spaces."""
    if not (isinstance(tokenizer.model, BPE) and tokenizer.model.byte_fallback):
        return
    normalizer, split = tokenizer.normalizer, tokenizer.pre_tokenizer
    if isinstance(normalizer, normalizers.Sequence):
        steps = [type(normalizer[index]) for index in range(len(normalizer))]
    else:
        steps = [] if normalizer is None else [type(normalizer)]
    if isinstance(split, pre_tokenizers.Metaspace) and not steps:
        _set_llama_spaces(tokenizer, settings, by_default=split.prepend_scheme != "never")
    elif split is None and steps in _SPACE_MARKERS:
        _set_llama_spaces(tokenizer, settings, by_default=normalizers.Prepend in steps)


def _set_llama_spaces(tokenizer: Tokenizer, settings: Settings, *, by_default: bool) -> None:
    """`LlamaTokenizer` puts a space before a text, and only with `legacy` after added tokens."""
    has_prefix = settings.flag("add_prefix_space", by_default)
    scheme = "never" if not has_prefix else "always" if settings.flag("legacy") else "first"
    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    tokenizer.decoder = piece_decoder(has_prefix=has_prefix)


def read_xlm_roberta(paths: Sequence[Path], settings: Settings) -> Tokenizer:
    """The ids are fairseq's, which has four special tokens in place of the file's first three."""
    model = read_spm(paths[0])
    first = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    scored = [(piece.text, piece.score) for piece in model.pieces[3:]]
    pieces, has_prefix = [*first, *scored, ("<mask>", 0.0)], settings.flag("add_prefix_space", True)
    return unigram(paths[0], pieces, 3, model.precompiled_charsmap, has_prefix=has_prefix)


def unigram(
    file: Path | str,
    scored: list[tuple[str, float]],
    unknown: int,
    character_map: bytes,
    *,
    has_prefix: bool,
) -> Tokenizer:
    """XLM-R's, which drops the white space between words, and marks the start of each."""
    tokenizer = Tokenizer(Unigram(scored, unknown, False))
    scheme = "always" if has_prefix else "never"
    tokenizer.normalizer = normalizers.Sequence(_character_map(file, character_map))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(SPACE, scheme)
    return tokenizer


def _renamed(model: SpmModel, settings: Settings) -> SpmModel:
    """A fine-tune may have given spare pieces, such as `<unused0>`, another text."""
    pieces, known = list(model.pieces), {piece.text for piece in model.pieces}
    for id, token in settings.section("added_tokens_decoder").values.items():
        text = token.get("content") if isinstance(token, Mapping) else token
        if id.isdecimal() and int(id) < len(pieces) and isinstance(text, str) and text not in known:
            pieces[int(id)] = pieces[int(id)]._replace(text=text)
    return replace(model, pieces=pieces)


def _tokenizer(path: Path, model: SpmModel, merges: Callable[[SpmModel], Merges]) -> Tokenizer:
    """The vocabulary and its special tokens, without the steps before and after it."""
    if model.is_unigram:
        scored = [(piece.text, piece.score) for piece in model.pieces]
        tokenizer = Tokenizer(Unigram(scored, model.unk_id, model.byte_fallback))
    else:
        tokenizer = bpe(
            str(path),
            numbered([piece.text for piece in model.pieces]),
            merges(model),
            unk_token=model.pieces[model.unk_id].text,
            fuse_unk=True,
            byte_fallback=model.byte_fallback,
            ignore_merges=bool(model.texts(TokenType.USER_DEFINED)),  # No merge leads to those.
        )
    tokenizer.add_special_tokens(model.texts(TokenType.UNKNOWN, TokenType.CONTROL))
    return tokenizer


def _character_map(path: Path | str, table: bytes) -> list[normalizers.Normalizer]:
    try:
        return [normalizers.Precompiled(table)] if table else []
    except Exception as error:  # The library raises nothing more specific.
        raise CheckpointError(f"{path} is damaged: {error}.") from error
