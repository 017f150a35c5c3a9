"""The special tokens that a tokenizer adds to a text, such as BOS, which truncation must keep."""

from typing import NamedTuple

from tokenmill.frontend.text.tokenizer import Tokenizer


class SpecialTokens(NamedTuple):
    """The special tokens that a tokenizer puts around one text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]
    type_change: int | None
    """How many of `between` are still of the first text's type. None if all tokens are."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def cut(self, ids: list[int], count: int, keep_start: bool) -> list[int]:
        """At most `count` of one text's ids. These tokens are among them, if there is room."""
        if len(ids) <= count:
            return ids
        if count < self.size:
            return ids[:count] if keep_start else ids[-count:]
        text, room = ids[len(self.before) : len(ids) - len(self.after)], count - self.size
        return self.before + (text[:room] if keep_start else text[len(text) - room :]) + self.after


def special_tokens_of(tokenizer: Tokenizer, *, pair: bool) -> SpecialTokens:
    if tokenizer.is_skipped:
        return NO_SPECIAL_TOKENS
    backend = tokenizer.backend_tokenizer
    # Unlike text, a special token has an id in any vocabulary.
    probe = next((token.content for token in backend.get_added_tokens_decoder().values()), "a")
    encoding = backend.encode(probe, probe if pair else None)
    ids, added = encoding.ids, encoding.special_tokens_mask
    start, end = added.index(0), len(added) - added[::-1].index(0)
    between = [at for at in range(start, end) if added[at]]
    gap = between[0] if between else (start + end) // 2
    type_change = encoding.type_ids.index(1) - gap if 1 in encoding.type_ids else None
    return SpecialTokens(ids[:start], [ids[at] for at in between], ids[end:], type_change)


NO_SPECIAL_TOKENS = SpecialTokens([], [], [], None)
