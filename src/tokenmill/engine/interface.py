"""What the frontend drives: one engine, or several replicas that look like one."""

from collections.abc import Iterable
from typing import Protocol

from tokenmill.config.sections import EngineConfig
from tokenmill.grammar.constraint import TokenConstraint
from tokenmill.messages.control import Control
from tokenmill.messages.request import EngineOutput, EngineRequest, EngineStats, RequestId


class Engine(Protocol):
    """Runs sequences of token ids. It knows no text, and belongs to one thread at a time."""

    @property
    def config(self) -> EngineConfig: ...

    @property
    def has_work(self) -> bool: ...

    @property
    def busy_since(self) -> float | None:
        """When the oldest step began that runs outside a call of `step`. Any thread may ask."""

    def stats(self) -> EngineStats: ...

    def add(self, request: EngineRequest, constraint: TokenConstraint | None = None) -> None:
        """Queue a sequence. The engine takes over `constraint`, which must allow a first token."""

    def abort(self, request_ids: Iterable[RequestId]) -> None:
        """Drop requests and free their blocks. Ids that have already ended are ignored."""

    def step(self) -> list[EngineOutput]:
        """Advance the batch; there may be no news. If this raises, send `Reset` first."""

    def check(self) -> None:
        """Raise `EngineStoppedError` if workers have died. Call it now and then while idle."""

    def control(self, message: Control) -> None:
        """Return once it has taken effect everywhere. Plans in flight end first, and later calls
        of `step` give their outputs. It may raise one of `REFUSALS`."""

    def close(self) -> None: ...
