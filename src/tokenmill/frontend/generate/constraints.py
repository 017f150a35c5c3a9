"""From a request's structured output, allowed tokens and bad words to one token constraint."""

import functools
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from tokenmill.checkpoints.checkpoint import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.frontend.text.detokenizer import TokenBytes
from tokenmill.frontend.types.reasoning import REASONING_FORMATS, control_tokens, detect_reasoning
from tokenmill.frontend.types.structured import StructuredOutputsParams, is_unicode, lark_expression
from tokenmill.grammar.constraint import ConstraintError, Intersection, TokenConstraint
from tokenmill.grammar.lark import LarkWriter
from tokenmill.grammar.vocabulary import Vocabulary
from tokenmill.grammar.words import AllowedTokens, BadWords

if TYPE_CHECKING:
    from tokenmill.grammar.matcher import GrammarCompiler

_PARAM = "structured_outputs"


class ConstraintBuilder:
    """Builds constraints for one model. Any thread may call it; compiling takes time."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._tokenizer = checkpoint.text.tokenizer
        self._eos_token_ids = {i for i in checkpoint.eos_token_ids if 0 <= i < vocab_size}
        self._template = checkpoint.text.chat_templates.get("default", "")
        self._vocab_size = vocab_size
        self._lock = threading.Lock()

    def build(
        self,
        structured_outputs: StructuredOutputsParams | None = None,
        allowed_token_ids: Collection[int] | None = None,
        bad_words: Sequence[str] | None = None,
        stop_token_ids: Collection[int] = (),
        prompt_token_ids: Sequence[int] = (),
    ) -> TokenConstraint | None:
        """A fresh constraint for one sequence, or None if the request asks for none.

        `stop_token_ids` are the tokens that end the sequence. The prompt tells whether the reply
        starts inside reasoning. Raises `InvalidRequestError` if no first token is allowed.
        """
        parts: list[tuple[str, TokenConstraint]] = []
        if allowed_token_ids is not None:
            parts.append(("allowed_token_ids", self._allowed(allowed_token_ids)))
        if bad_words:
            parts.append(("bad_words", BadWords(self._tokenizations(bad_words), self._vocab_size)))
        try:
            if structured_outputs is not None:
                ends = self._eos_token_ids.union(stop_token_ids)
                grammar = self._grammar(structured_outputs, prompt_token_ids)
                # If some tokens are forbidden, the grammar must accept other tokenizations.
                canonical = not parts and ends == self._eos_token_ids
                compiled = self._get_compiler().constraint(grammar, ends, canonical=canonical)
                parts.append((_PARAM, compiled))
            if not parts:
                return None
            constraint = parts[0][1] if len(parts) == 1 else Intersection(parts)
            constraint.mask()
        except ConstraintError as error:
            param = parts[-1][0] if structured_outputs is None else _PARAM
            raise InvalidRequestError(f"{param} cannot be enforced: {error}", param) from error
        return constraint

    def _allowed(self, token_ids: Collection[int]) -> AllowedTokens:
        if not token_ids or not all(0 <= i < self._vocab_size for i in token_ids):
            raise InvalidRequestError(
                f"allowed_token_ids needs one or more ids from 0 to {self._vocab_size - 1}",
                "allowed_token_ids",
            )
        return AllowedTokens(token_ids, self._vocab_size)

    def _tokenizations(self, words: Sequence[str]) -> Iterator[list[int]]:
        """Each word's tokens, as it starts a text and as it follows a space."""
        for word in words:
            if not word.strip() or not is_unicode(word):
                raise InvalidRequestError(f"bad_words cannot hold {word!r}", "bad_words")
            for text in (word.lstrip(), " " + word.lstrip()):
                token_ids = self._tokenizer.encode(text, add_special_tokens=False).ids
                if token_ids and max(token_ids) < self._vocab_size:
                    yield token_ids

    def _grammar(self, params: StructuredOutputsParams, prompt_token_ids: Sequence[int]) -> str:
        name = params.reasoning_parser
        reasoning = detect_reasoning(self._template) if name is None else REASONING_FORMATS[name]
        lark = LarkWriter(self._control_tokens)
        start = lark.rule(lark_expression(params))
        if reasoning is not None:
            stage = reasoning.stage(prompt_token_ids, self._tokenizer, self._control_tokens)
            start = f"{reasoning.grammar(lark, stage)} {start}"
        grammar = lark.grammar(start)
        if not is_unicode(grammar):
            raise ConstraintError("it holds half of a surrogate pair")
        return grammar

    @functools.cached_property
    def _control_tokens(self) -> Mapping[str, int]:
        return control_tokens(self._tokenizer)

    def _get_compiler(self) -> "GrammarCompiler":
        with self._lock:
            return self._compiler

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from tokenmill.grammar.matcher import GrammarCompiler

        token_bytes = TokenBytes(self._tokenizer)
        tokens = [token_bytes[token_id] for token_id in range(self._vocab_size)]
        return GrammarCompiler(Vocabulary(self._tokenizer, tokens, self._control_tokens.values()))
