"""Following a reply through its reasoning, and ending the reasoning when its budget is spent."""

import codecs
import copy
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tokenmill.grammar.constraint import ConstraintError, mask_of
from tokenmill.grammar.vocabulary import Vocabulary
from tokenmill.messages.step import TokenMask

Stage = Literal["before", "inside", "after"]
"""Where a reply is, relative to the reasoning. From `before` the model may also skip it."""


class ReasoningCursor(NamedTuple):
    """A place in a reply. As in the reply's parser, reasoning comes first or not at all."""

    opener: bytes
    closer: bytes
    stage: Stage
    tail: bytes = b""
    """The latest bytes, which may begin a marker or a character."""

    def read(self, data: bytes) -> tuple["ReasoningCursor", bytes]:
        """The place after `data`, and the text that is now known to belong to the answer."""
        if self.stage == "after":
            return self, data
        text = self.tail + data
        if self.stage == "before":
            text = text.lstrip()
            if not text.startswith(self.opener):
                if self.opener.startswith(text):
                    return self._replace(tail=text), b""
                return self._replace(stage="after", tail=b""), text
            text = text.removeprefix(self.opener)
        _, closer, answer = text.partition(self.closer)
        if closer:
            return self._replace(stage="after", tail=b""), answer
        return self._replace(stage="inside", tail=text[-len(self.closer) :]), b""


class ThinkingBudget:
    """Ends the reasoning after `budget` tokens, and until then allows every token.

    The last of them is a line break: models learned the closer on a line of its own, and after one
    in mid-sentence they write the next turn and no answer. An unfinished character is completed
    first, since a grammar takes only whole characters.
    """

    def __init__(
        self,
        budget: int,
        start: ReasoningCursor,
        prompt: Sequence[int],
        vocabulary: Vocabulary,
        after_closer: Sequence[Sequence[int]] = (),
    ) -> None:
        """Reasoning that the prompt has begun counts against the budget, as in vLLM.

        One of the token sequences `after_closer`, if there are any, must follow the reasoning.
        """
        self._after_closer = after_closer
        self._due: Sequence[Sequence[int]] = ()
        self._cursor = start
        self._vocabulary = vocabulary
        self._left = budget
        if start.stage == "inside":
            self._left -= _count_after(start.opener, [vocabulary.tokens[i] for i in prompt])

    def mask(self) -> TokenMask:
        if self._due and all(self._due):
            return mask_of([ids[0] for ids in self._due], len(self._vocabulary.tokens))
        if self._cursor.stage != "inside" or self._left > 1:
            return self._vocabulary.all_tokens
        if not (token_ids := self._closing_tokens()):
            raise ConstraintError("the model has no tokens for the marker that ends its reasoning")
        return mask_of(token_ids, len(self._vocabulary.tokens))

    def advance(self, token_id: int) -> None:
        was_inside = self._cursor.stage == "inside"
        self._left -= was_inside
        self._cursor, _ = self._cursor.read(self._vocabulary.tokens[token_id])
        self._due = [ids[1:] for ids in self._due if all(self._due) and ids[0] == token_id]
        if was_inside and self._cursor.stage == "after":
            self._due = self._after_closer

    def fork(self) -> "ThinkingBudget":
        return copy.copy(self)

    def _closing_tokens(self) -> Sequence[int]:
        closer, tail, vocabulary = self._cursor.closer, self._cursor.tail, self._vocabulary
        _, whole = codecs.utf_8_decode(tail, "replace", False)
        if whole < len(tail):
            return vocabulary.continuation_ids
        controls = [i for i in vocabulary.control_ids if vocabulary.tokens[i] == closer]
        written = max(size for size in range(len(closer)) if tail.endswith(closer[:size]))
        if written and not controls:
            return vocabulary.tokenize(closer[written:])[:1]
        if self._left > 0 or (tail and not tail.endswith(b"\n")):
            return vocabulary.tokenize(b"\n")
        return controls or vocabulary.tokenize(closer)[:1]


def _count_after(marker: bytes, tokens: Sequence[bytes]) -> int:
    """How many whole tokens follow the last `marker`."""
    size, count = len(b"".join(tokens).rpartition(marker)[2]), 0
    for token in reversed(tokens):
        size -= len(token)
        if size < 0:
            break
        count += 1
    return count
