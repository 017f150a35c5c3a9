"""The messages between a server and its engine's process.

They also use `Command`, `Ack`, `Close`, `Failed` and `Logged` of `executor.protocol`.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tokenmill.config.args import EngineArgs
from tokenmill.messages.adapter import Adapter
from tokenmill.messages.request import RequestId


class Load(NamedTuple):
    """Answered by the `EngineConfig`, after the first `Outputs`."""

    args: EngineArgs
    log_level: int


class Add(NamedTuple):
    pickled: bytes
    """From a `RequestWriter`."""
    starts_over: bool
    """Whether it refers to nothing in earlier messages, except adapters."""


class Abort(NamedTuple):
    request_ids: Sequence[RequestId]


class DropAdapter(NamedTuple):
    """The server has freed it. Requests that have it keep it."""

    digest: bytes


Batched: TypeAlias = Add | Abort | Adapter | DropAdapter
"""These come in a list, all of which the engine takes between two steps."""


class Outputs(NamedTuple):
    """After a step, or when only the statistics have changed."""

    rows: Sequence[tuple[object, ...]]
    """The fields of each `EngineOutput`, since plain tuples pickle several times as fast."""
    stats: tuple[int, ...]
    """Likewise, those of the `EngineStats`."""


class Heartbeat(NamedTuple):
    """Sent by a thread of its own, so it goes on during a long step."""

    busy_since: float | None
