"""Joining and cutting, against the tokenizers library's own."""

import itertools

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from tokenmill.checkpoints import TextAssets
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.pooling.encoding import PoolingEncoder
from tokenmill.frontend.text.tokenizer import Tokenizer

PROCESSORS = {
    "bert": processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
    "roberta": processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1)),
    "end-only": processors.TemplateProcessing(
        "$A [SEP]", "$A [SEP]:1 $B:1 [SEP]:1", [("[SEP]", 2)]
    ),
    "none": None,
}


def backend(kind):
    words = ["[UNK]", "[CLS]", "[SEP]", *"abcdefgh"]
    tokenizer = tokenizers.Tokenizer(
        models.WordLevel(dict(zip(words, range(11), strict=True)), "[UNK]")
    )
    tokenizer.add_special_tokens(words[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    if PROCESSORS[kind]:
        tokenizer.post_processor = PROCESSORS[kind]
    return tokenizer


def encoder_of(kind, limit, lower_case=False):
    tokenizer = Tokenizer(TextAssets(backend(kind), {}, {}))
    return PoolingEncoder(tokenizer, limit, lower_case=lower_case)


@pytest.mark.parametrize("kind", PROCESSORS)
@pytest.mark.parametrize("limit", [8, 9, 30])
def test_texts_and_pairs_are_framed_and_cut_as_the_library_does(kind, limit):
    reference, encoder = backend(kind), encoder_of(kind, limit)
    reference.enable_truncation(limit)
    texts = [" ".join("abcdefgh"[:length]) for length in range(9)]
    pieces = list(zip(texts, encoder.pieces(texts), strict=True))
    for text, piece in pieces:
        assert encoder.single(piece, -1, special=True).ids == reference.encode(text).ids
    for (first, one), (second, other) in itertools.product(pieces, repeat=2):
        expected, (ids, change) = reference.encode(first, second), encoder.pair(one, other, -1)
        assert ids == expected.ids
        types = [int(change is not None and at >= change) for at in range(len(ids))]
        assert types == expected.type_ids


def test_a_huge_text_is_refused_or_cut_unread():
    encoder = encoder_of("bert", 5, lower_case=True)
    huge, sparse = encoder.pieces(["A B " * 1_000_000, "a" + " " * 100_000 + "b"])
    assert len(huge.ids) < 10_000
    assert encoder.single(huge, -1, special=True).ids == [1, 3, 4, 3, 2]
    assert encoder.single(sparse, None, special=True).ids == [1, 3, 4, 2]
    with pytest.raises(InvalidRequestError, match="5 tokens, but the input has more than"):
        encoder.single(huge, None, special=True)
