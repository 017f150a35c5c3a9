"""What `chat` and `complete` ask of a model, wherever it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

Show: TypeAlias = Callable[[str, bool], None]
"""Takes a piece of text, and whether it is reasoning."""


@dataclass(frozen=True)
class Question:
    prompt: str | Sequence[Mapping[str, str]]
    """Text to continue, or the messages of a chat."""
    max_tokens: int | None
    temperature: float | None


class Speaker(Protocol):
    def reply(self, question: Question, show: Show) -> int | None:
        """Call `show` as text comes; return how many tokens it took, if that is known."""
