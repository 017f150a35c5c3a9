"""What the speculator needs from a source of drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenmill.messages.request import EngineRequest, RequestId


class Guess(NamedTuple):
    token: int
    grade: int
    """Indexes `Proposer.priors`. Guesses of one grade should be right about equally often."""


@dataclass(slots=True, eq=False)
class Context:
    """One sequence. Whatever else a proposer needs from the target's step, such as its hidden
    states, belongs here."""

    request: EngineRequest
    tokens: list[int]
    """The verified ones. The list only grows."""
    guesses: list[Guess] = field(default_factory=list)
    """For the positions after them."""


class Proposer(Protocol):
    """Guesses one position at a time, so that the speculator can stop a draft at any length."""

    @property
    def priors(self) -> Sequence[float]:
        """For each grade, the chance of being right that is assumed until it has been measured."""

    def guess(self, contexts: Sequence[Context]) -> list[Guess | None]:
        """For each context, the token after its guesses so far."""

    def round_cost(self, count: int) -> float:
        """The seconds that `guess` takes for this many contexts that it has kept up with."""

    def catch_up_cost(self, context: Context) -> float:
        """The further seconds for a context that it has not."""

    def release(self, request_id: RequestId) -> None: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...
