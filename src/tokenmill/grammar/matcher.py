"""Grammars as constraints. This is the only module that runs llguidance."""

import copy
import functools
import json
import re
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from tokenizers import Tokenizer
from tokenizers.models import BPE

from tokenmill.config.json import JsonObject
from tokenmill.grammar.constraint import ConstraintError, allows, mask_of
from tokenmill.grammar.vocabulary import Vocabulary
from tokenmill.messages.step import TokenMask

BYTES_END = 256
"""The token that ends the text of a `byte_constraint`."""

_CACHED_GRAMMARS = 64
_MAX_LEVELS = 100_000
_BASE_STACK = 8 * 2**20
_STACK_PER_LEVEL = 16 * 2**10
"""Three times what a level was seen to take. Only the pages that are touched cost memory."""
_STACK_SIZE_LOCK = threading.Lock()
_FORCED_BYTES = 256
_SHALLOW_SCHEMA = 500
"""A schema of fewer characters is checked on the caller's stack, which is far quicker."""


def regex_expression(pattern: str) -> str:
    """A regular expression as a Lark terminal; `\\d` is an ASCII digit."""
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def as_lark(grammar: str) -> str:
    """Lark as it is, or GBNF translated."""
    grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    if not re.search(r"(?m)^[ \t]*[\w-]+[ \t]*::=", grammar):
        return re.sub(r"(?m)^([ \t]*)[?!](?=\w+[ \t]*:)", r"\1", grammar)  # Marks for parse trees.
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises plain exceptions.
        raise ConstraintError(str(error)) from error


class _Compiled(NamedTuple):
    """A grammar at its start. Several threads hold it, so the matcher is only ever copied."""

    matcher: LLMatcher
    bitmask: bytes
    is_accepting: bool


class GrammarConstraint:
    """Allows the text of a grammar, and an end token exactly where that text is complete.

    After an end token only end tokens follow, which matters when the request ignores them.

    Until its first token, a constraint and its forks share the compiled matcher and only read it.
    So a sequence that waits costs no memory, and forks may run in different threads.
    """

    def __init__(self, start: _Compiled, ends: TokenMask, others: TokenMask) -> None:
        self._matcher = start.matcher
        self._ends = ends
        self._others = others
        self._has_ended = False
        self._first_mask: TokenMask | None = self._with_ends(start.bitmask, start.is_accepting)
        """None once the matcher is this constraint's own."""

    def mask(self) -> TokenMask:
        if self._first_mask is not None:
            return self._first_mask
        if self._has_ended:
            return self._ends
        bitmask = self._matcher.compute_bitmask()  # Without the GIL.
        self._check()
        return self._with_ends(bitmask, self._matcher.is_accepting())

    def advance(self, token_id: int) -> None:
        if self._first_mask is not None:
            self._matcher, self._first_mask = self._matcher.deep_copy(), None
        if not allows(self._ends, token_id):
            self._matcher.consume_token(token_id)
            self._check()
        elif self._matcher.is_accepting():
            self._has_ended = True
        else:
            raise ConstraintError("a stop token came before the end of the grammar")

    def fork(self) -> "GrammarConstraint":
        """llguidance's own rollback is no substitute: it refuses `stop=` and `max_tokens=`, and
        keeps a cached mask that another branch of the grammar can then be given."""
        fork = copy.copy(self)
        if self._first_mask is None:
            fork._matcher = self._matcher.deep_copy()
        return fork

    def _with_ends(self, bitmask: bytes, is_accepting: bool) -> TokenMask:
        mask = np.frombuffer(bitmask, np.uint32, len(self._ends)) & self._others
        if is_accepting:
            return mask | self._ends
        if not mask.any():
            raise ConstraintError("the grammar can go on only with a stop token")
        return mask

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(_error_message(self._matcher))


class _Tokens:
    """A vocabulary in the shape that llguidance asks for.

    Its end token lies beyond the model's ids, since which tokens end a reply varies by request.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = len(vocabulary.tokens)
        self.tokens = [*vocabulary.tokens, b"<end>"]
        self.special_token_ids = [*vocabulary.control_ids, self.eos_token_id]
        self._vocabulary = vocabulary

    def __call__(self, data: bytes) -> list[int]:
        """llguidance passes all the forced text at each step, but a mask needs only its start."""
        start = data[:_FORCED_BYTES].decode(errors="ignore")
        return self._vocabulary.tokenize(start.encode())


class GrammarCompiler:
    """Compiles Lark grammars for one vocabulary, without the GIL, and caches recent ones."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocab_size = len(vocabulary.tokens)
        self._all = vocabulary.all_tokens
        # These two calls hold the GIL. Made apart, they let other threads run in between.
        plain = LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), slices=[])
        self._tokenizer = plain.with_slices(LLTokenizer.general_slices())
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def constraint(
        self, grammar: str, end_token_ids: Collection[int], *, canonical: bool
    ) -> GrammarConstraint:
        """A constraint at the grammar's start. Raises `ConstraintError` if it does not compile.

        With `canonical`, text that the grammar forces must come as the tokenizer would split it,
        which is how the model learned it. Without, any split is allowed.
        """
        ends = mask_of(end_token_ids, self._vocab_size)
        return GrammarConstraint(self._compiled(grammar, canonical), ends, self._all & ~ends)

    def _compile(self, grammar: str, canonical: bool) -> _Compiled:
        """llguidance recurses along chains of rules and references, and overflowing the stack would
        kill the process. So it gets a thread with room for the deepest chain that the text allows.
        """
        levels = sum(map(grammar.count, "([{\n"))
        if levels > _MAX_LEVELS:
            raise ConstraintError(f"it has more than {_MAX_LEVELS} rules and brackets")
        source = f"{grammar}\n%llguidance {json.dumps({'no_forcing': not canonical})}"
        with ThreadPoolExecutor(1, "tokenmill-grammar") as pool:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(_BASE_STACK + levels * _STACK_PER_LEVEL)
                try:
                    matcher = pool.submit(self._start, source)
                finally:
                    threading.stack_size(usual)
            return matcher.result()

    def _start(self, source: str) -> _Compiled:
        matcher = LLMatcher(
            self._tokenizer,
            LLMatcher.grammar_from_lark(source),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        bitmask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ConstraintError(_error_message(matcher))
        return _Compiled(matcher, bitmask, matcher.is_accepting())


def byte_constraint(schema: JsonObject) -> GrammarConstraint:
    """A constraint for the JSON of a narrowed schema without whitespace. Its tokens are bytes."""
    text = json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})
    return _byte_compiler().constraint(f"start: %json {text}", [BYTES_END], canonical=False)


def is_enforceable(schema: JsonObject) -> bool:
    """Whether llguidance takes the schema as it is."""
    if len(text := json.dumps(schema)) < _SHALLOW_SCHEMA:
        return not LLMatcher.validate_grammar(f"start: %json {text}")
    try:
        byte_constraint(schema)
    except ConstraintError:
        return False
    return True


@functools.cache
def _byte_compiler() -> GrammarCompiler:
    tokens = [*(bytes([byte]) for byte in range(BYTES_END)), b"<stop>"]
    return GrammarCompiler(Vocabulary(Tokenizer(BPE()), tokens, [BYTES_END]))


def _error_message(matcher: LLMatcher) -> str:
    """llguidance's message, without positions and excerpts, which refer to our own wrapping."""
    message = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if message.startswith("NoExtension"):
        return "no text can satisfy the grammar"
    message = re.sub(r"^((at )?\d+\(\d+\): )+", "", re.split(r"\n *\d+ \| ", message)[0])
    return message if len(message) < 500 else f"{message[:250]} ... {message[-250:]}"
