"""The key-value store behind a connector, and the settings that all stores share. Public."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenmill.config.fields import check_section
from tokenmill.config.sections import BLOCK_SIZE
from tokenmill.connectors.entry import Key
from tokenmill.errors import ConfigError

OPTION = "kv_connector_extra_config"


class Store(Protocol):
    """Bytes by key. It may lose or damage them, and any call may raise or hang.

    One thread reads while another writes. A call has the blocks of one sequence, earlier positions
    first, and a later block is of little use without those before it. What a call raises is
    logged, so it must hold no secret.
    """

    @property
    def name(self) -> str:
        """For the log."""

    def get(self, keys: Sequence[Key]) -> Iterator[bytes]:
        """The entries up to the first that is missing."""

    def put(self, entries: Iterable[tuple[Key, bytes]]) -> None:
        """Replace each entry as a whole, taking only a few from `entries` at a time."""

    def check(self) -> None:
        """Raise if the store is out of reach."""

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    min_tokens: int = BLOCK_SIZE
    """Fewer tokens than this are neither looked up nor saved."""
    buffer_bytes: int = 2**30
    """The most that a worker's queued saves hold, and as much again for its loads."""
    timeout: float = 10.0
    """Seconds without progress, after which the store counts as failed."""

    def __post_init__(self) -> None:
        check_section(self, OPTION)
        self._require_positive("min_tokens", "buffer_bytes", "timeout")
        if self.timeout > 3600:
            raise ConfigError(f"{OPTION}: timeout must be at most 3600 seconds, got {self.timeout}")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) <= 0:
                raise ConfigError(f"{OPTION}: {name} must be positive, got {value}")
