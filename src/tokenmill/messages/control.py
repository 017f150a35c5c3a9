"""Control messages. Each is applied to the scheduler of every replica, and then to every worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.choices import MemoryPart
from tokenmill.config.sections import ModelSource
from tokenmill.errors import CheckpointError, ConfigError


@dataclass(frozen=True)
class Reset:
    """Drop every request and the prefix cache, from any state, even an interrupted step."""


@dataclass(frozen=True)
class ResetPrefixCache:
    """Forget every cached block. Running requests continue, but their blocks are not shared."""

    recompute_running: bool = False
    """Preempt running requests, so that nothing computed before is read again."""


@dataclass(frozen=True)
class LimitThreads:
    """Leave cores to other engines. A worker's further threads sleep, and no result changes."""

    most: int
    """Of each worker."""


@dataclass(frozen=True)
class Pause:
    """A paused engine plans no step. It keeps its requests, and queues new ones."""

    is_paused: bool


@dataclass(frozen=True)
class UpdateWeights:
    """Refill weights in place. Running requests are computed again, and every cache is cleared."""

    weights: Mapping[str, NDArray[np.generic]] | ModelSource
    """Floats by a trainer's names, which are borrowed until `control` returns; or a checkpoint."""
    identity: str
    """As `Checkpoint.identity`, of the weights afterwards."""
    salt: bytes
    """With a KV connector: a digest of their contents."""
    is_whole: bool
    lasting: frozenset[str] = frozenset()
    """The names of those that outlast a whole update and sleep level 2, such as buffers."""


@dataclass(frozen=True)
class SetWeightVersion:
    version: str


@dataclass(frozen=True)
class Sleep:
    """Give back these parts of the memory, and hold the others. The engine must be paused."""

    parts: frozenset[MemoryPart]
    keeps_weights: bool


Control: TypeAlias = (
    Reset | ResetPrefixCache | LimitThreads | Pause | UpdateWeights | SetWeightVersion | Sleep
)


class UnsupportedError(ConfigError):
    """A device plug-in lacks the verb. Unlike after most refusals, nothing has changed."""


class UnfitWeightsError(CheckpointError):
    """A replica's only worker refused an update before it changed anything."""


REFUSALS = (CheckpointError, ConfigError)
"""A message that raises one of these leaves the engine and its workers alive."""
