"""A text that is tokenized in windows has the ids of one call."""

import random
from concurrent.futures import CancelledError

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.sentencepiece import sentencepiece_tokenizer
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.cancellation import cancellation_check
from tokenmill.frontend.text import windows

WINDOW, MARGIN = 512, 32
PIECES = [
    "ab",
    "a",
    " ",
    "  ",
    "\n",
    "é",
    "e\u0301",
    "水",
    "🙂",
    "12",
    "7",
    ",",
    "<s>",
    " the",
    "\0",
]


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """Makes windows small, and lists their sizes."""
    sizes, init = [], windows._Window.__init__
    monkeypatch.setattr(windows, "_WINDOW", WINDOW)
    monkeypatch.setattr(windows, "_MARGIN", MARGIN)
    monkeypatch.setattr(
        windows._Window, "__init__", lambda *args: sizes.append(args[4]) or init(*args)
    )
    return sizes


def digits_in_threes():
    """As Llama 3 splits them, so a cut within a number would shift all of its groups."""
    merges = [("1", "2"), ("12", "1"), ("7", "7"), ("Ġ", "Ġ"), ("ĠĠ", "ĠĠ"), ("a", "b")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    return backend


def wordpiece():
    tokens = ["[UNK]", "[CLS]", "[SEP]", "a", "ab", "##a", "##ab", "##b", "e", "the", "7", "##7"]
    backend = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return backend


def unigram():
    tokens = ["<unk>", "▁", "a", "b", "ab", "aaa", "▁a", "▁the", "7", "777", "é"]
    backend = Tokenizer(models.Unigram([(t, -1 - i / 7) for i, t in enumerate(tokens)], 0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return backend


@pytest.fixture(params=[None, digits_in_threes, sentencepiece_tokenizer, wordpiece, unigram])
def backend(request, text_assets):
    return request.param() if request.param else text_assets.tokenizer


def test_windows_give_the_ids_of_one_call(backend, sizes):
    rng = random.Random(0)
    for trial in range(12):
        runs = [1] * 150 + [10, 100, 700]
        text = "".join(rng.choice(PIECES) * rng.choice(runs) for _ in range(700))
        special = trial % 2 == 0
        expected = backend.encode(text, add_special_tokens=special).ids
        assert windows.encode_in_windows(backend, text, special, 2**20) == expected
    assert sizes.count(WINDOW) > 50


def test_digits_and_commas_never_take_a_larger_window(tokenizer, sizes, monkeypatch):
    monkeypatch.setattr("tokenmill.frontend.text.tokenizer._MAX_CHARS_PER_CALL", WINDOW)
    text = "1,23," * 2000
    assert tokenizer.encode(text) == tokenizer.backend_tokenizer.encode(text).ids
    assert set(sizes) == {WINDOW}


def test_a_batch_is_cut_into_calls_and_its_long_text_into_windows(tokenizer, sizes, monkeypatch):
    monkeypatch.setattr("tokenmill.frontend.text.tokenizer._MAX_CHARS_PER_CALL", 4 * WINDOW)
    texts = [f"{number}, " * 100 for number in range(20)] + ["1,23," * 2000, ""]
    expected = [tokenizer.backend_tokenizer.encode(text).ids for text in texts]
    assert tokenizer.encode_batch(texts) == expected
    assert set(sizes) == {WINDOW}


def test_a_stretch_that_cannot_be_cut_is_refused_past_the_limit(sizes):
    text = "the " * 500 + "a" * 5000 + " the"
    with pytest.raises(InvalidRequestError, match="max_tokenizer_window is 3000"):
        windows.encode_in_windows(unigram(), text, True, 3000)
    assert max(sizes) == 3000
    assert windows.encode_in_windows(unigram(), text, True, 6000) == unigram().encode(text).ids


def test_cancelled_work_ends_within_a_window(tokenizer, sizes):
    def check():
        if len(sizes) == 3:
            raise CancelledError

    token = cancellation_check.set(check)
    try:
        with pytest.raises(CancelledError):
            windows.encode_in_windows(tokenizer.backend_tokenizer, "a b " * 5000, True, 2**20)
    finally:
        cancellation_check.reset(token)
    assert len(sizes) == 3
