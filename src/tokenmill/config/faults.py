"""When an engine counts as stuck, and how often a replica is restarted."""

import contextlib
import os
from dataclasses import dataclass

from tokenmill.errors import ConfigError

STEP_TIMEOUT_VARIABLE = "TOKENMILL_STEP_TIMEOUT_S"


@dataclass(frozen=True)
class FaultLimits:
    max_replica_restarts: int
    step_timeout: float
    """The seconds after which a step counts as stuck."""


def read_step_timeout() -> float:
    text = os.environ.get(STEP_TIMEOUT_VARIABLE) or "300"
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ConfigError(f"{STEP_TIMEOUT_VARIABLE} must be a positive number, got {text!r}")
