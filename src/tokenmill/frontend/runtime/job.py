"""The interface through which the router runs a request, whether it generates or pools."""

from collections.abc import Sequence
from typing import Protocol

from tokenmill.frontend.runtime.beam_search import BeamSearch
from tokenmill.frontend.types.outputs import FinishReason
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.lora.request import LoRARequest
from tokenmill.messages.request import EngineOutput, EngineRequest


class Part(Protocol):
    """One of a job's sequences."""

    @property
    def sequence(self) -> EngineRequest:
        """If a part has not finished when its sequence does, this is the next, with a new id."""

    @property
    def constraint(self) -> TokenConstraint | None: ...

    @property
    def lora_request(self) -> LoRARequest | None: ...

    @property
    def length(self) -> int:
        """Of the reply so far, in tokens."""

    @property
    def finish_reason(self) -> FinishReason | None: ...


class Job(Protocol):
    """It belongs to one thread at a time, and no longer changes once it has finished."""

    @property
    def parts(self) -> Sequence[Part]: ...

    @property
    def beam_search(self) -> BeamSearch | None:
        """If there is one, it runs in place of the parts' sequences, and supplies their outputs."""

    @property
    def finished(self) -> bool: ...

    @property
    def reportable(self) -> bool:
        """Whether its caller should get an output now."""

    def update(self, index: int, output: EngineOutput) -> None:
        """The part with this index must not have finished."""

    def abort(self) -> None: ...
