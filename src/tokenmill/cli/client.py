"""The interface through which `chat` and `complete` use a model, local or remote."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

OnText: TypeAlias = Callable[[str, bool], None]
"""Takes a piece of text, and whether it is reasoning."""


@dataclass(frozen=True)
class ClientRequest:
    prompt: str | Sequence[Mapping[str, object]]
    """Text to continue, or the messages of a chat."""
    max_tokens: int | None
    sampling: Mapping[str, object]
    """Settings that overrule the model's own, by their names in `SamplingParams`."""


class Client(Protocol):
    def reply(self, request: ClientRequest, show: OnText) -> int | None:
        """Call `show` as text comes; return how many tokens it took, if that is known."""
