import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from tests.support.sentencepiece import LLAMA_DECODER, sentencepiece_tokenizer
from tokenmill.checkpoints.checkpoint import TextAssets
from tokenmill.frontend.text.tokenizer import Tokenizer

DECODERS = {
    "llama": decoders.Sequence(LLAMA_DECODER),
    "gemma": decoders.Sequence(LLAMA_DECODER[:3]),
    "metaspace": decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]),
}
TEXTS = st.lists(st.sampled_from([*"ab é\n中😀", "  ", " ab", "</s>"]), max_size=12).map("".join)
examples = settings(deadline=None, derandomize=True, max_examples=100, database=None)


def wrap(backend):
    return Tokenizer(TextAssets(backend, {}, {}))


def pieces(tokenizer, prompt, reply, skip=True):
    detokenizer = tokenizer.detokenizer(prompt, skip_special_tokens=skip)
    return [detokenizer.push(token_id) for token_id in reply]


def test_every_byte_level_token_reads_as_the_library_decodes_it(tokenizer):
    ids = range(len(tokenizer))
    expected = tokenizer.backend_tokenizer.decode_batch([[id_] for id_ in ids], False)
    assert [tokenizer.token_text(id_) for id_ in ids] == expected


@examples
@given(st.lists(st.integers(0, 260) | st.integers(0, 49151), max_size=20), st.booleans())
def test_any_byte_level_tokens_join_to_the_library_text(tokenizer, ids, skip):
    ids += tokenizer.encode(".")
    assert "".join(pieces(tokenizer, [100], ids, skip)) == tokenizer.decode(ids, skip)


@pytest.mark.parametrize("family", DECODERS)
@examples
@given(prompt=TEXTS, reply=TEXTS, skip=st.booleans())
def test_a_sentencepiece_reply_continues_its_prompt(family, prompt, reply, skip):
    tokenizer = wrap(sentencepiece_tokenizer(DECODERS[family]))
    if family == "metaspace":  # Its decoder drops every space of a first token, not just one.
        prompt = "a" + prompt
    before, after = tokenizer.encode(prompt), tokenizer.encode(reply, add_special_tokens=False)
    text = tokenizer.decode(before, skip) + "".join(pieces(tokenizer, before, after, skip))
    assert text == tokenizer.decode(before + after, skip)


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_characters_come_whole(tokenizer, kind):
    if kind == "byte fallback":
        tokenizer = wrap(sentencepiece_tokenizer())
    ids = tokenizer.encode("鼹🦩", add_special_tokens=False)
    assert len(ids) > 4
    assert [piece for piece in pieces(tokenizer, [], ids) if piece] == ["鼹", "🦩"]
    assert "".join(pieces(tokenizer, [], ids[:-1])) == "鼹"
    assert b"".join(map(tokenizer.token_bytes, ids)).lstrip() == "鼹🦩".encode()


def test_an_id_in_the_padding_of_the_vocabulary_has_no_text(tokenizer):
    assert pieces(tokenizer, [100], [len(tokenizer) + 3]) == [""]
