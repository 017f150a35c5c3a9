"""The steps that every kind of vocabulary shares."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, WordPiece
from tokenizers.processors import TemplateProcessing

from tokenmill.errors import CheckpointError

Merges = list[tuple[str, str]]

BERT_PAIR = "cls $A sep $B:1 sep:1"
ROBERTA_PAIR = "cls $A sep sep $B sep"


def numbered(tokens: Sequence[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def cuts(pieces: Collection[str]) -> Iterator[tuple[str, int]]:
    """Each piece, with each place where it splits into two others."""
    for piece in pieces:
        for cut in range(1, len(piece)):
            if piece[:cut] in pieces and piece[cut:] in pieces:
                yield piece, cut


def merges_by_rank(tokens: Sequence[str]) -> Merges:
    """Joins the neighbours that make the earliest of `tokens`, as tiktoken does."""
    return [(piece[:cut], piece[cut:]) for piece, cut in cuts(dict.fromkeys(tokens))]


def bpe(file: str, ids: dict[str, int], merges: Merges, **options: bool | str) -> Tokenizer:
    try:
        return Tokenizer(BPE(ids, merges, **options))
    except Exception as error:  # The library raises nothing more specific.
        raise CheckpointError(f"{file}: its vocabulary is damaged ({error})") from error


def wordpiece(
    tokens: Sequence[str], unknown: str, lowercase: bool = True, strip_accents: bool | None = None
) -> Tokenizer:
    """BERT's. By default, accents are stripped if the text is put in lower case."""
    tokenizer = Tokenizer(WordPiece(numbered(tokens), unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        strip_accents=strip_accents, lowercase=lowercase
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def frame(tokenizer: Tokenizer, single: str, pair: str, tokens: Mapping[str, str]) -> None:
    """Puts special tokens around a text `$A`, or a pair with `$B`, by their keys in `tokens`."""
    tokenizer.post_processor = TemplateProcessing(
        single=single,
        pair=pair,
        special_tokens=[
            {"id": name, "ids": [tokenizer.token_to_id(token)], "tokens": [token]}
            for name, token in tokens.items()
        ],
    )


def add_bos_and_eos(tokenizer: Tokenizer, bos: str | None, eos: str | None) -> None:
    """Around each text. None leaves one out."""
    if tokens := {name: token for name, token in (("bos", bos), ("eos", eos)) if token}:
        single = f"{'bos ' if bos else ''}$A{' eos' if eos else ''}"
        frame(tokenizer, single, f"{single} {single.replace('$A', '$B')}", tokens)
