"""What the speculator needs from a source of drafts."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tokenmill.messages.request import EngineRequest, RequestId

MODEL_PRIORS = (0.3, 0.4, 0.55, 0.7, 0.85, 0.95)
"""The `priors` of the buckets that `graded` gives."""
_BUCKET_STARTS = tuple(map(math.log, (0.2, 0.35, 0.55, 0.75, 0.92)))


class Proposal(NamedTuple):
    token: int
    bucket: int
    """Its confidence, as an index into `Proposer.priors`. A bucket has one acceptance rate."""


def graded(token: int, logprob: float) -> Proposal:
    """The guess of a draft model or a draft head, graded by its own logprob."""
    return Proposal(token, bisect.bisect(_BUCKET_STARTS, logprob))


@dataclass(slots=True, eq=False)
class Context:
    """One sequence."""

    request: EngineRequest
    tokens: list[int]
    """The prompt and the verified reply. The list only grows."""
    proposals: list[Proposal] = field(default_factory=list)
    """For the positions after `tokens`."""
    gain: float = 0.25
    """How many drafts a step was expected to accept, as a moving average."""


class Proposer(Protocol):
    """Proposes one token at a time, so that the speculator can stop a draft at any length."""

    @property
    def priors(self) -> Sequence[float]:
        """For each confidence bucket, the acceptance rate to assume until it has been measured."""

    @property
    def runs_on_device(self) -> bool:
        """If so, it cannot propose once a later step has been launched there."""

    def propose(self, contexts: Sequence[Context]) -> list[Proposal | None]:
        """For each context, the token after its proposals so far."""

    def round_cost(self, count: int) -> float:
        """The seconds that `propose` takes for this many contexts that are up to date."""

    def catch_up_cost(self, context: Context) -> float:
        """The extra seconds for a context whose tokens the proposer has yet to process."""

    def release(self, request_id: RequestId) -> None: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...
