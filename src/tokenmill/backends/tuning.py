"""What `tokenmill tune` asks of a backend, and what it gets back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from tokenmill.config.sections import StepLimits


class Choice(NamedTuple):
    """The tile of one kernel, for one shape and bucket of rows."""

    kernel: str
    """With its shape."""
    rows: int
    tile: str
    seconds: float
    default_seconds: float | None
    """None if the default was rejected."""
    rejected: Mapping[str, str]
    """Tiles, and what was wrong with each."""


class Tuning(NamedTuple):
    device: str
    path: str
    """Of the file that has the choices now."""
    choices: Sequence[Choice]


@runtime_checkable
class Tunable(Protocol):
    """A `Backend` whose kernels have several tiles."""

    def tune(self, limits: StepLimits) -> Tuning:
        """Before `spare_memory`. All ranks of a stage must call it."""
