"""Decides whether a stop string may end a structured reply: only where the grammar could."""

from tokenmill.frontend.text.detokenizer import TokenBytes
from tokenmill.grammar.constraint import ConstraintError, TokenConstraint


class CompletenessCheck:
    """Replays a reply through its own copy of the grammar, only as far as each check needs."""

    def __init__(self, grammar: TokenConstraint, token_bytes: TokenBytes, end_token: int) -> None:
        self._start = grammar
        self._grammar = grammar.fork()
        self._bytes = token_bytes
        self._end_token = end_token
        self._token_ids: list[int] = []
        self._sizes: list[int] = []
        self._replayed = 0

    def append(self, token_id: int, *, hidden: bool) -> None:
        """The reply's next token; a `hidden` one adds nothing to its text."""
        self._token_ids.append(token_id)
        self._sizes.append(0 if hidden else len(self._bytes[token_id]))

    def is_complete_without(self, num_bytes: int) -> bool:
        """Whether the reply, less its last `num_bytes` bytes, is all that the grammar asks for."""
        whole = len(self._token_ids)
        while num_bytes > 0 and whole:
            whole -= 1
            num_bytes -= self._sizes[whole]
        # A cut within a token leaves its first bytes, which are replayed one at a time.
        leftover = self._bytes[self._token_ids[whole]][:-num_bytes] if num_bytes < 0 else b""
        try:
            ending = self._after(whole)
            for token_id in (*map(self._bytes.token_of_byte, leftover), self._end_token):
                if token_id is None:
                    return False
                ending.advance(token_id)
        except ConstraintError:
            return False
        return True

    def rewind(self) -> None:
        """Free the grammar's state, which can be megabytes."""
        self._grammar, self._replayed = self._start.fork(), 0

    def _after(self, count: int) -> TokenConstraint:
        if count < self._replayed:
            self.rewind()
        for token_id in self._token_ids[self._replayed : count]:
            self._replayed += 1
            self._grammar.advance(token_id)
        return self._grammar.fork()
