import pytest

from tokenmill.config.sections import ModelConfig
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.text.encoding import PromptEncoder
from tokenmill.frontend.text.tokenizer import Tokenizer

SENTENCE = "It was a bright day in 1984, and nobody minded. "


class MeteredTokenizer(Tokenizer):
    characters = 0

    def encode(self, text, add_special_tokens=True):
        self.characters += len(text)
        return super().encode(text, add_special_tokens)


@pytest.fixture
def metered(text_assets):
    return MeteredTokenizer(text_assets)


def encode(tokenizer, text, limit, **options):
    encoder = PromptEncoder(tokenizer, ModelConfig("m", len(tokenizer), limit))
    return encoder.encode(text, **options).token_ids


def test_a_huge_text_is_refused_unread(metered):
    with pytest.raises(InvalidRequestError, match=r"2048 tokens.* 9600000 characters"):
        encode(metered, SENTENCE * 200_000, 2048)
    assert metered.characters < 200_000


@pytest.mark.parametrize("character", " -\n")
def test_a_huge_text_of_few_tokens_is_refused_unread(metered, character):
    with pytest.raises(InvalidRequestError, match=r"131072 tokens.* 16000000 characters"):
        encode(metered, character * 16_000_000, 131072)
    assert metered.characters < 300_000


def test_a_huge_text_is_truncated_unread(metered, tokenizer):
    kept = encode(metered, SENTENCE * 200_000, 2048, keep=100)
    assert kept == tokenizer.encode(SENTENCE * 20)[-100:]
    assert metered.characters < 200_000


def test_a_long_text_of_few_tokens_is_accepted(tokenizer):
    text = "-" * 150_000
    ids = tokenizer.encode(text)
    assert encode(tokenizer, text, len(ids)) == ids


def test_a_token_that_the_model_lacks_is_refused(tokenizer):
    with pytest.raises(InvalidRequestError, match="vocabulary is 0 to 299"):
        PromptEncoder(tokenizer, ModelConfig("m", 300, 99)).encode("Hello")
