"""Control messages. Each is applied to the scheduler of every replica, and then to every worker."""

from dataclasses import dataclass
from typing import TypeAlias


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


Control: TypeAlias = Reset | ResetPrefixCache | LimitThreads
