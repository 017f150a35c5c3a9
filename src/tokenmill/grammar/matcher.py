"""Grammars as constraints. This is the only module that runs llguidance."""

import functools
import json
import re
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from tokenizers import Tokenizer

from tokenmill.grammar.constraint import ConstraintError, mask_of
from tokenmill.messages.step import TokenMask

_CACHED_GRAMMARS = 64
_LONGEST_COMPLAINT = 500


def regex_expression(pattern: str) -> str:
    """A regular expression as a Lark terminal; `\\d` is an ASCII digit."""
    return f"/{regex_to_lark(pattern)}/" if pattern else '""'


def as_lark(grammar: str) -> str:
    """Lark as it is, or GBNF translated."""
    grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    if not re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", grammar):
        return re.sub(r"(?m)^([ \t]*)[?!](?=\w+[ \t]*:)", r"\1", grammar)  # Marks for parse trees.
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises plain exceptions.
        raise ConstraintError(str(error)) from error


class GrammarConstraint:
    """Allows the text of a grammar, and an end token exactly where that text is complete.

    After an end token only end tokens follow, which matters when the request ignores them.
    """

    def __init__(self, matcher: LLMatcher, end_token_ids: Collection[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._end_token_ids = end_token_ids
        self._ends = mask_of(end_token_ids, vocab_size)
        self._others = mask_of(range(vocab_size), vocab_size) & ~self._ends
        self._num_ends = 0

    def mask(self) -> TokenMask:
        if self._num_ends:
            return self._ends
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, len(self._ends))
        self._check()
        mask = words & self._others
        if self._matcher.is_accepting():
            return mask | self._ends
        if not mask.any():
            raise ConstraintError("the grammar can go on only with a stop token")
        return mask

    def advance(self, token_id: int) -> None:
        if token_id not in self._end_token_ids:
            self._matcher.consume_token(token_id)
            self._check()
        elif self._matcher.is_accepting():
            self._num_ends += 1
        else:
            raise ConstraintError("a stop token came before the end of the grammar")

    def rollback(self, count: int) -> None:
        ends = min(count, self._num_ends)
        self._num_ends -= ends
        if count > ends:
            self._matcher.rollback(count - ends)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(_complaint(self._matcher))


class GrammarCompiler:
    """Compiles Lark grammars for one vocabulary, without the GIL, and keeps the latest."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]):
        self._vocab_size = vocab_size
        self._eos_token_ids = frozenset(i for i in eos_token_ids if i < vocab_size)
        self._tokenizer = LLTokenizer(
            tokenizer.to_str(),
            n_vocab=max(vocab_size, tokenizer.get_vocab_size()),
            eos_token=sorted(self._eos_token_ids) or None,
        )
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def constraint(
        self, grammar: str, stop_token_ids: Collection[int], *, canonical: bool
    ) -> GrammarConstraint:
        """A constraint at the grammar's start. Raises `ConstraintError` if it does not compile.

        With `canonical`, text that the grammar dictates must come as the tokenizer would split it,
        which is how the model learned it. Without, any split is allowed.
        """
        matcher = self._compiled(grammar, canonical).deep_copy()
        ends = self._eos_token_ids.union(stop_token_ids)
        return GrammarConstraint(matcher, ends, self._vocab_size)

    def _compile(self, grammar: str, canonical: bool) -> LLMatcher:
        source = f"{grammar}\n%llguidance {json.dumps({'no_forcing': not canonical})}"
        matcher = LLMatcher(
            self._tokenizer,
            LLMatcher.grammar_from_lark(source),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ConstraintError(_complaint(matcher))
        return matcher


def _complaint(matcher: LLMatcher) -> str:
    message = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if message.startswith("NoExtension"):
        return "no text can satisfy the grammar"
    return re.split(r"\n *\d+ \| ", message)[0][:_LONGEST_COMPLAINT]
