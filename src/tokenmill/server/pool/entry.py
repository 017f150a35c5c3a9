"""One model of a server that has several. The command line imports this, so it must stay cheap."""

import math
from dataclasses import dataclass

from tokenmill.config.args import EngineArgs
from tokenmill.errors import ConfigError
from tokenmill.server.options import ServerOptions


@dataclass(frozen=True)
class PoolEntry:
    args: EngineArgs
    options: ServerOptions
    """The server's, with this model's own values for `MODEL_OPTIONS`."""
    pinned: bool = False
    """Load it at start-up, and never unload it."""
    idle_timeout: float = math.inf
    """Unload it after this many seconds without a request."""
    is_default: bool = False
    """Whether it takes the requests that name no model."""

    def __post_init__(self) -> None:
        if not self.idle_timeout >= 0:
            raise ConfigError(f"idle_timeout must be 0 or more seconds, got {self.idle_timeout}")
        if self.pinned and self.idle_timeout < math.inf:
            raise ConfigError("a pinned model is never unloaded; remove pinned or idle_timeout")
