import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, normalizers

from tests.support.constraints import EOS, VOCAB_SIZE, allowed, builder, encode
from tokenmill.frontend.types.structured import StructuredOutputsParams
from tokenmill.grammar.constraint import ConstraintError
from tokenmill.grammar.matcher import GrammarCompiler
from tokenmill.grammar.vocabulary import Vocabulary

PIECES = ["</s>", "▁", "a", "b", "\n", "<", "/", "s", ">", "▁a", "ab", "<end>"]


@pytest.fixture
def vocabulary():
    """Like SentencePiece's, the tokenizer puts a space before every text."""
    merges = [("▁", "a"), ("a", "b")]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, merges))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Replace("▁", " ")
    tokenizer.add_special_tokens(["</s>"])
    return Vocabulary(tokenizer, [piece.replace("▁", " ").encode() for piece in PIECES], [0])


@pytest.mark.parametrize(
    ("text", "pieces"),
    [("ab", ["ab"]), ("b a", ["b", "▁a"]), (" a", ["▁a"]), ("</s>", ["<", "/", "s", ">"])],
)
def test_spelling_adds_no_space_and_no_control_token(vocabulary, text, pieces):
    assert [PIECES[i] for i in vocabulary.tokenize(text.encode())] == pieces


def test_every_end_token_ends_and_only_where_the_text_is_complete(vocabulary):
    constraint = GrammarCompiler(vocabulary).constraint('start: "b"+', {0, 4}, canonical=True)
    assert allowed(constraint).tolist() == [3]
    with pytest.raises(ConstraintError, match="before the end"):
        constraint.advance(0)
    constraint.advance(3)
    assert allowed(constraint).tolist() == [0, 3, 4]
    constraint.advance(0)
    assert allowed(constraint).tolist() == [0, 4]


def test_dictated_text_has_one_spelling_only_if_canonical(vocabulary):
    compiler = GrammarCompiler(vocabulary)
    assert allowed(compiler.constraint('start: "ab"', {0}, canonical=True)).tolist() == [10]
    assert allowed(compiler.constraint('start: "ab"', {0}, canonical=False)).tolist() == [2, 10]


def test_a_token_outside_the_mask_is_an_error(vocabulary):
    constraint = GrammarCompiler(vocabulary).constraint('start: "b"', {0}, canonical=True)
    with pytest.raises(ConstraintError):
        constraint.advance(2)


def test_compiling_lets_other_threads_run(vocabulary, monkeypatch):
    """With thread switches off, this thread runs only when the compiler gives up the GIL."""
    schema = {"properties": {f"k{i}": {"pattern": f"^a{{{i}}}$"} for i in range(300)}}
    grammar = f"start: /[ab]/ %json {json.dumps(schema)}"
    started, finished = threading.Event(), threading.Event()

    def watched(*args, **kwargs):
        started.set()
        matcher = LLMatcher(*args, **kwargs)
        finished.set()
        return matcher

    watched.grammar_from_lark = LLMatcher.grammar_from_lark
    monkeypatch.setattr("tokenmill.grammar.matcher.LLMatcher", watched)
    compiler, interval = GrammarCompiler(vocabulary), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(compiler.constraint, grammar, {0}, canonical=False)
            assert started.wait(60)
            assert not finished.is_set()
    finally:
        sys.setswitchinterval(interval)


def test_long_chains_of_rules_do_not_overflow_the_stack(vocabulary):
    def chain(length):
        rules = "".join(f'r{i}: "b" r{i + 1}?\n' for i in range(length))
        grammar = f'start: r0\n{rules}r{length}: "a"'
        return GrammarCompiler(vocabulary).constraint(grammar, {0}, canonical=False)

    assert allowed(chain(10_000)).tolist() == [3]
    with pytest.raises(ConstraintError, match="rules and brackets"):
        chain(100_000)


def test_a_fork_goes_on_alike_and_alone():
    constraint = builder().build(StructuredOutputsParams(json_object=True), bad_words=["a b"])
    for token_id in [*encode('{"a": [1, "é"]}'), EOS, EOS]:
        before, fork, spoilt = constraint.mask(), constraint.fork(), constraint.fork()
        assert (fork.mask() == before).all()
        fork.advance(token_id)
        with pytest.raises(ConstraintError):
            spoilt.advance(1)
        assert (constraint.mask() == before).all()
        constraint.advance(token_id)
        assert (constraint.mask() == fork.mask()).all()


def test_masks_cover_the_models_vocabulary_and_free_text_has_no_control_tokens():
    constraint = builder().build(StructuredOutputsParams(regex="(?s).*"))
    assert len(constraint.mask()) == -(-VOCAB_SIZE // 32)
    assert allowed(constraint)[[0, 1, -1]].tolist() == [EOS, 17, 49151]


def test_sequences_share_no_state():
    params = StructuredOutputsParams(regex="[ab][0-9]")
    first, second = builder().build(params), builder().build(params)
    before = allowed(second).tolist()
    first.advance(encode("a")[0])
    assert allowed(first).tolist() != before == allowed(second).tolist()
