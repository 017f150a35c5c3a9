"""From a request's structured output, token lists and thinking budget to one token constraint."""

import functools
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.cancellation import check_cancelled
from tokenmill.frontend.text.detokenizer import TokenBytes
from tokenmill.frontend.types.reasoning import (
    REASONING_FORMATS,
    ReasoningFormat,
    control_tokens,
    detect_reasoning,
)
from tokenmill.frontend.types.structured import (
    MAX_STRUCTURE_SIZE,
    StructuredOutputsParams,
    ToolGrammar,
    is_unicode,
    lark_expression,
)
from tokenmill.grammar.constraint import ConstraintError, Intersection, TokenConstraint
from tokenmill.grammar.lark import LarkWriter
from tokenmill.grammar.sets.shapes import Root, roots_with_sets
from tokenmill.grammar.thinking import ReasoningCursor, ThinkingBudget
from tokenmill.grammar.vocabulary import Vocabulary
from tokenmill.grammar.words import AllowedTokens, BadWords
from tokenmill.grammar.work import MAX_STEPS, bounded_request

if TYPE_CHECKING:
    from tokenmill.grammar.matcher import GrammarCompiler
    from tokenmill.grammar.sets.tokens import TokenIndex

_PARAM = "structured_outputs"
_CACHED_WORD_LISTS = 4


class ConstraintBuilder:
    """Builds constraints for one model. Any thread may call it; compiling takes time.

    Recent grammars and lists of bad words are kept, so a request's prompts share them.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        vocab_size: int,
        max_bad_words_chars: int = MAX_STRUCTURE_SIZE,
        max_schema_steps: int = MAX_STEPS,
    ) -> None:
        self._tokenizer = checkpoint.text.tokenizer
        self._eos_token_ids = {i for i in checkpoint.eos_token_ids if 0 <= i < vocab_size}
        self._template = checkpoint.text.chat_templates.get("default", "")
        self._vocab_size = vocab_size
        self._max_bad_words_chars = max_bad_words_chars
        self._max_schema_steps = max_schema_steps
        self._lock = threading.Lock()
        self._bad_words = functools.lru_cache(_CACHED_WORD_LISTS)(self._banned)

    def build(
        self,
        structured_outputs: StructuredOutputsParams | None = None,
        allowed_token_ids: Collection[int] | None = None,
        bad_words: Sequence[str] | None = None,
        stop_token_ids: Collection[int] = (),
        prompt_token_ids: Sequence[int] = (),
        thinking_token_budget: int | None = None,
        reasoning_parser: str | None = None,
    ) -> TokenConstraint | None:
        """A constraint at the start of a reply, to fork for each choice; None if none is asked.

        `stop_token_ids` are the tokens that end the sequence. The prompt tells whether the reply
        starts inside reasoning, whose format is named by `structured_outputs`, by
        `reasoning_parser` or by the chat template. Raises `InvalidRequestError` if no first token
        is allowed.
        """
        lists: list[tuple[str, TokenConstraint]] = []
        if allowed_token_ids is not None:
            lists.append(("allowed_token_ids", self._allowed(allowed_token_ids)))
        if bad_words:
            lists.append(("bad_words", self._bad_words(tuple(bad_words)).fork()))
        parts, budget = list(lists), None if thinking_token_budget == -1 else thinking_token_budget
        if structured_outputs is not None:
            reasoning_parser = structured_outputs.reasoning_parser or reasoning_parser
        if budget is not None:
            reasoning = self._reasoning(reasoning_parser)
            start = self._cursor(reasoning, prompt_token_ids)
            if reasoning is not None and start.stage != "after":
                texts = () if structured_outputs else reasoning.after_closer  # A grammar has them.
                due = [self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
                thinking = ThinkingBudget(budget, start, prompt_token_ids, self._vocabulary, due)
                parts.append(("thinking_token_budget", thinking))
        try:
            if structured_outputs is not None:
                ends = self._eos_token_ids.union(stop_token_ids)
                reasoning = self._reasoning(reasoning_parser)
                start = self._cursor(reasoning, prompt_token_ids)
                grammar = self._grammar(structured_outputs, reasoning, start)
                # If some tokens are forbidden, the grammar must accept other tokenizations.
                canonical = not lists and ends == self._eos_token_ids
                compiled = self._get_compiler().constraint(grammar, ends, canonical=canonical)
                parts.append((_PARAM, self._with_sets(compiled, roots_with_sets(grammar), start)))
            if not parts:
                return None
            constraint = parts[0][1] if len(parts) == 1 else Intersection(parts)
            constraint.mask()
        except ConstraintError as error:
            param = parts[-1][0] if structured_outputs is None else _PARAM
            raise InvalidRequestError(f"{param} cannot be enforced: {error}", param) from error
        return constraint

    def stage(
        self,
        structured_outputs: StructuredOutputsParams | None,
        prompt_token_ids: Sequence[int],
        reasoning_parser: str | None,
    ) -> str:
        """Without a thinking budget, `build` gives the same for all prompts of one stage."""
        if structured_outputs is None:
            return "after"
        reasoning = self._reasoning(structured_outputs.reasoning_parser or reasoning_parser)
        return self._cursor(reasoning, prompt_token_ids).stage

    def _allowed(self, token_ids: Collection[int]) -> AllowedTokens:
        if not token_ids or min(token_ids) < 0 or max(token_ids) >= self._vocab_size:
            raise InvalidRequestError(
                f"allowed_token_ids needs one or more ids from 0 to {self._vocab_size - 1}",
                "allowed_token_ids",
            )
        return AllowedTokens(token_ids, self._vocab_size)

    def _banned(self, words: tuple[str, ...]) -> BadWords:
        if (size := sum(map(len, words))) > self._max_bad_words_chars:
            raise InvalidRequestError(
                f"bad_words has {size} characters, but max_bad_words_chars allows at most "
                f"{self._max_bad_words_chars}",
                "bad_words",
            )
        return BadWords(self._tokenizations(words), self._vocab_size)

    def _tokenizations(self, words: Sequence[str]) -> Iterator[list[int]]:
        """Each word's tokens, as it starts a text and as it follows a space."""
        for word in words:
            check_cancelled()
            if not word.strip() or not is_unicode(word):
                raise InvalidRequestError(f"bad_words cannot hold {word!r}", "bad_words")
            for text in (word.lstrip(), " " + word.lstrip()):
                token_ids = self._tokenizer.encode(text, add_special_tokens=False).ids
                if token_ids and max(token_ids) < self._vocab_size:
                    yield token_ids

    def _reasoning(self, name: str | None) -> ReasoningFormat | None:
        return REASONING_FORMATS[name] if name else detect_reasoning(self._template)

    def _cursor(self, reasoning: ReasoningFormat | None, prompt: Sequence[int]) -> ReasoningCursor:
        if reasoning is None:
            return ReasoningCursor(b"", b"", "after")
        stage = reasoning.stage(prompt, self._tokenizer, self._control_tokens)
        return ReasoningCursor(reasoning.opener.encode(), reasoning.closer.encode(), stage)

    def _grammar(
        self,
        params: StructuredOutputsParams,
        reasoning: ReasoningFormat | None,
        cursor: ReasoningCursor,
    ) -> str:
        lark = LarkWriter(self._control_tokens)
        with bounded_request(self._max_schema_steps):
            start = lark.rule(lark_expression(params))
        if reasoning is not None:
            has_header = isinstance(params, ToolGrammar)
            start = reasoning.grammar(lark, cursor.stage, start, has_header=has_header)
        grammar = lark.grammar(start)
        if not is_unicode(grammar):
            raise ConstraintError("it holds half of a surrogate pair")
        return grammar

    def _with_sets(
        self, grammar: TokenConstraint, roots: Sequence[Root], start: ReasoningCursor
    ) -> TokenConstraint:
        if not roots:
            return grammar
        from tokenmill.grammar.sets.unique import UniqueItems

        return UniqueItems(grammar, roots, start, self._token_index)

    @functools.cached_property
    def _token_index(self) -> "TokenIndex":
        from tokenmill.grammar.sets.tokens import TokenIndex

        return TokenIndex(self._vocabulary)

    @functools.cached_property
    def _control_tokens(self) -> Mapping[str, int]:
        return control_tokens(self._tokenizer)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        token_bytes = TokenBytes(self._tokenizer)
        tokens = [token_bytes[token_id] for token_id in range(self._vocab_size)]
        return Vocabulary(self._tokenizer, tokens, self._control_tokens.values())

    def _get_compiler(self) -> "GrammarCompiler":
        with self._lock:
            return self._compiler

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from tokenmill.grammar.matcher import GrammarCompiler

        return GrammarCompiler(self._vocabulary)
