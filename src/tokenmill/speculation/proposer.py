"""What the speculator needs from a source of drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenmill.messages.request import EngineRequest, RequestId


class Proposal(NamedTuple):
    token: int
    bucket: int
    """Its confidence, as an index into `Proposer.priors`. A bucket has one acceptance rate."""


@dataclass(slots=True, eq=False)
class Context:
    """One sequence. Whatever else a proposer needs from the target's step, such as its hidden
    states, belongs here."""

    request: EngineRequest
    tokens: list[int]
    """The prompt and the verified reply. The list only grows."""
    proposals: list[Proposal] = field(default_factory=list)
    """For the positions after `tokens`."""


class Proposer(Protocol):
    """Proposes one token at a time, so that the speculator can stop a draft at any length."""

    @property
    def priors(self) -> Sequence[float]:
        """For each confidence bucket, the acceptance rate to assume until it has been measured."""

    def propose(self, contexts: Sequence[Context]) -> list[Proposal | None]:
        """For each context, the token after its proposals so far."""

    def round_cost(self, count: int) -> float:
        """The seconds that `propose` takes for this many contexts that are up to date."""

    def catch_up_cost(self, context: Context) -> float:
        """The extra seconds for a context whose tokens the proposer has yet to process."""

    def release(self, request_id: RequestId) -> None: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...
