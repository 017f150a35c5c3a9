"""The messages between the engine's process and a worker, besides plans and their results."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.config.numerics import Numerics
from tokenmill.config.sections import StepLimits
from tokenmill.errors import TokenmillError
from tokenmill.executor.links import Address
from tokenmill.messages.control import Control
from tokenmill.messages.step import Masks
from tokenmill.worker.loading import WorkerJob


@dataclass(frozen=True)
class Hello:
    """A worker's first message, which describes its host."""

    version: str
    pid: int
    host_name: str
    host_id: str
    cores: tuple[tuple[int, ...], ...]
    """By NUMA node."""
    max_threads: int


@dataclass(frozen=True)
class OpenStore:
    """Asks a stage's rank 0 to open the `torch.distributed` store. The answer is a `Store`."""

    is_local: bool
    """Whether all the stage's ranks are on one host."""


@dataclass(frozen=True)
class Store:
    place: Address | str
    """A server's address, or a file's path."""
    is_local: bool


@dataclass(frozen=True)
class Load:
    """Answered by `Done` once the weights are in memory."""

    job: WorkerJob
    cores: tuple[int, ...]
    """Empty leaves the choice to the operating system."""
    environment: Mapping[str, str]
    directory: str
    log_level: int
    store: Store | None
    next_stage: Address | None


@dataclass(frozen=True)
class Measure:
    """Answered by a `WorkerReport`."""

    limits: StepLimits


@dataclass(frozen=True)
class Start:
    """Answered by `Done`. Plans may follow."""

    limits: StepLimits
    num_blocks: int
    numerics: Numerics


@dataclass(frozen=True)
class Restrict:
    """Follows a plan that awaits masks. A worker ignores it if none does."""

    masks: Masks


@dataclass(frozen=True)
class Command:
    """Answered by `Ack`, after the results of all earlier plans."""

    serial: int
    message: Control


@dataclass(frozen=True)
class Ack:
    serial: int
    refusal: TokenmillError | None = None


class Close:
    """Answered by the worker's exit."""


HEARTBEAT_SECONDS = 0.25


class Heartbeat:
    """Sent by a thread of its own, so it goes on during a long step."""


class Done:
    pass


@dataclass(frozen=True)
class Logged:
    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class Failed:
    """The last message of a process that has failed."""

    cause: TokenmillError | str
    """An error that is meant for the user, or a description of any other."""
